"""Reboots the node for the controller."""

from __future__ import annotations

from nodetune.model import paths
from nodetune.node.apply import lock
from nodetune.node.function import node_function
from nodetune.node.linux import commands
from nodetune.node.linux.tree import Folder
from nodetune.node.pods.live_work import NodePrograms
from nodetune.node.pods.work import Work


@node_function()
def start(evict_pods: bool = False, root: str = "") -> bool:
    """Start a reboot. Return False, and do nothing, where that would end work without consent."""
    lock.acquire(root)
    with lock.exclusive(root + paths.LOCK):
        tree = Folder(root or "/")
        if Work.read(tree, NodePrograms(tree)).in_the_way_of_a_reboot(evict_pods=evict_pods):
            return False
        # On a timer, so that the command answers before the connection goes.
        timer = ["systemd-run", "--on-active=1", "--timer-property=AccuracySec=100ms"]
        commands.run([*timer, "systemctl", "reboot"])
        lock.hold_until_shutdown(root)
    return True
