"""The systemd units that hold containers outside Kubernetes.

A cgroup cannot have more CPUs than its parent, so each unit above a container must keep every CPU.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from nodetune.model import documents
from nodetune.model.errors import InputError, LaterFormat
from nodetune.model.snapshot import Snapshot
from nodetune.node.linux import unit_files
from nodetune.node.linux.collecting import add_files
from nodetune.node.linux.tree import Tree
from nodetune.node.pods.work import container_cgroups

# Lists the units in which a container has been seen, since none runs yet as a node boots.
SEEN = "/etc/nodetune/container-units.json"

_PROGRAM_FOLDERS = ("/usr/bin", "/usr/sbin", "/usr/local/bin", "/opt/bin", "/snap/bin")
_MACHINES = ("machine.slice", "machine-.slice")
_ROOTLESS = ("user.slice", "user-.slice", "user@.service")
# Where each runtime puts its containers or virtual machines, unless it is told otherwise.
_UNITS_OF_PROGRAM = {
    "dockerd": ("system.slice",),
    "docker": ("system.slice",),
    "nerdctl": ("system.slice",),
    "dockerd-rootless.sh": _ROOTLESS,
    "podman": (*_MACHINES, *_ROOTLESS),
    "systemd-nspawn": (*_MACHINES, "systemd-nspawn@.service"),
    "libvirtd": _MACHINES,
    "virtqemud": _MACHINES,
}
_DOCKER_UNITS = [f"{base}/systemd/system/docker.service" for base in ("/etc", "/usr/lib", "/lib")]
_DOCKER_CONFIG = "/etc/docker/daemon.json"
_QUADLETS = [f"{base}/containers/systemd/*.container" for base in ("/etc", "/usr/share")]
_UNIT = re.compile(r"[\w:.@\\-]+\.(slice|service)")


def collect(snapshot: Snapshot, tree: Tree) -> None:
    add_files(snapshot, tree, SEEN)
    snapshot.facts["container_cgroups"] = sorted(container_cgroups(tree))
    snapshot.facts["units_of_runtimes"] = sorted(set(_of_installed_runtimes(tree)))


def names(snapshot: Snapshot) -> set[str]:
    """Return the units that hold containers, or will, under the names of their drop-in folders."""
    return {*snapshot.facts.get("units_of_runtimes", []), *seen(snapshot)}


def seen(snapshot: Snapshot) -> set[str]:
    """Return the units that hold a container, or did, and that no installed runtime explains."""
    found = _stored(snapshot)
    expected = set(snapshot.facts.get("units_of_runtimes", []))
    for cgroup in snapshot.facts.get("container_cgroups", []):
        found.update(set(_units_in(cgroup)) - expected)
    return found


def holds(snapshot: Snapshot, cgroup: str) -> bool:
    """Return whether a cgroup below the root is a container's, or in a service that runs some."""
    for container in snapshot.facts.get("container_cgroups", []):
        if f"{cgroup}/".startswith(f"{container}/"):
            return True
    services = (unit for unit in cgroup.split("/") if unit.endswith(".service"))
    return any(names(snapshot).intersection(unit_files.drop_in_names(unit)) for unit in services)


def _stored(snapshot: Snapshot) -> set[str]:
    if SEEN not in snapshot.files:
        return set()
    try:
        return set(filter(_UNIT.fullmatch, documents.load(snapshot.files[SEEN], SEEN)["units"]))
    except LaterFormat:
        raise
    except (InputError, KeyError, TypeError):  # a damaged file is replaced, and stops no boot
        return set()


def _of_installed_runtimes(tree: Tree) -> Iterator[str]:
    for folder in _PROGRAM_FOLDERS:
        for program in _UNITS_OF_PROGRAM.keys() & set(tree.names(folder)):
            yield from _UNITS_OF_PROGRAM[program]
    if any(map(tree.read, _DOCKER_UNITS)):
        yield from _UNITS_OF_PROGRAM["dockerd"]
    yield from _units_in(_dockers_parent(tree))
    # Podman runs the container of a Quadlet file inside the service of that name.
    for pattern in _QUADLETS:
        for path in tree.glob(pattern):
            name = path.rpartition("/")[2].removesuffix(".container")
            yield from _units_in(f"system.slice/{name}.service")


def _dockers_parent(tree: Tree) -> str:
    """Return the cgroup that Docker's configuration names for its containers, or ""."""
    try:
        parent = str(json.loads(tree.read(_DOCKER_CONFIG) or b"{}").get("cgroup-parent", ""))
    except (ValueError, AttributeError):  # Docker does not start either
        return ""
    if "-" in parent and parent.endswith(".slice"):
        return f"{parent.partition('-')[0]}.slice/{parent}"
    return parent


def _units_in(cgroup: str) -> Iterator[str]:
    """Yield the slices and the service in a cgroup's path, by names that fit their like too."""
    for unit in cgroup.strip("/").split("/"):
        if not _UNIT.fullmatch(unit) or unit.startswith(("kubepods", "-")):
            return
        if unit.endswith(".service"):
            yield re.sub(r"@.*", "@.service", unit)
            return
        yield re.sub(r"-.*", "-.slice", unit)
