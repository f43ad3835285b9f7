"""Kernel housekeeping that would otherwise visit isolated CPUs."""

from __future__ import annotations

from nodetune.knobs.claims import Claims
from nodetune.knobs.knob import Goal, Knob, render
from nodetune.model.changes import Change
from nodetune.model.plan import Plan
from nodetune.model.platform import Platform


def wanted(plan: Plan) -> dict[str, str]:
    # kcompactd ignores isolation, and would restart a stopped tick twice a second.
    tickless = {"vm.compaction_proactiveness": "0"} if plan.profile.cpus.nohz_full else {}
    return {
        **tickless,
        # Its scans unmap a running task's pages to learn where they are used.
        "kernel.numa_balancing": "0",
        "kernel.timer_migration": "1",
        "kernel.watchdog_cpumask": str(plan.housekeeping),
        "vm.stat_interval": "10",
    }


def changes(node: Platform, goal: Goal) -> list[Change]:
    claims = Claims(node, KNOB.name)
    if goal.live_partition:
        values = wanted(goal.live_partition)
        claims.file("/etc/sysctl.d/zz-nodetune.conf", render("sysctl.conf", values=values))
        for name, value in values.items():
            path = f"/proc/sys/{name.replace('.', '/')}"
            if path in node.snapshot.files:
                claims.setting(path, value, holds=node.snapshot.value(path) == value)
    return claims.changes()


KNOB = Knob("sysctls", "Sysctls", changes, at_boot=True, switchable=True)
