"""One pod's GPU usage history, in spans of a few seconds."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nodetune.model.gpu import Gpu, Sample
from nodetune.node.gpu.diagnosis.diagnosing import (
    GPU_IS_NOT_THE_LIMIT,
    IDLE_PEAK,
    STARVED_WAIT,
    diagnose,
)
from nodetune.node.gpu.diagnosis.summary import FULL_DRAM

SPAN_S = 15
# A driver can be a sample or two late; more is a hole.
_LONGEST_STEP_S = 4
_DIAGNOSED_STEPS = 120
_MEANS = ("gpu_busy", "dram_busy", "pcie_busy", "cpu_busy", "cpu_wait", "cpu_cores")


class UsageSpan(NamedTuple):
    """A stretch in which every one of the pod's GPUs was seen. NaN is unknown."""

    start_s: float
    end_s: float
    gpus: float
    peak: float
    memory_mib: float
    gpu_busy: float
    dram_busy: float
    pcie_busy: float
    cpu_busy: float
    cpu_wait: float
    cpu_cores: float
    activity: float = math.nan  # SM activity, or else power against its limit, in percent


class PodGpuUsage:
    def __init__(self) -> None:
        # Flat, since a large cluster has millions of spans.
        self._numbers = array("d")
        self._seen_s = self._known_s = -math.inf  # by the source's clock
        self.quiet_since_s: float | None = None

    def take(
        self, uid: str, gpus: Sequence[Gpu], offset_s: float, period_s: float
    ) -> list[UsageSpan]:
        """Add new samples and return their spans. The offset converts the source's clock."""
        since = max(pod.since_s for gpu in gpus for pod in gpu.pods if pod.uid == uid)
        at: dict[float, list[Sample]] = {}
        for gpu in gpus:
            for sample in gpu.samples:
                if sample.time_s > self._seen_s and sample.time_s >= since:
                    at.setdefault(sample.time_s, []).append(_with_video_engines(sample))
        alone = all(pod.uid == uid for gpu in gpus for pod in gpu.pods)
        spans = [
            _span(start + offset_s, end + offset_s, len(gpus), samples, None if alone else uid)
            for start, end, samples in self._group_samples(at, len(gpus), period_s)
        ]
        for span in spans:
            self._add(span)
        return spans

    @property
    def latest_is_known(self) -> bool:
        return self._known_s == self._seen_s

    @property
    def last_s(self) -> float:
        return self._numbers[1 - len(UsageSpan._fields)] if self._numbers else -math.inf

    def since(self, time_s: float) -> list[UsageSpan]:
        """Return the spans that end after this time, oldest first."""
        width, numbers = len(UsageSpan._fields), self._numbers
        first = end = len(numbers)
        while first and numbers[first - width + 1] > time_s:
            first -= width
        return [UsageSpan._make(numbers[at : at + width]) for at in range(first, end, width)]

    def forget_before(self, time_s: float) -> None:
        width, numbers, first = len(UsageSpan._fields), self._numbers, 0
        while first < len(numbers) and numbers[first + 1] < time_s:
            first += width
        self._numbers = numbers[first:] if first else numbers

    def _group_samples(
        self, at: dict[float, list[Sample]], gpus: int, period_s: float
    ) -> Iterator[tuple[float, float, list[Sample]]]:
        start, held = 0.0, list[Sample]()
        for time_s in sorted(at):
            self._seen_s = time_s
            known = [sample for sample in at[time_s] if sample.gpu_busy is not None]
            # One GPU's work counts even while another's is unknown.
            if len(known) < gpus and not any(sample.gpu_busy for sample in known):
                continue
            hole = time_s - self._known_s > max(_LONGEST_STEP_S, 1.5 * period_s)
            if held and (hole or time_s - start > SPAN_S + period_s / 2):
                yield start, self._known_s, held
                held = []
            if not held:
                start = time_s - period_s if hole else self._known_s
            held, self._known_s = held + known, time_s
        if held:
            yield start, self._known_s, held

    def _add(self, span: UsageSpan) -> None:
        if span.peak > IDLE_PEAK or not span.cpu_wait < STARVED_WAIT:
            self.quiet_since_s = None
        elif self.quiet_since_s is None or not adjoins(self.last_s, span):
            self.quiet_since_s = span.start_s
        self._numbers.extend(span)


def adjoins(end_s: float, span: UsageSpan) -> bool:
    """Return whether the span starts at `end_s`, allowing for jitter in the clock offset."""
    return span.start_s - end_s < 2


def average(spans: Sequence[UsageSpan], column: str) -> float:
    total = sum(span.end_s - span.start_s for span in spans)
    return float(sum(getattr(s, column) * (s.end_s - s.start_s) for s in spans) / total)


def other_bottleneck(spans: Sequence[UsageSpan]) -> str | None:
    """Return the diagnosis if it names a bottleneck other than the GPU, or else None."""
    verdict = verdict_of(spans) if spans else None
    return verdict if verdict in GPU_IS_NOT_THE_LIMIT else None


def verdict_of(spans: Sequence[UsageSpan]) -> str:
    # At even steps: spans differ in length, and the diagnosis would take a long one for a hole.
    step_s, samples = (spans[-1].end_s - spans[0].start_s) / _DIAGNOSED_STEPS, []
    for step in range(_DIAGNOSED_STEPS):
        time_s = spans[0].start_s + (step + 0.5) * step_s
        span = spans[bisect_left(spans, time_s, key=lambda span: span.end_s)]
        known = {c: v for c in _MEANS if not math.isnan(v := getattr(span, c))}
        known["gpu_peak"] = span.peak
        samples.append(Sample(time_s, **known if span.start_s <= time_s else {}))
    return diagnose(samples).verdict


def _with_video_engines(sample: Sample) -> Sample:
    """Take the busiest engine's utilization for the GPU's, since a transcoder runs no kernels."""
    video = max(sample.encoder_busy or 0, sample.decoder_busy or 0)
    return sample._replace(gpu_busy=video) if video > (sample.gpu_busy or 0) else sample


def _span(
    start: float, end: float, gpus: int, samples: list[Sample], sharer: str | None
) -> UsageSpan:
    columns = dict(zip(Sample._fields, zip(*samples, strict=True), strict=True))
    means = [_mean(columns[name]) for name in _MEANS]
    memory = columns["memory_used_mib"]
    if sharer:
        memory = tuple((of_pods or {}).get(sharer) for of_pods in columns["memory_mib_of_pods"])
    most_memory = max((mib for mib in memory if mib is not None), default=math.nan)
    peak = max(percent or 0 for percent in columns["gpu_busy"] + columns["gpu_peak"])
    return UsageSpan(start, end, gpus, peak, most_memory, *means)._replace(
        activity=_activity(samples)
    )


def _activity(samples: list[Sample]) -> float:
    """Return how hard the GPUs compute, or NaN where that says nothing of the load.

    A memory-bound GPU works as hard on a small batch as on a large one: it reads the same weights.
    """
    memory = _mean([s.memory_busy if s.dram_busy is None else s.dram_busy for s in samples])
    if memory >= FULL_DRAM:
        return math.nan
    if not math.isnan(sm_busy := _mean([sample.sm_busy for sample in samples])):
        return sm_busy
    powers = [(sample.power_w, sample.power_limit_w) for sample in samples]
    return _mean([100 * drawn / limit for drawn, limit in powers if drawn and limit])


def _mean(values: Sequence[float | None]) -> float:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else math.nan
