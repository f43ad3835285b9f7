"""Decides whether a pod's PriorityClass allows reclaim, and whether its GPUs are idle."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from nodetune.cluster.objects import ApiPod
from nodetune.cluster.usage import UsageSpan, adjoins, average, other_bottleneck, verdict_of
from nodetune.kube.resources import Raw
from nodetune.node.gpu.diagnosis.diagnosing import CPU_BOUND, IDLE, IDLE_PEAK, STARVED_WAIT

PREFIX = "reclaim-idle-resource.scheduling.x-k8s.io/"
PEAK_ANNOTATION = "nodetune.io/gpu-idle-peak-threshold"
LONGEST_WINDOW_S = 86400
# The diagnosis needs over 5 minutes to tell a thread that spins from one that prepares a batch.
DIAGNOSED_S = 315
_BUSY_THREAD = 50


@dataclass(frozen=True)
class Policy:
    """A PriorityClass's annotations. Thresholds are in percent."""

    toleration_s: float = 0
    waiving_priority: float = math.inf
    idle_s: float = 3600
    mean: float = 0
    peak: float = IDLE_PEAK
    cpu_idle_s: float = 0
    cpu_mean: float = 0
    fault: str | None = None

    @classmethod
    def read(cls, priority_class: Raw) -> "Policy | None":
        """Parse a PriorityClass's annotations. Return None if it has not opted in."""
        annotations = priority_class["metadata"].get("annotations") or {}
        given = {k.removeprefix(PREFIX): v for k, v in annotations.items() if k.startswith(PREFIX)}
        older = given.pop("resource-type", "gpu").strip().lower()
        given = {k.replace("resource-", f"{older}-"): given[k] for k in sorted(given, reverse=True)}
        only_cpu = {key[:4] for key in given} & {"cpu-", "gpu-"} == {"cpu-"}
        if only_cpu or not given:
            return None
        given |= {key: annotations[key] for key in annotations.keys() & {PEAK_ANNOTATION}}
        try:
            numbers = dict(_field(key, value) for key, value in given.items())
        except KeyError as error:
            return cls(fault=f"{error} is no annotation that nodetune knows")
        except ValueError as error:
            return cls(fault=str(error))
        numbers.setdefault("peak", max(IDLE_PEAK, numbers.get("mean", 0)))
        return cls(**numbers)  # type: ignore[arg-type]

    @property
    def window_s(self) -> float:
        return max(self.idle_s, self.cpu_idle_s)


_ANY, _PERCENT = (-(2**31), 2**31), (0, 100)
# Each annotation's field of Policy, and its range.
_FIELDS = {
    "minimum-preemptable-priority": ("waiving_priority", _ANY),
    "toleration-seconds": ("toleration_s", _ANY),
    "gpu-idle-seconds": ("idle_s", (10, LONGEST_WINDOW_S)),
    "gpu-idle-usage-threshold": ("mean", _PERCENT),
    "cpu-idle-seconds": ("cpu_idle_s", (0, LONGEST_WINDOW_S)),
    "cpu-idle-usage-threshold": ("cpu_mean", _ANY),
    PEAK_ANNOTATION: ("peak", _PERCENT),
}


def why_not_idle(
    pod: ApiPod, policy: Policy | None, spans: Sequence[UsageSpan], now_s: float, fresh_s: float
) -> str | None:
    """Return a reason, or None if it is idle. `spans` must cover its window plus `fresh_s`."""
    if policy is None:
        return "its class has not opted in"
    if policy.fault:
        return f"its class is at fault: {policy.fault}"
    if pod.scheduled_s is None or now_s - pod.scheduled_s < policy.window_s:
        return "young: it has not run for a whole window"
    if not spans or now_s - spans[-1].end_s > fresh_s:
        return "unmeasured: it has no fresh samples"
    window = _last(spans, policy.idle_s)
    peak, mean = max(span.peak for span in window), average(window, "gpu_busy")
    if any(span.cpu_wait >= STARVED_WAIT for span in window):
        return "cpu-starved: it needs tuning"
    if peak > policy.peak or mean > policy.mean:
        return f"busy: {mean:.1f}% on average, and {peak:.0f}% at peak"
    if not _covered(_last(spans, policy.window_s), policy.window_s, pod.gpus):
        return "unmeasured: its samples do not cover the window"
    if any(math.isnan(span.cpu_wait) for span in window):
        return "unmeasured: its CPU wait is unknown, so it may be starved"
    verdict = other_bottleneck(window)
    if verdict and not (verdict == CPU_BOUND and _only_spins(spans, policy)):
        return f"{verdict}: it is at work off the GPU"
    cpu = 100 * average(_last(spans, policy.cpu_idle_s), "cpu_cores") if policy.cpu_idle_s else 0
    return None if cpu <= policy.cpu_mean else f"busy: it uses {cpu:.0f}% of a CPU"


def may_evict(preemptor: ApiPod, pod: ApiPod, policy: Policy, now_s: float) -> bool:
    """Return whether the idle `pod` may be evicted. A workload never evicts its own pods."""
    if preemptor.priority < pod.priority or preemptor.workload == pod.workload:
        return False
    served = 0 <= policy.toleration_s <= now_s - (pod.scheduled_s or now_s)
    return served or preemptor.priority >= policy.waiving_priority


def _only_spins(spans: Sequence[UsageSpan], policy: Policy) -> bool:
    longer = _last(spans, max(policy.idle_s, DIAGNOSED_S))
    # A thread that began its work lately would be averaged away.
    return min(span.cpu_busy for span in longer) >= _BUSY_THREAD and verdict_of(longer) == IDLE


def _last(spans: Sequence[UsageSpan], seconds: float) -> list[UsageSpan]:
    return [span for span in spans if span.end_s > spans[-1].end_s - seconds]


def _covered(window: list[UsageSpan], seconds: float, gpus: int) -> bool:
    return (
        adjoins(window[-1].end_s - seconds, window[0])
        and all(adjoins(earlier.end_s, later) for earlier, later in pairwise(window))
        and all(span.gpus >= gpus for span in window)
    )


def _field(key: str, value: str) -> tuple[str, float]:
    name, (least, most) = _FIELDS[key]
    with contextlib.suppress(ValueError):
        if least <= (number := float(value)) <= most:
            return name, number
    raise ValueError(f"{key} is {value!r:.40}, and must be a number from {least} to {most}")
