"""Names the pod, unit or process that a task or a cgroup belongs to. Never its command line."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

from nodetune.model import paths
from nodetune.model.pod import uid_above
from nodetune.node.linux import files, processes
from nodetune.node.recorder.attribution import causes as attribution
from nodetune.node.recorder.attribution.causes import NOBODY, Culprit
from nodetune.node.recorder.attribution.switches import IDLE, Task
from nodetune.node.recorder.pod_list import ListedPod, PodList
from nodetune.node.recorder.switch_log import Births, SwitchLog

_MOST_NAMED, _MOST_ANCESTORS = 24, 8
_KERNEL_THREADS = {
    attribution.INTERRUPTS: re.compile("ksoftirqd/|irq/|napi/"),
    attribution.MEMORY: re.compile("kswapd|kcompactd"),
}


class Owners:
    """Names tasks for one reading, since a task's id can be used again later."""

    def __init__(self, pods: PodList, switches: SwitchLog | None) -> None:
        self._pods, self._switches = pods, switches
        self._births: Births | None = None
        self._running: dict[int, tuple[str, str]] = {}  # names and cgroups, by process id
        self._ran_before: dict[int, tuple[str, str]] = {}

    def for_next_reading(self, switches: SwitchLog | None, *, is_adjacent: bool) -> Owners:
        """A process that ends during that reading keeps the cgroup that it had in this one."""
        following = Owners(self._pods, switches)
        following._ran_before = self._running if is_adjacent else {}
        return following

    def of_tasks(self, seconds: Mapping[Task, float], victim: ListedPod) -> dict[Culprit, float]:
        found: dict[Culprit, float] = defaultdict(float)
        for task, taken_s in _at_most(seconds, _MOST_NAMED).items():
            found[NOBODY if task == IDLE else self._of_task(task, victim)] += taken_s
        return found

    def of_cgroup(self, cgroup: str, victim: ListedPod, process: str = "") -> Culprit:
        if uid := _pod_of(cgroup):
            if (pod := self._pods.by_uid.get(uid)) is None:
                self._pods.expire()
                return Culprit(attribution.NEIGHBOUR, f"pod {uid}")
            if pod.cgroup == victim.cgroup:
                return Culprit(attribution.OWN_THREADS, pod.name, attribution.ITSELF)
            if pod.is_probe:
                return Culprit(attribution.NEIGHBOUR, attribution.VERIFY)
            return Culprit(attribution.NEIGHBOUR, pod.name, pod.tier)
        parts = cgroup.split("/")
        if paths.PROBE_UNIT in parts:
            return Culprit(attribution.HOST_PROCESS, attribution.VERIFY)
        unit = next((part for part in reversed(parts) if part.endswith((".service", ".scope"))), "")
        name = f"{process} ({unit})" if process and unit else process or unit or parts[-1]
        return Culprit(attribution.HOST_PROCESS, name)

    def _of_task(self, task: Task, victim: ListedPod) -> Culprit:
        name, cgroup = _name(task.pid), processes.cgroup(f"/proc/{task.pid}")
        if cgroup is None:
            name, cgroup = self._of_ended_process(task.pid)
        else:
            self._running[task.pid] = name, cgroup
        if cgroup is None and not name:
            return NOBODY
        if cgroup == "/" and _is_kernel_thread(task.pid):
            causes = (cause for cause, names in _KERNEL_THREADS.items() if names.match(name))
            return Culprit(next(causes, attribution.HOST_PROCESS), name, attribution.KERNEL_THREAD)
        culprit = self.of_cgroup(cgroup or "", victim, name)
        if culprit.cause != attribution.OWN_THREADS and _is_real_time(task.tid):
            return culprit._replace(detail=attribution.REAL_TIME)
        return culprit

    def _of_ended_process(self, pid: int) -> tuple[str, str | None]:
        """Return its name, and its last known cgroup or else that of its nearest ancestor."""
        if not self._switches:
            return "", None
        births = self._births = self._births or self._switches.births()
        name = ""
        for _ in range(_MOST_ANCESTORS):
            if not pid:
                break
            name = name or births.name(pid) or _name(pid)
            if before := self._ran_before.get(pid):
                return name or before[0], before[1]
            if (cgroup := processes.cgroup(f"/proc/{pid}")) is not None:
                # What systemd starts leaves its cgroup at once.
                return name, "" if pid == 1 else cgroup
            pid = births.parent(pid)
        return name, None


def _at_most(seconds: Mapping[Task, float], count: int) -> Mapping[Task, float]:
    """Sample the tasks evenly by their time, so that many brief ones keep their weight."""
    if len(seconds) <= count:
        return seconds
    step_s = sum(seconds.values()) / count
    sample, passed_s = {}, step_s / 2
    for task, taken_s in seconds.items():
        steps, passed_s = divmod(passed_s + taken_s, step_s or 1)
        if steps:
            sample[task] = steps * step_s
    return sample


_pod_of = lru_cache(maxsize=256)(uid_above)


def _name(pid: int) -> str:
    return files.read_line(f"/proc/{pid}/comm").rstrip("\n")


def _is_kernel_thread(pid: int) -> bool:
    return pid == 2 or "\nPPid:\t2\n" in files.read_line(f"/proc/{pid}/status")


def _is_real_time(tid: int) -> bool:
    try:
        return os.sched_getscheduler(tid) & ~os.SCHED_RESET_ON_FORK in processes.REAL_TIME_POLICIES
    except OSError:
        return False
