"""`nodetune-node pre-start`: judges our settings as the kubelet or the runtime is starting.

It reads why the unit last exited, asks `start_decision`, and makes the changes.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.apply import lock
from nodetune.node.apply.executor import Executor
from nodetune.node.apply.local import start_decision
from nodetune.node.apply.local.start_decision import Decision, Exits
from nodetune.node.apply.reads import reads_for
from nodetune.node.linux import commands, files
from nodetune.node.linux.reads import Reads
from nodetune.node.platform import Platform
from nodetune.node.snapshots import live

_LOCK_WAIT_S = 10
_FATAL = re.compile(
    r"command failed|Failed to start \w+|level=fatal|^(Error|containerd|panic): |^F\d{4} "
)
# What ends a kubelet before it has joined, or while something else is down.
_NOT_OURS = re.compile(
    r"(?i)bootstrap|kubeconfig|x509|certificate|connection refused|validate service connection"
    r"|swap on|failed to read kubelet config file"
)
_LONGEST_ERROR = 400


def run(unit: str) -> None:
    # The executor would wait for ever. A run that holds the lock for less may change the files.
    lock.wait_until_free(paths.LOCK, _LOCK_WAIT_S)
    judge(read_node(), unit, Executor("/"), _log_of)


def read_node() -> Platform:
    snapshot = live.read_snapshot(Reads.union([reads_for(), start_decision.READS]))
    snapshot.facts.update(live.ask_programs(snapshot))
    return Platform(snapshot)


def judge(
    node: Platform, unit: str, executor: Executor, log_of: Callable[[str], str], root: str = ""
) -> None:
    if node.plan is None:
        return
    decision = start_decision.decide(node, node.plan, unit, _exits(node, unit, log_of, root))
    if decision.changes:
        executor.execute(decision.changes)
    kubelet = node.after(decision.changes).kubelet if decision.left_out else None
    if kubelet and kubelet.flags.get("config-dir"):
        # It went with our drop-in, and the kubelet exits on a folder that is missing.
        os.makedirs(root + kubelet.drop_in_folder, exist_ok=True)
    record(unit, decision, root)
    for line in (*decision.changes, *decision.left_out):
        print(line)


def record(unit: str, decision: Decision, root: str = "") -> None:
    """Keep what was left out, for `status` and `verify`."""
    path = root + paths.left_out(unit)
    if decision.left_out:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        files.write(path, "".join(f"{line}\n" for line in decision.left_out).encode())
    else:
        files.remove(path)


def _exits(node: Platform, unit: str, log_of: Callable[[str], str], root: str) -> Exits:
    """Return the unit's early exits. Those that we cannot have caused are dropped."""
    listed, others = (f"{root}{paths.STARTS}/{unit}.{kind}" for kind in ("exits", "other-errors"))
    starts = files.read(listed).splitlines()
    if not starts:
        return Exits()
    fatal = [line for line in log_of(starts[-1]).splitlines() if _FATAL.search(line)]
    error = re.sub(r"^[EF]\d{4} .*?\] ", "", fatal[-1])[:_LONGEST_ERROR] if fatal else ""
    kind, known = re.sub(r"\d+", "", error), files.read(others).splitlines()
    if _NOT_OURS.search(error) or kind in known:
        files.remove(listed)
        return Exits()
    if not start_decision.has_settings(node, unit):
        # It fails without us too, so ours come back, and this error never counts against them.
        files.write(others, "".join(f"{line}\n" for line in [*known, kind] if line).encode())
        files.remove(listed)
        return Exits(1, error)
    return Exits(len(starts), error)


def _log_of(invocation: str) -> str:
    query = ["journalctl", "--output=cat", "--lines=500", f"_SYSTEMD_INVOCATION_ID={invocation}"]
    with contextlib.suppress(NodetuneError):
        return commands.run(query, 15)
    return ""
