import math
import statistics

import pytest

from nodetune.cluster.extender.placement import (
    SCHEMES,
    UNSAFE,
    GpuMemoryDemand,
    MemoryProfile,
    Slot,
    forecast,
    score,
)


def demand(low, high, phase=0.0, declared=None):
    wave = {m: low + (high - low) * (1 + math.sin(m / 3 + phase)) / 2 for m in range(60)}
    return GpuMemoryDemand(declared, MemoryProfile.of(wave, 59))


def scores(newcomer, *residents, ahead=math.inf):
    slots = {scheme: Slot.of(scheme, [(residents, ahead)], 16000, 4000) for scheme in SCHEMES}
    return [score(scheme, newcomer, slot) for scheme, slot in slots.items()]


def test_packing_goes_by_what_is_declared_and_the_others_by_what_is_used():
    assert scores(demand(2000, 2000, declared=9000), demand(2000, 2000, declared=9000)) == [0, 5, 5]
    assert scores(demand(9000, 9000), demand(9000, 9000)) == [7, 0, 0]


def test_pods_that_peak_together_share_only_where_the_forecast_has_room():
    assert UNSAFE not in scores(demand(1000, 7000), demand(1000, 7000, math.pi))
    assert scores(demand(1000, 7000), demand(1000, 7000))[1:] == [UNSAFE, UNSAFE]
    assert scores(demand(1000, 7000), demand(1000, 7000), ahead=7000)[1:] == [UNSAFE, 3]


def test_distance_between_patterns_is_their_correlation():
    one, other = (demand(0, 100, phase).profile.pattern for phase in (0, 1))
    assert 1 - math.dist(one, other) ** 2 / 2 == pytest.approx(statistics.correlation(one, other))


def test_a_node_is_judged_by_the_worst_gpu_that_the_plugin_could_pick():
    small, large = [demand(1000, 1000)], [demand(9000, 9000)]
    slot = Slot.of("correlation", [(small, 0), (large, 0), (large * 2, 0)], 16000, 4000)
    assert slot.reserved_mib == 9000
    assert Slot.of("correlation", [(small, 0), ([], 0)], 16000, 4000) is None


def test_a_forecast_follows_a_trend_and_knows_when_it_cannot():
    rising = list(range(0, 6000, 100))
    assert forecast(rising) > 5900 > forecast(rising[::-1])
    assert (forecast([1, 2]), forecast([7] * 9), forecast([0, 9] * 5)) == (math.inf, 7, 9)
