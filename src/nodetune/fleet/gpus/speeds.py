"""Judges GPUs' speeds against their own limits, others of their model, and a baseline."""

import statistics
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from more_itertools import map_reduce

from nodetune.node.gpu.selftest.results import FAIL, PASS, UNKNOWN, GpuMeasurements, GpuResult

# DCGM's diagnostics fail a GPU under 75% of what its model was measured to do.
OF_PEERS = 0.75
# SuperBench's rules fail a node that is 5% under its baseline.
_OF_BASELINE = 0.95
# Half of the lanes, the link's previous generation or half of the memory's bus could carry this.
_OF_LIMIT = 0.5


class Speed(NamedTuple):
    title: str
    unit: str = "GB/s"
    limit: str | None = None  # the measurement that bounds it
    depends_on: tuple[str, ...] = ()  # the measurements that GPUs must share to be compared


_OF_THE_HOST = ("top_link_generation", "cpu_is_near")
SPEEDS = {
    "to_gpu_gb_s": Speed("copies to the GPU", limit="link_limit_gb_s", depends_on=_OF_THE_HOST),
    "from_gpu_gb_s": Speed("copies from the GPU", limit="link_limit_gb_s", depends_on=_OF_THE_HOST),
    "far_to_gpu_gb_s": Speed("copies from far memory", depends_on=_OF_THE_HOST),
    "far_from_gpu_gb_s": Speed("copies to far memory", depends_on=_OF_THE_HOST),
    "within_gpu_gb_s": Speed("copies within the GPU", limit="memory_limit_gb_s"),
    "to_fastest_peer_gb_s": Speed("copies to its fastest peer", depends_on=("nvlinks_up",)),
    "compute_gop_s": Speed("computation", "Gop/s"),
}
_LIMITS = {"link_limit_gb_s": "its link's limit", "memory_limit_gb_s": "its memory's limit"}
Usual = Mapping[Hashable, float]  # by `kind_of`


class _Reference(NamedTuple):
    name: str
    value: float | None
    least: float  # as a share of it


def judge(nodes: Sequence[list[GpuResult]], baseline: Sequence[GpuResult] = ()) -> None:
    """Fail each GPU that is slow. One whose speed nothing can be held against does not pass."""
    of_fleet = usual(gpu for gpus in nodes for gpu in gpus)
    of_baseline = usual(baseline, fewest=1)
    saved = {gpu.measurements.uuid: gpu.measurements for gpu in baseline}
    for gpus in nodes:
        groups = {"in this node": usual(gpus), "in the fleet": of_fleet}
        for gpu in gpus:
            found = gpu.measurements
            before = {
                figure: getattr(saved.get(found.uuid), figure, None)
                or of_baseline.get(kind_of(figure, found))
                for figure in SPEEDS
            }
            for figure in SPEEDS:
                _judge_speed(gpu, figure, [*_references(figure, found, groups, before[figure])])
            if baseline and gpu.verdict == PASS and not any(before.values()):
                gpu.add(UNKNOWN, "the baseline has neither this GPU nor one of its model")


def usual(gpus: Iterable[GpuResult], fewest: int = 2) -> Usual:
    """Return the median of each kind of speed. Of two GPUs, the faster counts."""
    measured = (
        (kind_of(figure, gpu.measurements), value)
        for gpu in gpus
        for figure in SPEEDS
        if (value := getattr(gpu.measurements, figure))
    )
    by_kind = map_reduce(measured, lambda pair: pair[0], lambda pair: pair[1])
    return {kind: statistics.median_high(v) for kind, v in by_kind.items() if len(v) >= fewest}


def kind_of(figure: str, found: GpuMeasurements) -> Hashable:
    return figure, found.name, *(getattr(found, name) for name in SPEEDS[figure].depends_on)


def _references(
    figure: str, found: GpuMeasurements, groups: Mapping[str, Usual], before: float | None
) -> Iterator[_Reference]:
    if limit := SPEEDS[figure].limit:
        yield _Reference(_LIMITS[limit], getattr(found, limit), _OF_LIMIT)
    for where, medians in groups.items():
        median = medians.get(kind_of(figure, found))
        yield _Reference(f"its model's median {where}", median, OF_PEERS)
    yield _Reference("the baseline", before, _OF_BASELINE)


def _judge_speed(gpu: GpuResult, figure: str, references: list[_Reference]) -> None:
    speed, value = SPEEDS[figure], getattr(gpu.measurements, figure)
    if value is None:
        return
    for name, due, least in references:
        if due and value < least * due:
            share = f"{value / due:.0%} of {name} ({due:g}), and {least:.0%} is due"
            gpu.add(FAIL, f"slow {speed.title}: {value:g} {speed.unit} is {share}")
            gpu.slow.append(figure)
            return
    if speed.limit and not any(reference.value for reference in references):
        unjudged = f"the driver does not give {_LIMITS[speed.limit]}"
        gpu.add(UNKNOWN, f"{unjudged}, and there is no peer or baseline to judge it by")
