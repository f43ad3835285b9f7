"""Finds what a node has no room for: load or IRQs on housekeeping, and files on its disks."""

from __future__ import annotations

import re
from collections import Counter

from nodetune.model.changes import Change, Remove, Set, Write, flatten
from nodetune.model.plan import Plan
from nodetune.model.snapshot import to_bytes
from nodetune.node.knobs import host_units, irqs
from nodetune.node.linux import slurm
from nodetune.node.platform import Platform
from nodetune.node.pods import container_units
from nodetune.planning.housekeeping import cores_for
from nodetune.planning.kernel_args import after_boot

_MOST_FILLED = 0.5
# So that the advice still fits when the load is measured again.
_MARGIN = 1.1


def load_problems(node: Platform, plan: Plan) -> list[str]:
    """Refuse a split that the host's own load would fill by over half."""
    # Such a host loses nothing, and its load may only be what the present split lets it be.
    if any(len(cpus) <= len(plan.housekeeping) for cpus in host_units.confined_to(node)):
        return []
    measured = node.snapshot.facts.get("host_load", {})
    loads = {when: _to_be_confined(node, plan, load) for when, load in measured.items()}
    when = max(loads, key=lambda when: sum(loads[when].values()), default="")
    total = sum(loads.get(when, {}).values())
    if total <= _MOST_FILLED * len(plan.housekeeping):
        return []
    largest = sorted(loads[when].items(), key=lambda item: -item[1])[:3]
    users = ", ".join(f"{name.rpartition('/')[2]} {cpus:.1f}" for name, cpus in largest)
    return [
        f"the host's services, IRQs and kernel threads use {total:.1f} CPUs {when} ({users}), "
        f"which is over half of the housekeeping CPUs {plan.housekeeping}; "
        f"{_advice(node, plan, total * _MARGIN / _MOST_FILLED)}, "
        "or list a service in host.unconfined_units"
    ]


def _to_be_confined(node: Platform, plan: Plan, load: dict[str, float]) -> dict[str, float]:
    found = {}
    for cgroup, cpus in load.items():
        unit = cgroup.rpartition("/")[2]
        is_exempt = unit in plan.profile.host.unconfined_units or slurm.holds_jobs(unit)
        if not (is_exempt or container_units.holds(node.snapshot, cgroup)):
            found[cgroup] = cpus
    return found


def irq_problems(node: Platform, plan: Plan, changes: list[Change]) -> list[str]:
    """Refuse to move more IRQs than the housekeeping CPUs have vectors for."""
    if not any(isinstance(c, Set) and re.match(r"/proc/irq/\d", c.path) for c in changes):
        return []
    staying = {*irqs.unmovable(node), *irqs.left_alone(node, plan)}
    count = len(set(node.machine.irqs) - staying)
    needed = node.machine.cpus_for_irqs(count)
    if needed <= len(plan.housekeeping):
        return []
    return [
        f"{count} IRQs need the vectors of {needed} CPUs, and housekeeping has "
        f"{len(plan.housekeeping)}; {_advice(node, plan, needed)}, or configure fewer NIC queues"
    ]


def _advice(node: Platform, plan: Plan, cpus: float) -> str:
    machine = after_boot(node.machine, plan.profile)
    cores = cores_for(machine, cpus, places_pods=plan.profile.tiers.places_pods)
    if cores is None:
        return "no split of this machine is large enough, so set cpus.partition = false"
    instead = " in place of cpus.housekeeping" if plan.profile.cpus.housekeeping else ""
    return f"set cpus.housekeeping_cores = {cores}{instead}"


def file_problems(node: Platform, changes: list[Change]) -> list[str]:
    """Refuse a change of a file that is masked, or on a read-only or full file system."""
    free, found = node.snapshot.facts.get("free_bytes", {}), []
    needed: Counter[str] = Counter()
    for change in flatten(changes):
        if not isinstance(change, (Write, Remove)):
            continue
        if node.snapshot.links.get(change.path) == "/dev/null":
            found.append(f"{change.path} leads to /dev/null; unmask or remove it")
        holders = [folder for folder in free if change.path.startswith(f"{folder}/")]
        if holders:
            size = len(to_bytes(change.text)) if isinstance(change, Write) else 0
            needed[max(holders, key=len)] += size
    for folder, size in needed.items():
        room = free[folder]
        if room is None:
            found.append(f"{folder} is read-only; mount it read-write")
        elif size > room:
            found.append(f"{folder} is full: nodetune needs {size} bytes there; free some")
    return found
