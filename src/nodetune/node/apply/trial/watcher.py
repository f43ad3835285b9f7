"""The transient unit that judges a trial boot which nodetune-confirm.service has not settled.

That unit is ordered after the kubelet's, which on k3s and EKS never comes up without a network.
"""

from __future__ import annotations

import contextlib

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.knobs.boot import trial_boot
from nodetune.node.linux import commands
from nodetune.node.platform import Platform

_UNIT = "nodetune-trial"
_AFTER_S = 600


def schedule(node: Platform) -> None:
    """Have it start some minutes into this boot, if that is a trial."""
    try:
        if trial_boot.is_open(node):
            options = [f"--unit={_UNIT}", f"--on-active={_AFTER_S}", "--no-block", "--collect"]
            commands.run(["systemd-run", *options, paths.PROGRAM, "watch-trial"], 30)
    except NodetuneError as error:  # the rest of the boot's tuning does not depend on it
        print(error)


def start_now() -> None:
    commands.run(["systemctl", "start", "--no-block", f"{_UNIT}.service"], 30)


def cancel() -> None:
    with contextlib.suppress(NodetuneError):  # it may have started, or ended, by now
        commands.run(["systemctl", "stop", "--no-block", f"{_UNIT}.timer"], 30)
