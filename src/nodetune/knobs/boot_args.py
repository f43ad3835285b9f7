"""Kernel arguments, through a drop-in for GRUB's generator."""

from __future__ import annotations

import re

from nodetune.knobs.claims import Claims
from nodetune.knobs.knob import Goal, Knob, render
from nodetune.model import cmdline
from nodetune.model.changes import Change, Reboot, RebuildGrub
from nodetune.model.collect import GRUB_CONFIG
from nodetune.model.platform import Platform

# Read last: vendors' drop-ins assign the line afresh, and digits sort before their letters.
DROP_IN = "/etc/default/grub.d/zzz-nodetune.cfg"
_MAX_COMMAND_LINE = 2047
_ASSIGNS_AFRESH = re.compile(r"(?m)^\s*(?:export )?(GRUB_CMDLINE_LINUX_DEFAULT)=(?!.*\$\{?\1)")


def changes(node: Platform, goal: Goal) -> list[Change]:
    wanted = goal.partition.kernel_args if goal.partition else []
    claims = Claims(node, KNOB.name)
    if wanted:
        keys = "|".join(key.replace("_", "[_-]") for key in cmdline.OWNED_KEYS)
        claims.file(DROP_IN, render("grub.cfg", keys=keys, arguments=[*wanted, cmdline.MARKER]))
    found = claims.changes()
    if not cmdline.grub_carries(node.snapshot.files.get(GRUB_CONFIG, ""), wanted):
        found.append(RebuildGrub(wanted))
    if wanted and cmdline.owned(node.kernel_args) != wanted:
        found.append(Reboot("to load the kernel arguments"))
    if not wanted and cmdline.MARKER in node.kernel_args:
        found.append(Reboot("to drop the kernel arguments"))
    return found


def problems(node: Platform, goal: Goal) -> list[str]:
    plan, snapshot = goal.partition, node.snapshot
    if plan is None:
        return []
    found = []
    entries = cmdline.grub_entries(snapshot.files.get(GRUB_CONFIG, ""))
    if not (entries and snapshot.facts.get("grub_reads_drop_ins")):
        found.append(
            f"the boot loader is unsupported: nodetune needs a {GRUB_CONFIG} that is generated "
            "from /etc/default/grub.d, as on Debian and Ubuntu; or set cpus.partition = false"
        )
    # The kernel accepts the argument either way, but has this file only where it works.
    if plan.profile.cpus.nohz_full and "/sys/devices/system/cpu/nohz_full" not in snapshot.files:
        found.append(
            "nohz_full is unsupported: this kernel was built without CONFIG_NO_HZ_FULL; "
            "set cpus.nohz_full = false"
        )
    found += [
        f"{path} assigns the kernel command line afresh after nodetune's drop-in; rename it"
        for path, text in snapshot.files.items()
        if path.startswith("/etc/default/grub.d/")
        and path > DROP_IN
        and _ASSIGNS_AFRESH.search(text)
    ]
    others = [word for word in node.kernel_args if not cmdline.owned([word])]
    if len(" ".join([*others, *plan.kernel_args, cmdline.MARKER])) > _MAX_COMMAND_LINE:
        found.append(
            f"the kernel command line would pass {_MAX_COMMAND_LINE} characters; "
            "choose housekeeping CPUs in fewer ranges"
        )
    return found


KNOB = Knob("boot_args", "Kernel arguments", changes, problems)
