"""Slurm's node daemon, and where its cgroup v2 plugin puts jobs."""

from __future__ import annotations

import re

from nodetune.model import paths
from nodetune.model.reads import Reads
from nodetune.model.service import Service
from nodetune.model.snapshot import Snapshot

SLURMD = "slurmd.service"
_SCOPE = "slurmstepd.scope"
_CONFIGS = ("/etc/slurm*/cgroup.conf", "/run/slurm/conf/cgroup.conf", "/opt/slurm/etc/cgroup.conf")
_LIVE_SCOPES = f"/sys/fs/cgroup/*.slice/*{_SCOPE}/cgroup.events"
READS = Reads(
    files=[*_CONFIGS, _LIVE_SCOPES], links=[paths.enabling_link(SLURMD)], services=[SLURMD]
)


def job_slices(snapshot: Snapshot) -> set[str]:
    """Return the top-level slices that hold slurmd or its jobs; none where there is no Slurm.

    An installed slurmd counts, since clouds start it from a script and never enable it.
    """
    service = Service.read(snapshot, SLURMD)
    live = {path.split("/")[4] for path in snapshot.matching(_LIVE_SCOPES)}
    if not (service or live or paths.enabling_link(SLURMD) in snapshot.links):
        return set()
    configs = "\n".join(snapshot.files[p] for each in _CONFIGS for p in snapshot.matching(each))
    named = re.findall(r'(?im)^\s*CgroupSlice\s*=\s*"?([\w.]+\.slice)', configs)
    own = service.settings.get("Slice", [])[-1:] if service else []
    return {"system.slice", *live, *named, *(name for name in own if "-" not in name)}


def holds_jobs(unit: str) -> bool:
    """Return whether the unit needs every CPU. slurmd hands out only the CPUs that it sees."""
    return unit == SLURMD or unit.endswith(_SCOPE)
