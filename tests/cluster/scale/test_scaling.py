import json
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from nodetune.cluster.scale.replay import Ours, naive, read_demand, simulate
from nodetune.cluster.scale.scaling import STEP_S, Load, signal
from nodetune.cluster.usage import UsageSpan, other_bottleneck
from nodetune.model.errors import InputError
from tests import outside_data


def loads(percent, seconds=600, replicas=4):
    return [Load(percent * replicas, replicas)] * (seconds // STEP_S)


def bursts(lull_s, minutes=60):
    return [
        4 * (0.95 if at % (30 + lull_s) < 30 else 0.05) for at in range(0, 60 * minutes, STEP_S)
    ]


@pytest.mark.parametrize("lull_s", [30, 60, 90, 150, 270])
def test_under_bursts_the_naive_rule_thrashes_and_ours_holds_still(lull_s):
    assert simulate(bursts(lull_s), naive, 4, 64, 240).changes >= 20
    steady = simulate(bursts(lull_s), Ours(), 4, 64, 240)
    assert (steady.changes, steady.overloaded_s) == (0, 0)


def test_a_lasting_rise_is_served_with_one_change_and_given_back_later():
    run = simulate(bursts(90, 10) + [4.4] * 80 + [0.4] * 40, Ours(), 4, 64, 240)
    assert (run.changes, run.wasted_starts, max(run.ready), run.asked[-1]) == (2, 0, 8, 1)
    assert run.overloaded_s <= 180 + 240 + STEP_S


def test_a_load_of_many_times_the_replicas_is_served_in_the_end():
    run = simulate([16.0] * 240, Ours(), 2, 64, 240)
    assert list(dict.fromkeys(run.asked)) == [2, 4, 8, 16, 32]  # half busy, as it aims to be


def test_up_takes_2_minutes_and_down_5_after_the_rolling_mean():
    assert [signal(loads(50) + loads(72, s), 4, 4).replicas for s in (165, 180)] == [4, 6]
    assert [signal(loads(90) + loads(20, s), 4, 4).replicas for s in (345, 360)] == [4, 2]


def test_it_holds_for_a_cold_start_a_starved_gpu_and_missing_samples():
    assert signal(loads(100, replicas=10), 14, 10) == (14, "replicas are still starting")
    assert signal(loads(100, replicas=1), 8, 1).replicas == 8
    assert signal(loads(90), 4, 4, "cpu-starved").replicas == 4
    assert signal([*loads(0), None, *loads(0, 120)], 4, 4).replicas == 4


def test_replay_draws_a_chart(nodetune, tmp_path):
    rows = "".join(f"{at};{'95 %' if at % 120 < 30 else '5,0'}\n" for at in range(3600))
    (tmp_path / "trace.csv").write_text(f"time_s;gpu_busy\n{rows}")
    done = nodetune("cluster", "replay", "trace.csv", "--json", "--chart=c.svg", cwd=tmp_path)
    rules = json.loads(done.stdout)["rules"]
    assert rules["naive"]["changes"] > rules["nodetune"]["changes"] == 0
    assert len(ElementTree.parse(tmp_path / "c.svg").findall(".//{*}g")) == 2


def test_a_spreadsheets_serial_dates_fall_in_the_same_steps(tmp_path):
    rows = "".join(f"{45376 + minute / 1440:.10f},15\n" for minute in range(610, 660))
    (tmp_path / "trace.csv").write_text(f"timestamp,requests\n{rows}")
    assert read_demand(tmp_path / "trace.csv", 4, 1, print) == [1, 0, 0, 0] * 49 + [1]


@outside_data.needs(outside_data.REQUESTS)
def test_a_production_trace_of_requests_is_replayed():
    demand = read_demand(outside_data.REQUESTS, 4, None, print)
    theirs, mine = (simulate(demand, rule, 4, 64, 240) for rule in (naive, Ours()))
    assert sum(demand) / len(demand) == pytest.approx(2)
    assert 5 * mine.changes < theirs.changes
    assert mine.overloaded_s < theirs.overloaded_s


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("timestamp\n01/02/2024 10:00\n", "line 2: timestamp"),
        ("time_s,utilization\n0,5\n60,5\n", "name its utilization gpu_busy"),
        ("time_s\n0\n1e12\n", "must span"),
        ("time_s,gpu_busy\n0,\n60,\n", "must span"),
    ],
)
def test_a_trace_that_cannot_be_replayed_is_refused(tmp_path, text, cause):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_demand(tmp_path / "trace.csv", 4, None, print)


@pytest.mark.parametrize("short", [1, 11, 12, 40, 170])
@pytest.mark.parametrize(
    ("figures", "verdict"), [((20, 60), "cpu-starved"), ((99, 0), "cpu-bound"), ((20, 0), None)]
)
def test_the_diagnosis_holds_where_fetched_history_meets_short_polls(short, figures, verdict):
    edges = [*range(-180, -short, 15), *range(-short, 1)]
    spans = [
        UsageSpan(start, end, 1, 72, 0, 72, 0, 0, *figures, 1) for start, end in pairwise(edges)
    ]
    assert other_bottleneck(spans) == verdict


def test_a_replay_says_what_it_left_out_of_a_damaged_recording(tmp_path):
    rows = [f"2026/01/01 00:00:{s:02}.000, 0, {3071 if s == 30 else 50} %" for s in range(60)]
    (tmp_path / "gpus.csv").write_text("\n".join(["timestamp, index, utilization.gpu [%]", *rows]))
    said = []
    assert set(read_demand(tmp_path / "gpus.csv", 4, None, said.append)) == {2}
    assert "3071" in " ".join(said)
