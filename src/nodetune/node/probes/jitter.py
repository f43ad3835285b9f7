"""Timer lateness and busy-loop gaps on many CPUs at once, beside a noisy control."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import NodetuneError
from nodetune.node.function import node_function
from nodetune.node.kubelet import cpu_checkpoint
from nodetune.node.linux import commands, files
from nodetune.node.pods.cgroups import Cgroups
from nodetune.node.probes import loops
from nodetune.node.probes.counters import Counters, sharing
from nodetune.node.probes.histogram import Histogram
from nodetune.node.probes.results import CpuCounts, Jitter, JitterRun, LoopResult
from nodetune.node.probes.threads import all_threads
from nodetune.node.probes.workers import Job, WorkerPool

_BUSY_S, _TIMER_S, _WARM_UP_S = 4.0, 1.5, 0.3
_MOST_LOADERS = 4
_HIGHEST_PRIORITY = -20


@node_function(takes_s=420)
def probe(housekeeping: str, isolated: str, checkpoint: str) -> Jitter:
    """Takes half of the free isolated CPUs at a time, so that shared pods have somewhere to go."""
    if not files.read(checkpoint) and Cgroups().of_pods():
        source = checkpoint or "a kubelet's checkpoint"
        raise NodetuneError(f"cannot read {source}, so the tenants' CPUs are unknown")
    runs: list[JitterRun] = []
    started = time.monotonic()
    _outrank_the_workers()
    for condition in ("idle", "loaded"):
        for half in (0, 1):
            # Read afresh, since a tenant may have been given CPUs in the meantime.
            held = cpu_checkpoint.held_by_pods(checkpoint)
            hosts = list(CpuSet.parse(housekeeping) - held)
            free = list(CpuSet.parse(isolated) - held)
            if not (hosts and free):
                raise NodetuneError("tenants hold every CPU that it could measure")
            middle = (len(free) + 1) // 2
            if subjects := (free[middle:] if half else free[:middle]):
                os.sched_setaffinity(0, hosts)
                runs += _round(hosts, subjects, condition)
    return {
        "emulated": _emulated(),
        "measured_s": round(time.monotonic() - started, 1),
        "runs": runs,
    }


def _outrank_the_workers() -> None:
    """Reading the counters must not queue behind our own load. Children start as usual."""
    os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))
    with contextlib.suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, _HIGHEST_PRIORITY)


def _round(hosts: list[int], subjects: list[int], condition: str) -> list[JitterRun]:
    roles = {hosts[0]: "housekeeping", hosts[-1]: "control", **dict.fromkeys(subjects, "isolated")}
    rivals = [Job(loops.noise, hosts[-1])]
    if condition == "loaded":
        rivals += [Job(loops.load, cpu) for cpu in hosts[:_MOST_LOADERS]]
    cpus = list(roles)
    # A timer causes timer interrupts of its own, so they are counted in the busy loop.
    gaps, counts = measure(loops.busy_gaps, cpus, rivals, _BUSY_S, count=True)
    timers, _ = measure(loops.timer_lateness, cpus, rivals, _TIMER_S)
    return [
        {
            "condition": condition,
            "cpu": cpu,
            "role": roles[cpu],
            "gaps": gap,
            "timer": timer,
            **counts[cpu],
        }
        for cpu, gap, timer in zip(cpus, gaps, timers)
    ]


def measure(
    loop: Callable[[loops.Running], Histogram],
    cpus: list[int],
    rivals: list[Job],
    seconds: float,
    *,
    count: bool = False,
) -> tuple[list[LoopResult | None], dict[int, CpuCounts]]:
    pool = WorkerPool([*(Job(loop, cpu) for cpu in cpus), *rivals])
    with pool.warm():
        time.sleep(_WARM_UP_S)
        threads_before = all_threads() if count else {}
        pool.measure()
        before = Counters()
        time.sleep(seconds)
        interrupts = Counters().since(before, cpus)
        threads = all_threads() if count else {}
        results = pool.results()[: len(cpus)]
    shared = sharing(threads_before, threads, dict(zip(cpus, pool.pids)))
    return results, {cpu: {**interrupts[cpu], **shared[cpu]} for cpu in cpus}


def _emulated() -> bool:
    try:
        return commands.run(["systemd-detect-virt", "--vm"], 30).strip() in ("qemu", "bochs")
    except NodetuneError:  # which is how it reports real hardware
        return False
