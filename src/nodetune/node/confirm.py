"""Confirms a trial boot or a kubelet change, and undoes a change that the kubelet fails on."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from nodetune.errors import NodetuneError
from nodetune.knobs import kubelet_backup, trial_boot
from nodetune.model import paths
from nodetune.model.changes import Change, Remove, Restart, Run, Write
from nodetune.node import commands, health, lock
from nodetune.node.executor import Executor
from nodetune.node.local import read_this_node
from nodetune.platforms.kubelet.config import Kubelet
from nodetune.platforms.platform import Platform

_TIMEOUT_S = 180
_MOST_STARTS = 3
# A kubelet answers for a while before its CPU manager starts, and may end then.
_STEADY_S = 10


def confirm() -> None:
    with lock.exclusive(f"{paths.LOCK}.confirm"):
        node = read_this_node()
        execute, on_trial = Executor("/").execute, trial_boot.passed(node)
        # A node of a cluster may have no other way in than its kubelet.
        needs_kubelet = on_trial and _is_in_a_cluster(node)
        if on_trial and not needs_kubelet:
            execute(trial_boot.uninstall(node))
        try:
            confirm_or_undo_kubelet(node, _wait_until_healthy, execute)
        finally:
            if needs_kubelet:
                end_trial_or_fall_back(read_this_node, _wait_until_healthy, execute)


def end_trial_or_fall_back(
    read_node: Callable[[], Platform],
    failure_of: Callable[[Kubelet], str | None],
    execute: Callable[[list[Change]], object],
) -> None:
    """Keep the new kernel arguments if the kubelet runs under them, and else boot the old ones."""
    kubelet = read_node().kubelet
    failure = failure_of(kubelet) if kubelet else None
    node = read_node()
    # A kubelet that has started pods can run under these arguments.
    if failure is None or node.pods.uids:
        execute(trial_boot.uninstall(node))
        return
    execute([Run("reboot, to fall back", ["systemctl", "--no-block", "reboot"], "pods")])
    raise NodetuneError(f"the kubelet is not healthy under the new kernel arguments ({failure})")


def _is_in_a_cluster(node: Platform) -> bool:
    """Return whether its kubelet has joined one, has run here before, and has been started."""
    try:
        kubelet = node.kubelet
        if not (kubelet and kubelet.joined):
            return False
        if not node.snapshot.files.keys() & {kubelet.checkpoint_path, paths.KUBELET_BACKUP}:
            return False
        return commands.unit_property(kubelet.flavour.unit, "ActiveState") != "inactive"
    except NodetuneError:
        return False


def confirm_or_undo_kubelet(
    node: Platform,
    failure_of: Callable[[Kubelet], str | None],
    execute: Callable[[list[Change]], object],
) -> None:
    kubelet = node.kubelet
    if kubelet is None or paths.KUBELET_BACKUP not in node.snapshot.files:
        return
    failure = failure_of(kubelet)
    if failure is None:
        execute([Remove(paths.KUBELET_BACKUP)])
        return
    message = f"the kubelet did not come back healthy ({failure}), so its change was undone"
    undo = [
        Write(paths.KUBELET_UNDONE, f"{message}\n", None, None),
        Remove(kubelet.checkpoint_path),
        *kubelet_backup.restore(node),
        Remove(paths.KUBELET_BACKUP),
    ]
    # This needs no consent: the kubelet is already down, and its pods are lost if it stays so.
    execute([Restart(kubelet.flavour.unit, while_stopped=undo)])
    raise NodetuneError(message, hint=f"see `journalctl -u {kubelet.flavour.unit}`")


def _wait_until_healthy(kubelet: Kubelet) -> str | None:
    """Wait for the kubelet to stay healthy. Return None if it does, or else the cause."""
    unit = kubelet.flavour.unit
    deadline, starts, steady_since = time.monotonic() + _TIMEOUT_S, set(), time.monotonic()
    while True:
        state = commands.unit_property(unit, "ActiveState")
        start = commands.unit_property(unit, "InvocationID")
        if state == "inactive":
            raise NodetuneError(f"{unit} has not been started, so its change is not confirmed")
        error = health.kubelet_error(unit, *kubelet.healthz)
        if not os.path.exists(kubelet.checkpoint_path):
            error = error or "its CPU manager has not started"
        if error or start not in starts:
            steady_since = time.monotonic()
        starts.add(start)
        if time.monotonic() - steady_since >= _STEADY_S:
            return None
        if state == "failed" or len(starts - {""}) > _MOST_STARTS:
            return "it keeps exiting"
        if error and time.monotonic() > deadline:
            return error
        time.sleep(1)
