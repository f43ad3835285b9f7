"""CRI-O, which reads crio.conf, then every file below crio.conf.d, then its flags."""

from __future__ import annotations

import posixpath
from typing import Any

from nodetune.model.errors import NodetuneError
from nodetune.node.linux.collecting import add_files
from nodetune.node.linux.tree import Tree
from nodetune.node.runtime.runtime import NriConfig, Obstacle, Runtime, read_toml, socket_path

_ON_BY_DEFAULT, _OFF_BY_DEFAULT = "1.30", "1.26"
_DEEPEST_DROP_IN = 8
_GO_TRUE = ("", "1", "t", "true")  # a flag that stands alone is true


class Crio(Runtime):
    name = "crio"
    daemon = "crio.service"
    releases = (
        (_ON_BY_DEFAULT, b'toml:"auto_reload_registries"'),
        (_OFF_BY_DEFAULT, b'toml:"enable_nri"'),
    )

    @property
    def config_path(self) -> str:
        return self._path("CONTAINER_CONFIG", ("config", "c"), "/etc/crio/crio.conf")

    @property
    def drop_ins(self) -> str:
        return self._path("CONTAINER_CONFIG_DIR", ("config-dir", "d"), "/etc/crio/crio.conf.d")

    def collect_config(self, tree: Tree) -> None:
        depths = range(1, _DEEPEST_DROP_IN + 1) if self.drop_ins else ()
        add_files(
            self.snapshot, tree, self.config_path, *(self.drop_ins + "/*" * n for n in depths)
        )

    def configured_socket(self) -> str:
        return self.flags.get("listen") or str(self._setting("api", "listen", str)[0] or "")

    def read_nri(self, release: str) -> NriConfig:
        obstacles = []
        for name, needed in (("enable_nri", True), ("nri_disable_connections", False)):
            value, path, key = self._setting("nri", name, bool)
            flag, edit = name.replace("_", "-"), ((key, str(needed).lower()),)
            if flag in self.flags:
                if (self.flags[flag].lower() in _GO_TRUE) != needed:
                    obstacles.append(Obstacle(f"{self.unit} closes NRI with its --{flag}"))
            elif value not in (None, needed):
                obstacles.append(Obstacle(f"{path} sets {name} = {str(value).lower()}", path, edit))
            elif value is None and needed and release == _OFF_BY_DEFAULT:
                path = f"{self.drop_ins}/90-nodetune.conf" if self.drop_ins else self.config_path
                reason = "CRI-O before 1.30 leaves NRI off, since no file sets enable_nri"
                obstacles.append(Obstacle(reason, path, edit))
        socket = self.flags.get("nri-listen") or self._setting("nri", "nri_listen", str)[0]
        return NriConfig(obstacles, socket or "")

    def limit_conflicts(self, name: str) -> list[str]:
        limits, source, _ = self._setting("runtime", "default_ulimits", list)
        if "default-ulimits" in self.flags:
            limits, source = self.flags["default-ulimits"].split(","), self.unit
        named = [limit for limit in map(str, limits or []) if limit.startswith(f"{name}=")]
        return [f"{limit} in the default_ulimits of {source}" for limit in named]

    def print_config_command(self) -> list[str]:
        config = ["--config", self.config_path if self.config_path in self.snapshot.files else ""]
        return [self.program, *config, "--config-dir", self.drop_ins, "config"]

    def list_images_command(self) -> list[str]:
        socket = socket_path(self.configured_socket() or "/run/crio/crio.sock")
        return ["crictl", "--runtime-endpoint", f"unix://{socket}", "images", "--output=json"]

    def _path(self, variable: str, flags: tuple[str, str], default: str) -> str:
        """Return a path of its configuration, or "" where the unit turns that off."""
        environment = self.service.environment if self.service else {}
        named = (self.flags[flag] for flag in flags if flag in self.flags)
        path = next(named, environment.get(variable) or default)
        return path and posixpath.normpath(posixpath.join("/", path))

    def _setting(self, table: str, name: str, kind: type) -> tuple[Any, str, str]:
        """Return a key's last value, its file and its spelling there. Case does not count."""
        folder = self.drop_ins
        below = [p for p in self.snapshot.files if folder and p.startswith(f"{folder}/")]
        found: tuple[Any, str, str] = None, "", f"crio/{table}/{name}"
        for path in [self.config_path, *sorted(below, key=lambda path: path.split("/"))]:
            value: Any = read_toml(self.snapshot, path)
            spelled = []
            for part in ("crio", table, name):
                keys = [k for k in value if k.lower() == part] if isinstance(value, dict) else []
                value = value[keys[-1]] if keys else None
                spelled += keys[-1:]
            if value is not None:
                if type(value) is not kind:
                    raise NodetuneError(f"{path}: {name} has a type that CRI-O rejects")
                found = value, path, "/".join(spelled)
        return found
