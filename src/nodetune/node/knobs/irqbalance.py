"""Bans the isolated CPUs in irqbalance, which would otherwise move IRQs back."""

from __future__ import annotations

from nodetune.model.changes import Change, Disturbs
from nodetune.model.cpuset import CpuSet
from nodetune.node.knobs import units
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.knobs.syntax import EnvironmentFile
from nodetune.node.linux import envfile
from nodetune.node.linux.reads import Reads
from nodetune.node.linux.service import Service
from nodetune.node.platform import Platform

IRQBALANCE = "irqbalance.service"
# Which of the two wins depends on the version, so both get the same CPUs.
_MASK, _LIST = "IRQBALANCE_BANNED_CPUS", "IRQBALANCE_BANNED_CPULIST"


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    # Its environment file, not a unit drop-in, which would call for a daemon-reload.
    claims = Claims(node, KNOB.name, read_by=[IRQBALANCE], syntax=EnvironmentFile())
    plan, path = desired.live_partition, _environment_file(node)
    if plan and path:
        site = envfile.parse(claims.text_without_our_keys(path))
        banned = CpuSet.from_mask(site.get(_MASK, "")) | CpuSet.parse(site.get(_LIST, ""))
        # The site's ban stands too, unless it would leave IRQs nowhere to go.
        banned = plan.isolated | (CpuSet() if plan.housekeeping <= banned else banned)
        claims.keys(path, {_MASK: banned.as_mask(), _LIST: str(banned)})
    return units.then_restart(node, IRQBALANCE, claims.changes())


def problems(node: Platform, desired: DesiredState) -> list[str]:
    if desired.partition and node.is_running(IRQBALANCE) and not _environment_file(node):
        return [f"{IRQBALANCE} reads no file under /etc; give it an EnvironmentFile=, or stop it"]
    return []


def _environment_file(node: Platform) -> str | None:
    service = Service.read(node.snapshot, IRQBALANCE)
    files = service.environment_files if service else []
    return next((path for path in reversed(files) if path.startswith("/etc/")), None)


_READS = Reads(services=[IRQBALANCE])
KNOB = Knob(
    "irqbalance",
    "irqbalance",
    changes,
    problems,
    reads=_READS,
    at_boot=True,
    switchable=True,
    disturbs=Disturbs.CPUS,
)
