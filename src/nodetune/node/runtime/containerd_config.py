"""Reads containerd's configuration and its imports, as `LoadConfig` does in each release."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from nodetune.model.errors import NodetuneError
from nodetune.model.snapshot import Snapshot
from nodetune.node.linux.collecting import add_files
from nodetune.node.linux.tree import Tree
from nodetune.node.runtime.runtime import read_toml

V1_7, V2 = "1.7", "2"
NRI, CRI = "io.containerd.nri.v1.nri", "io.containerd.grpc.v1.cri"
_NEWEST_FORMAT = {V1_7: 2, V2: 4}
# How the releases of containerd 2 differ in the versions that they take, each by a text in the
# program. 2.3 brought version 4 and the check of imports, which later releases drop again.
TRAITS = {
    "limits_version": b"config version equal to or less than",
    "reads_version_4": b"io.containerd.server.v1",
    "checks_imports": b"higher than root config version",
}
_MOST_FILES = 1000
_STRING = r"""\"\"\"\s*.*?\"\"\"|'''\s*.*?'''|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
_IMPORTS = r"""(?im)^\W?[ \t]*["']?imports["']?[ \t]*=[ \t]*\["""


class ConfigValue(NamedTuple):
    value: Any
    path: str  # the file that decides it
    key: str  # as `knobs.syntax.Toml` names it


@dataclass(frozen=True)
class ContainerdConfig:
    release: str
    files: dict[str, dict[str, Any]]  # in the order in which they are merged

    @classmethod
    def read(cls, snapshot: Snapshot, main: str, release: str) -> ContainerdConfig:
        """Raise NodetuneError, which names the file, where containerd would refuse to start."""
        config, queue = cls(release, {}), [main]
        for path in queue:
            if path in config.files:
                continue
            if len(config.files) == _MOST_FILES:
                raise NodetuneError(f"{main} imports over the limit of {_MOST_FILES} files")
            if release == V2 and snapshot.files.get(path, "").startswith("\ufeff"):
                raise NodetuneError(f"{path} has a byte order mark, which containerd 2 rejects")
            config.files[path] = read_toml(snapshot, path)
            for name in config._top(path, "imports", list).value:
                queue += _resolve(snapshot, path, name)
        config._validate()
        return config

    @property
    def format(self) -> int:
        """The last `version` that any file gives."""
        return [1, *filter(None, (self._top(p, "version", int).value for p in self.files))][-1]

    def plugin_name(self, uri: str) -> str:
        """Return the name of a plugin's table. In format 1, release 1.7 knows only short names."""
        return uri.rpartition(".")[2] if (self.release, self.format) == (V1_7, 1) else uri

    def tables(self, uri: str) -> list[ConfigValue]:
        """Return the plugin's tables that count. In 1.7 each replaces the one before it whole."""
        name, found = self.plugin_name(uri), []
        for path in self.files:
            plugins = self._top(path, "plugins", dict)
            if name in plugins.value:
                table = ConfigValue(plugins.value[name], path, f"{plugins.key}/{name}")
                found.append(_of_type(table, dict))
        return found[-1:] if self.release == V1_7 else found

    def setting(self, uri: str, name: str, kind: type) -> ConfigValue | None:
        return self._last(self.tables(uri), name, kind)

    def lists_naming(self, key: str, uri: str) -> list[tuple[ConfigValue, list[str]]]:
        """Return each file's list that names the plugin, and that list without it."""
        found = []
        for path in self.files:
            listed, names = self._top(path, key, list), {self.plugin_name(uri)}
            # Release 2 migrates each file by itself, and takes `nri` for a gRPC plugin's name.
            if self.release == V2 and self._top(path, "version", int).value < 2 and uri == CRI:
                names.add("cri")
            if names.intersection(listed.value):
                found.append((listed, [name for name in listed.value if name not in names]))
        return found

    @property
    def address(self) -> str:
        tables = [self._top(path, "grpc", dict) for path in self.files]
        found = self._last([*tables, *self.tables("io.containerd.server.v1.grpc")], "address", str)
        return str(found.value) if found else ""

    def require_versions(self, traits: Collection[str]) -> None:
        """Raise NodetuneError for a file whose version a containerd 2 with `traits` refuses."""
        given = [(path, self._top(path, "version", int).value) for path in self.files]
        versions = [(path, version) for path, version in given if version]
        for path, version in versions:
            root, root_version = versions[0]
            if version == 4 and "reads_version_4" not in traits:
                if "limits_version" in traits:
                    raise NodetuneError(f"{path} has version 4, which needs containerd 2.3")
                may_refuse = True  # an unknown release either checks imports, or is too old
            else:
                may_refuse = "checks_imports" in traits
            if may_refuse and version > root_version:
                raise NodetuneError(
                    f"{path} has version {version}, and containerd does not start with an import "
                    f"above the version {root_version} of {root}",
                    hint="give both the same version",
                )

    def _top(self, path: str, name: str, kind: type) -> ConfigValue:
        found = self._last([ConfigValue(self.files[path], path, "")], name, kind)
        return found or ConfigValue(kind(), path, name)

    def _last(self, tables: list[ConfigValue], name: str, kind: type) -> ConfigValue | None:
        """Find a key as Go's decoders do: 1.7's also in capitals, and 2's in any case."""
        found = {
            key: ConfigValue(value, table.path, f"{table.key}/{key}".lstrip("/"))
            for table in tables
            for key, value in table.value.items()
            if key in (name, name.upper()) or (self.release == V2 and key.lower() == name)
        }
        return _of_type(found[max(found)], kind) if found else None

    def _validate(self) -> None:
        for path in self.files:
            version = self._top(path, "version", int).value
            if version == self.format > _NEWEST_FORMAT[self.release]:
                raise NodetuneError(f"{path}: containerd {self.release} reads no version {version}")
            keys = ["disabled_plugins", "required_plugins"]
            names = [name for key in keys for name in self._top(path, key, list).value]
            if self.release == V1_7:
                names += self._top(path, "plugins", dict).value
                pattern = r"io\.containerd\..*\..*" if self.format > 1 else ".*"
            else:
                pattern = r".*\..*" if version > 1 else ".*"
            if short := [name for name in names if not re.fullmatch(pattern, name)]:
                raise NodetuneError(f"{path}: containerd needs the plugin {short[0]} named in full")


