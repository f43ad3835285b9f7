"""containerd, in a unit of its own or inside k3s and RKE2."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Callable
from dataclasses import replace

from nodetune.model.changes import Disturbs
from nodetune.model.errors import NodetuneError
from nodetune.model.snapshot_facts import SnapshotFacts
from nodetune.node.linux.collecting import add_files
from nodetune.node.linux.tree import Tree
from nodetune.node.runtime import containerd_config
from nodetune.node.runtime.containerd_config import CRI, NRI, V1_7, V2, ContainerdConfig
from nodetune.node.runtime.runtime import NriConfig, Obstacle, Runtime

_BASE = '{{ template "base" . }}'


class Containerd(Runtime):
    name = "containerd"
    daemon = "containerd.service"
    releases = ((V2, b"containerd/containerd/v2"), (V1_7, b"io.containerd.nri.v1"))

    @property
    def config_path(self) -> str:
        named = self.flags.get("config") or self.flags.get("c") or "/etc/containerd/config.toml"
        folders = self.service.settings.get("WorkingDirectory", []) if self.service else []
        return posixpath.normpath(posixpath.join("/", *(f.lstrip("-") for f in folders), named))

    @property
    def possible_releases(self) -> list[str]:
        found = super().possible_releases
        if len(found) < 2:
            return found
        # Behind a wrapper script, only `config dump` tells the releases apart.
        dumped = self.snapshot.facts.get("nri")
        if dumped == "absent" and not any(NRI in t for t in self.snapshot.files.values()):
            return []
        return [V2] if dumped == "on" else found

    def collect_config(self, tree: Tree) -> None:
        containerd_config.collect(self.snapshot, tree, self.config_path)

    def config(self, release: str) -> ContainerdConfig:
        return ContainerdConfig.read(self.snapshot, self.config_path, release)

    def configured_socket(self) -> str:
        return self.flags.get("address") or self.flags.get("a") or self.config(V2).address

    def read_nri(self, release: str) -> NriConfig:
        config = self.config(release)
        facts = self.snapshot.facts
        is_broken = self.has_own_unit and facts.get("nri") == "broken"
        # A node's program has answered for itself. An image's cannot be run.
        if release == V2 and self.has_own_unit and (is_broken or "containerd_traits" in facts):
            config.require_versions(facts.get("containerd_traits", ["checks_imports"]))
        if is_broken:
            raise NodetuneError(
                "`containerd config dump` fails on the node; fix containerd's configuration first"
            )
        obstacles = [
            Obstacle(f"{it.path} has NRI in {it.key}", it.path, ((it.key, json.dumps(others)),))
            for it, others in config.lists_naming("disabled_plugins", NRI)
        ]
        # It is CRI that starts NRI. A platform that writes the file anew at boot brings CRI back.
        if not self.flavour.rewrites_runtime_config:
            obstacles += [
                Obstacle(f"{it.path} has CRI in {it.key}, so that containerd can run no pod")
                for it, _ in config.lists_naming("disabled_plugins", CRI)
            ]
        for name in ("disable", "disable_connections"):
            if (it := config.setting(NRI, name, bool)) and it.value:
                reason = f"{it.path} sets NRI's {name} = true"
                obstacles.append(Obstacle(reason, it.path, ((it.key, "false"),)))
        if release == V1_7 and not config.setting(NRI, "disable", bool):
            obstacles.append(self._off_by_default(config))
        socket = config.setting(NRI, "socket_path", str)
        return NriConfig(obstacles, socket.value if socket else "")

    def _off_by_default(self, config: ContainerdConfig) -> Obstacle:
        path, table = self.config_path, f"plugins/{config.plugin_name(NRI)}"
        version: tuple[tuple[str, str], ...] = ()
        if tables := config.tables(NRI):
            _, path, table = tables[-1]
        elif not self.snapshot.value(path):
            version, table = (("version", "2"),), f"plugins/{NRI}"
        reason = f"containerd 1.7 leaves NRI off, since {path} does not set its disable = false"
        return Obstacle(reason, path, (*version, (f"{table}/disable", "false")))

    def check_command(self, path: str) -> list[str]:
        # An import that is read by itself can have another format than it has among the rest.
        is_main = path == self.config_path
        return [self.program, "--config", "{}", "config", "dump"] if is_main else []

    def print_config_command(self) -> list[str]:
        config = ["--config", self.config_path] if self.config_path in self.snapshot.files else []
        return [self.program, *config, "config", "dump"]

    def ask(self, run: Callable[[list[str]], str]) -> SnapshotFacts:
        # The dump can hold registry passwords, so only this one answer leaves the node.
        try:
            dump = run(self.print_config_command())
        except NodetuneError:
            return {"nri": "broken"}
        table = re.search(r"""(?s)nri\.v1\.nri["']\]([^[]*)""", dump)
        if table is None:
            return {"nri": "absent"}
        return {"nri": "off" if re.search(r"\bdisable\w* = true", table[1]) else "on"}


