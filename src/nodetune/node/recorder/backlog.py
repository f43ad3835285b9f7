"""What was recorded and is not yet saved."""

from __future__ import annotations

from itertools import islice

from nodetune.model.gpu import SamplerReport, read_gpus
from nodetune.node.recorder.attribution.episodes import Episode, GpuUse
from nodetune.node.recorder.history import NODE, Span
from nodetune.node.recorder.recorder import Tick

GPU_BEFORE_S = 60
# While the disk is full. The oldest make room, and their time no longer counts as recorded.
_MOST_SLICES = _MOST_SPANS = 5000
# Readings follow each other exactly, so a larger step means that the clock was set.
_CLOCK_STEP_S = 1


class Backlog:
    def __init__(self) -> None:
        self._slices: dict[tuple[float, str], Episode] = {}
        self._open: dict[str, Span] = {}
        self._ended: list[Span] = []

    @property
    def slices(self) -> list[Episode]:
        return list(self._slices.values())

    @property
    def spans(self) -> list[Span]:
        return [*self._ended, *self._open.values()]

    def add(self, tick: Tick) -> None:
        self._slices.update(((held.start_s, held.pod), held) for held in tick.slices)
        earlier, self._open = self._open, {}
        for pod in dict.fromkeys((NODE, *tick.pods)):
            start_s, end_s = tick.times.get(pod) or (tick.start_s, tick.end_s)
            if pod in earlier and abs(earlier[pod].end_s - start_s) < _CLOCK_STEP_S:
                self._open[pod] = earlier.pop(pod)
                self._open[pod].end_s = end_s
            else:
                self._open[pod] = Span(pod, start_s, end_s)
        self._ended += earlier.values()
        if (excess := len(self._slices) - _MOST_SLICES) > 0:
            self._uncover([self._slices.pop(key) for key in list(islice(self._slices, excess))])
        del self._ended[:-_MOST_SPANS]

    def mark_saved(self) -> None:
        self._slices, self._ended = {}, []

    def start_again(self) -> None:
        """Count only the time from the next reading on as recorded, since the history was lost."""
        self._open, self._ended = {}, []

    def _uncover(self, dropped: list[Episode]) -> None:
        """Take the time of these slices out of their pods' spans, and out of the node's."""
        start_s, end_s = min(held.start_s for held in dropped), max(held.end_s for held in dropped)
        pods, heads = {NODE, *(held.pod for held in dropped)}, []
        for span in self.spans:
            if span.pod in pods and span.start_s < end_s and span.end_s > start_s:
                heads.append(Span(span.pod, span.start_s, start_s))
                span.start_s = end_s
        self._ended = [span for span in (*self._ended, *heads) if span.start_s < span.end_s]

    def add_gpu_use(self, report: SamplerReport) -> None:
        """Note what each slice's GPUs did, from a report of the GPU sampler's."""
        busy: dict[str, list[tuple[float, float]]] = {}
        for gpu in read_gpus(report):
            known = [
                (s.time_s, s.gpu_busy) for s in gpu.samples_of_its_pods if s.gpu_busy is not None
            ]
            for pod in {f"{pod.namespace}/{pod.name}" for pod in gpu.pods}:
                busy.setdefault(pod, []).extend(known)
        for held in self._slices.values():
            samples, start_s = busy.get(held.pod, []), held.start_s
            during = [value for at_s, value in samples if start_s < at_s <= held.end_s]
            before = [value for at_s, value in samples if start_s - GPU_BEFORE_S < at_s <= start_s]
            if during:
                held.gpu = GpuUse(
                    sum(during) / len(during), sum(before) / len(before) if before else None
                )
