"""What nodetune needs of a container runtime."""

from __future__ import annotations

import contextlib
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from nodetune.model import paths
from nodetune.model.changes import Disturbs
from nodetune.model.errors import NodetuneError
from nodetune.model.snapshot import Snapshot
from nodetune.model.snapshot_facts import SnapshotFacts
from nodetune.node.kubelet.flavour import Flavour
from nodetune.node.linux import toml
from nodetune.node.linux.collecting import add_links
from nodetune.node.linux.service import Service, parse_flags
from nodetune.node.linux.tree import Folder, Tree

_PROGRAM_FOLDERS = ("/usr/local/bin", "/usr/bin", "/opt/bin")
_CHUNK_BYTES, _LONGEST_MARKER = 1 << 20, 64


class NriVerdict(NamedTuple):
    accepts: bool | None  # None: unknown
    reason: str = ""  # why not, or why it is unknown


class Obstacle(NamedTuple):
    """Something that keeps the agent from NRI, and the edit of a TOML file that removes it."""

    reason: str
    path: str = ""  # empty where no edit of ours can
    keys: tuple[tuple[str, str], ...] = ()


class NriConfig(NamedTuple):
    obstacles: list[Obstacle]
    socket: str = ""  # empty for the default


class Runtime(ABC):
    """A runtime as one snapshot shows it."""

    name: str  # also the file name of its program
    daemon: str  # the unit that nodetune's own units are ordered against
    # Its releases that read configuration alike, newest first, each with bytes that only its
    # program and later ones have. A program with none of them has no NRI.
    releases: tuple[tuple[str, bytes], ...]
    restart_disturbs = Disturbs.SERVICE
    has_own_unit = True  # so that the agent can start between it and the kubelet

    def __init__(self, snapshot: Snapshot, flavour: Flavour) -> None:
        self.snapshot, self.flavour = snapshot, flavour

    @property
    def unit(self) -> str:
        """The unit whose limits containers inherit."""
        return self.daemon

    @cached_property
    def service(self) -> Service | None:
        return Service.read(self.snapshot, self.unit)

    @property
    def is_installed(self) -> bool:
        return self.service is not None

    @property
    def is_in_use(self) -> bool:
        links = (paths.invocation_link(self.unit), paths.enabling_link(self.unit))
        return any(link in self.snapshot.links for link in links)

    def serves(self, endpoint: str) -> bool:
        """Return whether this is the runtime at a kubelet's endpoint."""
        with contextlib.suppress(NodetuneError):
            if socket_path(endpoint) == socket_path(self.configured_socket()):
                return True
        return self.name in endpoint

    def collect(self, tree: Tree) -> None:
        """Add its unit, its configuration and its release to the snapshot."""
        Service.collect(self.snapshot, tree, self.unit)
        if self.is_installed:
            add_links(self.snapshot, tree, paths.enabling_link(self.unit))
            self.collect_config(tree)
            self.snapshot.facts.setdefault("runtime_releases", {})[self.name] = self._read_release(
                tree
            )

    @property
    def has_nri(self) -> bool:
        """False for a release from before NRI, under which the agent finds pods by polling."""
        return bool(self.possible_releases)

    def nri_verdict(self) -> NriVerdict:
        """Return whether NRI will accept the agent once the runtime starts on its present files."""
        if not self.has_nri:
            return NriVerdict(False, f"this release of {self.name} has no NRI")
        try:
            configs = self.nri_configs
        except NodetuneError as error:
            return NriVerdict(False, str(error))
        if reasons := [config.obstacles[0].reason for config in configs if config.obstacles]:
            if len(reasons) < len(configs):
                return NriVerdict(None, f"the release of {self.name} is unknown, and {reasons[0]}")
            return NriVerdict(False, reasons[0])
        if len({socket_path(config.socket or paths.NRI_SOCKET) for config in configs}) > 1:
            return NriVerdict(None, f"the release of {self.name} is unknown, and so its socket")
        agents = self.snapshot.value(paths.NRI_SOCKET_FILE) or paths.NRI_SOCKET
        if agents != self.nri_socket:
            return NriVerdict(False, f"NRI listens at {self.nri_socket}, not at {agents}")
        return NriVerdict(True)

    @cached_property
    def nri_configs(self) -> list[NriConfig]:
        """NRI's configuration under each possible release that would start on these files."""
        found, errors = [], []
        for release in self.possible_releases:
            try:
                found.append(self.read_nri(release))
            except NodetuneError as error:
                errors.append(error)
        if errors and not found:
            raise errors[0]
        return found

    @property
    def nri_socket(self) -> str:
        named = (config.socket for config in self.nri_configs if config.socket)
        return socket_path(next(named, paths.NRI_SOCKET))

    @property
    def possible_releases(self) -> list[str]:
        known = self.snapshot.facts.get("runtime_releases", {}).get(self.name)
        return [name for name, _ in self.releases if known in (None, name)]

    @property
    def flags(self) -> dict[str, str]:
        return parse_flags(self.service.command if self.service else [])

    @property
    def program(self) -> str:
        command = self.service.command if self.service else []
        return next((word for word in command if posixpath.basename(word) == self.name), self.name)

    def ask(self, run: Callable[[list[str]], str]) -> SnapshotFacts:
        """Return the facts that only its program can give, on a live node."""
        return {}

    def check_command(self, path: str) -> list[str]:
        """Return a command that fails if the runtime rejects `{}` in the place of `path`."""
        return []

    def list_images_command(self) -> list[str]:
        """Return a command that prints the images' names, or [] for containerd's own client."""
        return []

    def limit_conflicts(self, name: str) -> list[str]:
        """Return the settings that keep containers from inheriting one of the unit's limits."""
        return []

    @abstractmethod
    def collect_config(self, tree: Tree) -> None: ...

    @abstractmethod
    def configured_socket(self) -> str:
        """Return the socket for the kubelet that its flags or files name, if they name one."""

    @abstractmethod
    def read_nri(self, release: str) -> NriConfig:
        """Read the files as this release does. Raise NodetuneError if it would not start."""

    @abstractmethod
    def print_config_command(self) -> list[str]:
        """Return a command whose output names the sandbox image."""

    def _read_release(self, tree: Tree) -> str | None:
        """Search the program, which an image cannot run. Return None if there is none to read."""
        if not isinstance(tree, Folder):
            return None
        for place in [self.program, *(f"{folder}/{self.name}" for folder in _PROGRAM_FOLDERS)]:
            with contextlib.suppress(OSError):
                return _search(tree.prefix + tree.resolve(f"/{place.lstrip('/')}"), self.releases)
        return None


def _search(program: str, markers: Sequence[tuple[str, bytes]]) -> str | None:
    found: set[str] = set()
    with open(program, "rb") as file:
        chunk = file.read(_CHUNK_BYTES)
        if not chunk or chunk.startswith(b"#!"):
            return None
        while markers[0][0] not in found:
            found.update(name for name, marker in markers if marker in chunk)
            if not (more := file.read(_CHUNK_BYTES)):
                break
            chunk = chunk[-_LONGEST_MARKER:] + more
    return next((name for name, _ in markers if name in found), "before NRI")


def socket_path(address: str) -> str:
    path = posixpath.normpath("/" + address.removeprefix("unix://").lstrip("/"))
    return re.sub("^/var/run/", "/run/", path)


def read_toml(snapshot: Snapshot, path: str) -> dict[str, Any]:
    # Snapshots are taken with the standard library alone, and parse no TOML.
    import tomlkit

    try:
        return toml.parse(snapshot.files.get(path, ""))
    except (tomlkit.exceptions.TOMLKitError, ValueError, RecursionError) as error:
        raise NodetuneError(f"{path} is not valid TOML: {error}") from None
