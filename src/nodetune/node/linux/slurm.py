"""Slurm's node daemon, and where its cgroup v2 plugin puts jobs."""

from __future__ import annotations

import re

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.model.snapshot import Snapshot, to_text
from nodetune.node.linux import unit_files
from nodetune.node.linux.reads import Reads
from nodetune.node.linux.tree import Tree

SLURMD = "slurmd.service"
SCOPE = "slurmstepd.scope"
_CGROUP_SLICE = r'(?im)^\s*CgroupSlice\s*=\s*"?([\w.-]+\.slice)'
_CONFIGS = ("/etc/slurm*/cgroup.conf", "/run/slurm/conf/cgroup.conf", "/opt/slurm/etc/cgroup.conf")
_SCOPES = f"/sys/fs/cgroup/*.slice/*{SCOPE}"
_LIVE_SCOPES = f"{_SCOPES}/cgroup.events"
READS = Reads(
    files=[*_CONFIGS, _LIVE_SCOPES], links=[paths.enabling_link(SLURMD)], services=[SLURMD]
)


def job_slices(snapshot: Snapshot) -> set[str]:
    """Return the top-level slices that hold slurmd or its jobs; none where there is no Slurm."""
    if not _is_present(snapshot):
        return set()
    live = {path.split("/")[4] for path in snapshot.matching(_LIVE_SCOPES)}
    return {"system.slice", *live, *(name for name in named_slices(snapshot) if "-" not in name)}


def named_slices(snapshot: Snapshot) -> dict[str, str]:
    """Return each slice that is configured for slurmd or its jobs, with the file that names it."""
    if not _is_present(snapshot):
        return {}
    found = {
        name: path
        for pattern in _CONFIGS
        for path in snapshot.matching(pattern)
        for name in re.findall(_CGROUP_SLICE, snapshot.files[path])
    }
    files = unit_files.paths_of(snapshot, SLURMD)
    if path := unit_files.source_of(snapshot, files, "Service", "Slice"):
        found[unit_files.read_section(snapshot, [path], "Service")["Slice"][-1]] = path
    return found


def running_jobs(tree: Tree) -> list[str]:
    """Return the node's jobs. Raise NodetuneError where slurmd runs and they cannot be read."""
    scopes = tree.glob(_SCOPES)
    if not scopes:
        return _steps_beside_slurmd(tree)
    jobs = []
    for scope in scopes:
        if tree.read(f"{scope}/cgroup.events") is None:
            raise NodetuneError(f"Slurm's jobs cannot be read from {scope}")
        # A job's cgroup is `job_N`, or its unique id. `system` holds a process that never ends.
        for name in sorted(set(tree.names(scope)) - {"system"}):
            is_cgroup = bool(tree.names(f"{scope}/{name}"))
            events = tree.read(f"{scope}/{name}/cgroup.events") or b""
            if is_cgroup and b"populated 0" not in events:
                jobs.append(name.removeprefix("job_"))
    return jobs


def is_in_job(cgroups: str, job: str) -> bool:
    """Return whether a process is of one of `running_jobs`, given its file `cgroup` in /proc."""
    return bool(re.search(rf"{SCOPE}/(job_)?{re.escape(job)}/", cgroups))


def _steps_beside_slurmd(tree: Tree) -> list[str]:
    """Without its cgroup plugin, Slurm leaves each step's slurmstepd in slurmd's own cgroup."""
    listed = [
        tree.read(path) for path in tree.glob(f"/sys/fs/cgroup/*.slice/{SLURMD}/cgroup.procs")
    ]
    pids = to_text(b"\n".join(filter(None, listed))).split()
    if not pids and tree.link(paths.invocation_link(SLURMD)):
        raise NodetuneError("slurmd runs, and its jobs cannot be read")
    steps = (pid for pid in pids if tree.read(f"/proc/{pid}/comm") == b"slurmstepd\n")
    return [f"of process {pid}" for pid in steps]


def _is_present(snapshot: Snapshot) -> bool:
    # An installed slurmd counts, since clouds start it from a script and never enable it.
    installed = unit_files.paths_of(snapshot, SLURMD)
    enabled = paths.enabling_link(SLURMD) in snapshot.links
    return bool(installed or enabled or snapshot.matching(_LIVE_SCOPES))


def holds_jobs(unit: str) -> bool:
    """Return whether the unit needs every CPU. slurmd hands out only the CPUs that it sees."""
    return unit == SLURMD or unit.endswith(SCOPE)