class EmbeddedContainerd(Containerd):
    """The containerd 2 of k3s and RKE2, which write its file from a template at each start."""

    restart_disturbs = Disturbs.CPUS
    has_own_unit = False

    @property
    def unit(self) -> str:
        return self.flavour.unit

    @property
    def is_installed(self) -> bool:
        return self.flavour.embedded_runtime is not None

    @property
    def config_path(self) -> str:
        assert self.flavour.embedded_runtime
        return self.flavour.embedded_runtime.config

    @property
    def possible_releases(self) -> list[str]:
        return [V2]

    def serves(self, endpoint: str) -> bool:
        assert self.flavour.embedded_runtime
        return self.flavour.embedded_runtime.state in endpoint

    def collect(self, tree: Tree) -> None:
        if self.is_installed:
            self.collect_config(tree)
            for template in self._templates:
                containerd_config.collect(self.snapshot, tree, template)
                add_files(self.snapshot, tree, self._drop_ins(template))

    def config(self, release: str) -> ContainerdConfig:
        """Read what the next start will write, less the parts that hold nothing of NRI."""
        files = dict(self.snapshot.files)
        template = next((path for path in self._templates if path in files), None)
        if template is None and self.config_path in files:
            return super().config(release)
        main = template or self._templates[0]
        text = files.get(main, _BASE)
        imports = f"imports = {json.dumps([self._drop_ins(main)])}\n" if _uses_base(text) else ""
        files[main] = imports + _static_part(main, text)
        return ContainerdConfig.read(replace(self.snapshot, files=files), main, release)

    def read_nri(self, release: str) -> NriConfig:
        obstacles, socket = super().read_nri(release)
        # Its files are generated, and reading them anew restarts the kubelet.
        return NriConfig([Obstacle(obstacle.reason) for obstacle in obstacles], socket)

    def print_config_command(self) -> list[str]:
        return ["cat", self.config_path]

    def ask(self, run: Callable[[list[str]], str]) -> SnapshotFacts:
        return {}

    @property
    def _templates(self) -> list[str]:
        folder = posixpath.dirname(self.config_path)
        return [f"{folder}/config-v3.toml.tmpl", f"{folder}/config.toml.tmpl"]

    @staticmethod
    def _drop_ins(template: str) -> str:
        return f"{template.removesuffix('.tmpl')}.d/*.toml"


def _uses_base(template: str) -> bool:
    return bool(re.search(r'\{\{-?\s*template\s+"base"', template))


def _static_part(path: str, template: str) -> str:
    """Return a Go template's top-level keys and NRI table, without the lines that have actions."""
    top, *tables = re.split(r"(?m)^(?=[ \t]*\[)", template)
    kept = top + "".join(table for table in tables if NRI in table.partition("\n")[0])
    if computed := re.search(r"(?m)^[ \t]*(disable(?:_\w+)?|socket_path)[ \t]*=.*\{\{", kept):
        raise NodetuneError(f"{path} computes {computed[1]}, so whether NRI is open is unknown")
    return re.sub(r"(?ms)^[^\n]*?\{\{.*?\}\}[^\n]*", "", kept)