def collect(snapshot: Snapshot, tree: Tree, main: str) -> None:
    """Add every file that the configuration can import, without parsing it."""
    add_files(snapshot, tree, main)
    queue = [main]
    for path in queue:
        for name in _possible_imports(snapshot.files.get(path, "")):
            pattern = _beside(path, name)
            wider = re.sub(r"[^/]*[?\[\\][^/]*", "*", pattern) if "*" in pattern else pattern
            for found in tree.glob(wider):
                if found not in queue and len(queue) <= _MOST_FILES:
                    add_files(snapshot, tree, found)
                    queue.append(found)


def _possible_imports(text: str) -> list[str]:
    names = []
    for start in re.finditer(_IMPORTS, text):
        for token in re.finditer(rf"{_STRING}|#[^\n]*|\]", text[start.end() :]):
            if token[0] == "]":
                break
            if token[0][0] != "#":
                name = token[0].strip(token[0][0]).lstrip("\r\n")
                with contextlib.suppress(ValueError):
                    name = json.loads(f'"{name}"') if token[0][0] == '"' else name
                names += [] if "\0" in name else [name]
    return names


def _resolve(snapshot: Snapshot, parent: str, name: str) -> list[str]:
    pattern = _beside(parent, name)
    if "*" not in pattern:
        if pattern not in snapshot.files:
            raise NodetuneError(f"{parent} imports {pattern}, which cannot be read")
        return [pattern]
    parts = pattern.replace("[^", "[!").split("/")
    paths = (path.split("/") for path in snapshot.files)
    found = [p for p in paths if len(p) == len(parts) and all(map(fnmatchcase, p, parts))]
    return ["/".join(path) for path in sorted(found)]


def _beside(parent: str, name: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(posixpath.dirname(parent), name)).lstrip("/")


def _of_type(setting: ConfigValue, kind: type) -> ConfigValue:
    items = setting.value if isinstance(setting.value, list) else []
    if type(setting.value) is not kind or not all(isinstance(item, str) for item in items):
        raise NodetuneError(f"{setting.path}: {setting.key} has a type that containerd rejects")
    return setting
