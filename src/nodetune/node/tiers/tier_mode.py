"""Chooses the tier mode. Weights are raised only for a kubelet known not to read them back."""

from __future__ import annotations

import glob
import os
import re
import time
from concurrent import futures
from typing import NamedTuple

from nodetune.model.snapshot import Snapshot
from nodetune.model.tiers import LOWER_NO_IDLE, RAISE
from nodetune.node.kubelet import cpu_weights
from nodetune.node.kubelet.flavours import FLAVOURS, UNITS, collect
from nodetune.node.linux import commands, files, processes
from nodetune.node.linux.service import parse_flags
from nodetune.node.linux.tree import Folder
from nodetune.node.pods.cgroups import ROOT

_PROGRAMS = {flavour.program for flavour in FLAVOURS}
_VERSION_TIMEOUT_S = 30
_ASK_AGAIN_S = 60


class Mode(NamedTuple):
    name: str
    reason: str


class _Kubelet(NamedTuple):
    pid: str
    start_ticks: int
    started_s: float  # by the wall clock
    program: str
    names_gate: bool


def lowering_mode(root: str = "") -> str:
    """Return the mode that raises no weight on the running kernel."""
    return cpu_weights.lowering_mode(files.read(f"{root}/proc/sys/kernel/osrelease"))


class ModeDetector:
    """Follows the kubelet through restarts and upgrades, cheaply enough to call every second."""

    def __init__(self, root: str = "") -> None:
        self._root = root
        self._lowering = lowering_mode(root)
        self._kubelet: _Kubelet | None = None
        self._worker = futures.ThreadPoolExecutor(max_workers=1)
        self._answers: dict[tuple[str, float], futures.Future[str]] = {}
        self._asked_at = 0.0

    def detect(self, wait_s: float = _VERSION_TIMEOUT_S) -> Mode:
        """Return the mode. A kubelet that takes over `wait_s` to give its version is unknown."""
        known = self._kubelet
        if known is None or self._start_ticks(known.pid) != known.start_ticks:
            # A kubelet that has stopped still counts, so that a restart changes no weight.
            known = self._kubelet = self._find_kubelet() or known
        if known is None:
            return self._lower("no running kubelet was found, so its version is unknown")
        changed_s = _changed_s(known.program)
        if changed_s is None:
            return self._lower(f"cannot read {known.program}, so its version is unknown")
        if changed_s > known.started_s:
            return self._lower(f"{known.program} has changed since the kubelet started")
        version = self._ask_version(known.program, changed_s, wait_s)
        if version is None:
            return self._lower(f"`{known.program} --version` gives no version")
        name = f"kubelet {version[0]}.{version[1]}"
        if version >= cpu_weights.READS_WEIGHTS_BACK:
            return self._lower(f"{name} reports a pod's weight as its CPU request")
        if version >= cpu_weights.HAS_READ_BACK_GATE and known.names_gate:
            return self._lower(f"{name} is configured with {cpu_weights.READ_BACK_GATE}")
        return Mode(RAISE, f"{name} does not report a pod's weight")

    def _lower(self, reason: str) -> Mode:
        if self._lowering == LOWER_NO_IDLE:
            reason += "; before Linux 6.12 an idle pod would be reported with a huge request"
        return Mode(self._lowering, reason)

    def _ask_version(self, program: str, changed_s: float, wait_s: float) -> tuple[int, int] | None:
        key, now = (program, changed_s), time.monotonic()
        answer = self._answers.get(key)
        failed = answer and answer.done() and answer.exception()
        if answer is None or (failed and now > self._asked_at + _ASK_AGAIN_S):
            answer = self._worker.submit(commands.run, [program, "--version"], _VERSION_TIMEOUT_S)
            self._answers, self._asked_at = {key: answer}, now
        if futures.wait([answer], wait_s).not_done or answer.exception():
            return None
        match = re.search(r"\bv(\d+)\.(\d+)", answer.result())
        return (int(match[1]), int(match[2])) if match else None

    def _find_kubelet(self) -> _Kubelet | None:
        # Only in its own unit: any pod could start a process that is named kubelet.
        pids = [
            pid
            for unit in UNITS
            for procs in glob.glob(f"{self._root}{ROOT}/*.slice/{unit}/cgroup.procs")
            for pid in files.read(procs).split()
        ]
        for pid in pids:
            # k3s rewrites its command line as one string.
            words = files.read(f"{self._root}/proc/{pid}/cmdline").replace("\0", " ").split()
            is_kubelet = words and words[0][0] == "/" and os.path.basename(words[0]) in _PROGRAMS
            if is_kubelet and (ticks := self._start_ticks(pid)) is not None:
                age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
                program = self._root + words[0]
                return _Kubelet(pid, ticks, time.time() - age_s, program, self._names_gate(words))
        return None

    def _start_ticks(self, pid: str) -> int | None:
        stat = processes.stat(f"{self._root}/proc/{pid}")
        return stat.start_ticks if stat else None

    def _names_gate(self, command: list[str]) -> bool:
        flags = parse_flags(command)
        snapshot, patterns = Snapshot(), []
        collect(snapshot, Folder(self._root or "/"))
        if "config" in flags:
            patterns.append(flags["config"])
        if "config-dir" in flags:
            patterns.append(f"{flags['config-dir']}/**/*.conf")
        configs = [
            files.read(path)
            for pattern in patterns
            for path in glob.glob(self._root + pattern, recursive=True)
        ]
        return any(
            cpu_weights.READ_BACK_GATE in text
            for text in (*command, *configs, *snapshot.files.values())
        )


def _changed_s(program: str) -> float | None:
    """Return when the file or its link was last replaced. Packages backdate the mtime."""
    try:
        return max(os.stat(program).st_ctime, os.lstat(program).st_ctime)
    except OSError:
        return None
