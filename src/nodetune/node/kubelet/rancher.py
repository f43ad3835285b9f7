"""k3s and RKE2, which run containerd and the kubelet in one unit."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.model.snapshot import Snapshot
from nodetune.node.kubelet.documents import collect_drop_ins, drop_ins_below, read_yaml
from nodetune.node.kubelet.flags import Arguments, is_true
from nodetune.node.kubelet.flavour import EmbeddedRuntime, Flavour, collect_checkpoints
from nodetune.node.linux.collecting import add_files
from nodetune.node.linux.reads import Reads
from nodetune.node.linux.service import Service, flag_pairs
from nodetune.node.linux.tree import Tree

if TYPE_CHECKING:
    from nodetune.node.kubelet.config import Kubelet

_FIRST_WITH_DROP_INS = (1, 32)
# A snapshot is taken without a YAML library, so these find the paths that it must follow.
_PATH = r"""["']?([\w/.~][^\s"',\]}]*)"""
_DATA_DIR = re.compile(rf"""(?:^|[\s{{,"'])(?:data-dir|d)["']? *:\s*{_PATH}""")
_KUBELET_PATH = re.compile(
    rf"""(?<!\w)(?<!\w-)(config|config-dir|root[-_]dir)(?:[+-]?=|["']?\s*(?:,|\n *-)\s*){_PATH}"""
)
_PROTECT = "protect-kernel-defaults"
_ENDPOINT, _DOCKER_SOCKET = "container-runtime-endpoint", "/run/k3s/cri-dockerd/cri-dockerd.sock"
_COPIES = {"config": "10-cli-config.conf", "config-dir": "20-cli-config-dir"}


class _Rancher(Flavour):
    ctr: tuple[str, ...]
    join_sets_static_pod_path = True

    def __init__(self, unit: str, data_dir: str = "") -> None:
        self.unit, self.program = unit, self.name
        self._data_dir = data_dir or f"/var/lib/rancher/{self.name}"
        self._default_config = f"/etc/rancher/{self.name}/config.yaml"
        agent = f"{self._data_dir}/agent"
        self.drop_ins = f"{agent}/etc/kubelet.conf.d"
        self.defaults = {"staticPodPath": f"{agent}/pod-manifests"}
        self.credentials = (f"{agent}/client-kubelet.key",)
        self.embedded_runtime: EmbeddedRuntime = EmbeddedRuntime(
            f"{agent}/etc/containerd/config.toml",
            "/run/k3s/containerd",
            tuple(word.format(data_dir=self._data_dir) for word in self.ctr),
        )
        self.reads = Reads(files=[self._default_config], links=[paths.enabling_link(unit)])

    def detect(self, snapshot: Snapshot) -> bool:
        # RKE2 installs both of its units, and any of them can stand beside an unused kubelet's.
        links = {paths.invocation_link(self.unit), paths.enabling_link(self.unit)}
        return not links.isdisjoint(snapshot.links)

    def located(self, snapshot: Snapshot) -> _Rancher:
        service = Service.read(snapshot, self.unit)
        if service is None:
            return self
        named = _DATA_DIR.findall(self._config_text(snapshot, service))
        return type(self)(self.unit, self._choose_data_dir(service, named))

    def collect(self, snapshot: Snapshot, tree: Tree, service: Service) -> None:
        config = self._config(service)
        add_files(snapshot, tree, config, *filter(_is_yaml, tree.glob(f"{config}.d/*")))
        here = self.located(snapshot)
        add_files(snapshot, tree, here.embedded_runtime.config)
        collect_drop_ins(snapshot, tree, here.drop_ins)
        collect_checkpoints(snapshot, tree, {})
        text = "\n".join([self._config_text(snapshot, service), ",".join(service.command)])
        for flag, path in _KUBELET_PATH.findall(text.replace(",--kubelet-arg", "")):
            if flag == "config":
                add_files(snapshot, tree, service.absolute(path))
            elif flag == "config-dir":
                collect_drop_ins(snapshot, tree, service.absolute(path))
            else:
                collect_checkpoints(snapshot, tree, {"root-dir": path})

    def arguments(self, snapshot: Snapshot, service: Service) -> Arguments:
        given = (p for p in self._kubelet_arguments(snapshot, service) if p[0] not in _COPIES)
        own = self._own_flags(snapshot, service)
        endpoint = _DOCKER_SOCKET if is_true(own.get("docker")) else own.get(_ENDPOINT)
        external = [(_ENDPOINT, endpoint)] if endpoint else []
        # RKE2's profiles for the CIS benchmark turn it on.
        protects = is_true(own.get(_PROTECT)) or own.get("profile", "").startswith("cis")
        implied = [(_PROTECT, "true")] if protects else []
        return [*external, *implied, *given, ("config-dir", self.drop_ins)]

    def argument_files(self, snapshot: Snapshot, service: Service) -> list[str]:
        return [*self._config_files(snapshot, service), *super().argument_files(snapshot, service)]

    def copied_drop_ins(self, snapshot: Snapshot, service: Service) -> dict[str, str]:
        given, copies = dict(self._kubelet_arguments(snapshot, service)), {}
        for flag, name in _COPIES.items():
            if flag in given and not given[flag].startswith(self.drop_ins):
                source = service.absolute(given[flag])
                for path in [source] if flag == "config" else drop_ins_below(snapshot, source):
                    copies[f"{self.drop_ins}/{name}{path.removeprefix(source)}"] = path
        return copies

    def problems(self, kubelet: Kubelet, in_image: bool) -> list[str]:
        snapshot, service = kubelet.snapshot, kubelet.service
        config, options = self._config(service), self._options(snapshot, service)
        files = ", ".join(self._config_files(snapshot, service))
        named = [str(value) for key in ("d", "data-dir") for value in options.get(key, [])]
        if re.match("/https?:", config):
            return [f"{self.name} takes its --config from a URL, which nodetune cannot read"]
        if (self._choose_data_dir(service, named) or self._data_dir) != self._data_dir:
            return [f"cannot follow data-dir in {files}; write it once, as a plain path"]
        if is_true(self._own_flags(snapshot, service).get("disable-agent")):
            return [f"{self.name} runs no kubelet, since it has disable-agent"]
        has_written = snapshot.matching(f"{self.drop_ins}/00-{self.name}-*")
        if not has_written and (kubelet.version or (0, 0)) < _FIRST_WITH_DROP_INS:
            return [f"{self.name} must be 1.32 or later, so that it reads {self.drop_ins}"]
        return []

    def _config(self, service: Service) -> str:
        flagged = (value for name, value in flag_pairs(service.command) if name in ("config", "c"))
        named = service.environment.get(f"{self.name.upper()}_CONFIG_FILE") or next(flagged, "")
        return service.absolute(named or self._default_config)

    def _config_files(self, snapshot: Snapshot, service: Service) -> list[str]:
        config = self._config(service)
        below = (f"{config}.d/{name}" for name in snapshot.children(f"{config}.d"))
        return [path for path in (config, *filter(_is_yaml, below)) if path in snapshot.files]

    def _config_text(self, snapshot: Snapshot, service: Service) -> str:
        texts = (snapshot.files[path] for path in self._config_files(snapshot, service))
        return re.sub(r"(?m)(^|\s)#.*", "", "\n".join(texts).replace("\ufeff", ""))

    def _choose_data_dir(self, service: Service, in_files: list[str]) -> str:
        """The command line overrules the files, which overrule the environment."""
        flagged = [v for name, v in flag_pairs(service.command) if name in ("data-dir", "d")]
        variable = service.environment.get(f"{self.name.upper()}_DATA_DIR", "")
        chosen = [variable, *in_files, *flagged][-1]
        return service.absolute(chosen or f"/var/lib/rancher/{self.name}")

    def _options(self, snapshot: Snapshot, service: Service) -> dict[str, list[Any]]:
        """Merge the files. A key replaces its earlier values, unless it ends in `+`."""
        options: dict[str, list[Any]] = {}
        for path in self._config_files(snapshot, service):
            for key, value in read_yaml(snapshot, path).items():
                name = key.removesuffix("+")
                values = value if isinstance(value, list) else [] if value is None else [value]
                if name == "kubelet-arg" and not all(isinstance(item, str) for item in values):
                    raise NodetuneError(f"{key} in {path} should hold text such as max-pods=50")
                options[name] = [*(options.get(name, []) if name != key else []), *values]
        return options

    def _own_flags(self, snapshot: Snapshot, service: Service) -> dict[str, str]:
        options = self._options(snapshot, service).items()
        scalars = {k: str(v[-1]) for k, v in options if v and isinstance(v[-1], (str, int))}
        return {**scalars, **{k: v or "true" for k, v in flag_pairs(service.command)}}

    def _kubelet_arguments(self, snapshot: Snapshot, service: Service) -> Arguments:
        command = re.sub("\0(--?kubelet-arg)\0", "\0\\1=", "\0".join(service.command))
        flagged = re.findall("\0--?kubelet-arg=([^\0]*)", command)
        given = iter([*self._options(snapshot, service).get("kubelet-arg", []), *flagged])
        found: list[tuple[str, str]] = []
        for argument in given:
            name, equals, value = argument.removeprefix("--").partition("=")
            if not equals:
                value = next(given, "") if name in _COPIES else "true"
            # `name+=value` goes after the other values of its flag, and `name-=value` before.
            place = 0 if name.endswith("-") else len(found)
            found.insert(place, (name.rstrip("+-").replace("_", "-"), value))
        return found


def _is_yaml(path: str) -> bool:
    return path.lower().endswith((".yaml", ".yml"))


class K3s(_Rancher):
    name = "k3s"
    ctr = ("k3s", "ctr")


class Rke2(_Rancher):
    name = "rke2"
    ctr = ("{data_dir}/bin/ctr",)
