"""`nodetune-node first-boot`: reboots once into the kernel arguments, early in boot.

It runs for `first_boot = "reboot"`. `knobs.first_boot` decides whether that reboot is due.
"""

from __future__ import annotations

import contextlib
import os
import time

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.apply.executor import Executor
from nodetune.node.apply.local.this_node import plan_for_this_hardware, read_this_node
from nodetune.node.knobs import first_boot
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.linux import commands, files
from nodetune.node.platform import Platform

_VOLATILE_FILE_SYSTEMS = ("tmpfs", "ramfs", "rootfs", "overlay", "aufs")
_DRIVERS_S, _SHUTDOWN_S = 30, 120


def reboot_once() -> None:
    if not first_boot.before_reboot(*_node_and_desired_state()):
        return
    if commands.unit_property("sysinit.target", "ActiveState") == "active":
        raise NodetuneError(
            "the node has finished starting",
            hint="use `nodetune apply --reboot`, with the --profile that the image was baked with",
        )
    if (kind := files.mount_of(os.path.dirname(paths.ARGUMENTS_DUE))[1]) in _VOLATILE_FILE_SYSTEMS:
        raise NodetuneError(f"not rebooting: on {kind}, nothing would keep it from doing so again")
    # The plan reserves vectors for the IRQs that it sees.
    with contextlib.suppress(NodetuneError):
        commands.run(["udevadm", "settle", f"--timeout={_DRIVERS_S}"])
    changes = first_boot.before_reboot(*_node_and_desired_state())
    if not changes:
        return
    Executor("/").execute(changes)
    print("\n".join([*map(str, changes), "rebooting to load the kernel arguments"]), flush=True)
    # An orderly shutdown would first let the units that wait for this one start.
    commands.run(["systemctl", "reboot", "--force"])
    time.sleep(_SHUTDOWN_S)


def _node_and_desired_state() -> tuple[Platform, DesiredState]:
    node = read_this_node()
    return node, DesiredState(plan_for_this_hardware(node))
