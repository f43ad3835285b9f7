"""`nodetune-node confirm`: keeps a trial boot or a kubelet change that works, or undoes it."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable

from nodetune.model import paths
from nodetune.model.changes import Change, Remove, Restart, Write
from nodetune.model.errors import NodetuneError
from nodetune.node.apply import lock
from nodetune.node.apply.executor import Executor
from nodetune.node.apply.local.this_node import read_this_node
from nodetune.node.apply.trial import watcher
from nodetune.node.apply.trial.evidence import Evidence
from nodetune.node.apply.trial.judge import FAULT_S, Judge
from nodetune.node.knobs import kubelet_backup
from nodetune.node.knobs.boot import trial_boot
from nodetune.node.kubelet import health
from nodetune.node.kubelet.config import Kubelet
from nodetune.node.linux import commands
from nodetune.node.linux.tree import Folder
from nodetune.node.platform import Platform

_TIMEOUT_S = 180
_MOST_STARTS = 3
# A kubelet answers for a while before its CPU manager starts, and may end then.
_STEADY_S = 10


def confirm() -> None:
    with lock.exclusive(f"{paths.LOCK}.confirm"):
        node = read_this_node()
        try:
            confirm_or_undo_kubelet(node, _wait_until_healthy, Executor("/").execute)
        finally:
            if trial_boot.is_open(node):
                _judge_for_a_while()


def _judge_for_a_while() -> None:
    # The boot counts as unfinished for as long as this runs, so a longer wait has its own unit.
    if _judge().watch(FAULT_S):
        watcher.start_now()
    else:
        watcher.cancel()


def watch_trial() -> None:
    _judge().watch(math.inf)


def end_trial() -> None:
    if found := _judge().look():
        raise NodetuneError(
            f"the new kernel arguments are still on trial: {found}",
            hint="run again once that is mended, or reboot the node to fall back",
        )


def _judge() -> Judge:
    return Judge(read_this_node, Evidence(Folder("/"), _wait_until_healthy), Executor("/"))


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
