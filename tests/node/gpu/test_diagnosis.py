import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodetune.cli.gpu.report import sparkline
from nodetune.model.gpu import Sample
from nodetune.node.gpu.diagnosis import advice
from nodetune.node.gpu.diagnosis.diagnosing import VERDICTS, diagnose

CALM = {"gpu_busy": 0, "dram_busy": 0, "pcie_busy": 0, "cpu_busy": 2, "cpu_wait": 0}


def window(*phases, repeat=1):
    """Each phase is its seconds and its figures, which get some noise."""
    seeded = random.Random(1)

    def noisy(percent):
        return min(100, percent * seeded.uniform(0.9, 1.1))

    rows = [{**CALM, **figures} for seconds, figures in phases * repeat for _ in range(seconds)]
    return [
        Sample(time_s, **{k: v if "power" in k else v and noisy(v) for k, v in row.items()})
        for time_s, row in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("figures", "verdict"),
    [
        ({"gpu_busy": 1}, "idle"),
        ({"gpu_busy": 25, "cpu_busy": 98}, "cpu-bound"),
        ({"gpu_busy": 25, "cpu_busy": 30, "cpu_wait": 65}, "cpu-starved"),
        ({"gpu_busy": 80, "cpu_wait": 50}, "cpu-starved"),
        ({"gpu_busy": 0, "cpu_wait": 95}, "cpu-starved"),
        ({"gpu_busy": 30, "pcie_busy": 90, "cpu_busy": 100}, "pcie-bound"),
        ({"gpu_busy": 95, "dram_busy": 90, "cpu_busy": 100}, "memory-bound"),
        ({"gpu_busy": 95, "dram_busy": 30, "cpu_wait": 10}, "compute-bound"),
        ({"gpu_busy": 95, "dram_busy": None, "clock_limited": 100}, "clock-limited"),
        ({"gpu_busy": 95, "dram_busy": None}, "unknown"),
        ({"gpu_busy": 25, "cpu_busy": None, "cpu_wait": None}, "unknown"),
        ({"gpu_busy": 25}, "unknown"),
        ({"gpu_busy": 8}, "unknown"),
        ({"gpu_busy": None}, "unknown"),
    ],
)
def test_each_steady_load_gets_its_verdict(figures, verdict):
    assert diagnose(window((120, figures))).verdict == verdict


@pytest.mark.parametrize("lull", [0, 5])
def test_bursts_are_judged_by_the_bursts(lull):
    found = diagnose(
        window((30, {"gpu_busy": 95, "dram_busy": 30}), (270, {"gpu_busy": lull}), repeat=2)
    )
    assert (found.verdict, "10% of the time" in found.evidence) == ("compute-bound", True)


def test_a_gpu_that_is_full_between_long_waits_for_its_batches_is_cpu_bound():
    phases = (1, {"gpu_busy": 100, "cpu_busy": 99}), (3, {"cpu_busy": 99})
    assert diagnose(window(*phases, repeat=30)).verdict == "cpu-bound"


def test_a_spike_of_cpu_changes_nothing_and_one_of_the_gpu_is_not_idleness():
    assert diagnose(window((590, {}), (10, {"cpu_wait": 90}))).verdict == "idle"
    assert diagnose(window((599, {}), (1, {"gpu_busy": 95}))).verdict == "unknown"


def test_idleness_needs_the_whole_window():
    quiet = window((600, {}))
    assert diagnose(quiet[:200] + quiet[320:]).verdict == "unknown"
    assert diagnose(window((480, {}), (120, {"gpu_busy": None}))).verdict == "unknown"


def test_a_pod_that_its_own_limit_starves_is_not_sent_to_tiers():
    found = diagnose(window((60, {"gpu_busy": 20, "cpu_wait": 60, "cpu_throttled": 58})))
    assert (found.verdict, "CPU limit" in found.advice) == ("cpu-starved", True)


@given(st.lists(st.tuples(st.integers(0, 3), *[st.none() | st.integers(0, 100)] * 6), max_size=12))
def test_any_window_gets_a_verdict_and_idle_means_it(rows):
    found = diagnose(samples := [Sample(*row) for row in sorted(rows, key=lambda row: row[0])])
    assert (found.verdict in VERDICTS, bool(found.evidence), bool(found.advice)) == (True,) * 3
    assert found.verdict != "idle" or all((sample.gpu_busy or 0) <= 10 for sample in samples)


def test_a_sparkline_shows_peaks_and_leaves_a_gap_for_the_unknown():
    busy = [0, 100, 0, None, None, None, 0, 0, 0]
    assert sparkline([Sample(n, value) for n, value in enumerate(busy)]).lstrip() == "█ ▁"


def test_no_advice_leads_to_an_apply_that_would_reset_the_profile():
    texts = [text for name, text in vars(advice).items() if name.isupper()]
    commands = re.findall(r"`(nodetune apply[^`]*)`", " ".join(map(str, texts)))
    assert set(commands) == {"nodetune apply --profile"}


FED = {"gpu_busy": 100, "dram_busy": 30}
POLLING = {"gpu_busy": 100, "power_w": 110, "power_limit_w": 700}


@pytest.mark.parametrize(
    "figures",
    [POLLING, {"gpu_busy": 100}, {**POLLING, "dram_busy": None, "pcie_busy": None}],
)
def test_a_busy_gpu_that_moves_no_data_is_named_as_hung(figures):
    found = diagnose(window((120, figures)))
    assert (found.verdict, "hung collective" in found.advice) == ("unknown", True)


def test_a_burn_that_needs_no_memory_is_not_a_hang():
    assert diagnose(window((60, {**POLLING, "power_w": 630}))).verdict == "compute-bound"


def test_a_hang_after_good_work_is_named_with_its_time():
    found = diagnose(window((500, FED), (100, POLLING)))
    assert found.episodes == [{"kind": "hang", "start": "500 s", "end": "600 s"}]
    assert found.advice.startswith(advice.HUNG)


def test_a_full_gpu_whose_pod_waits_for_cpu_is_not_compute_bound():
    found = diagnose(window((120, {**FED, "cpu_wait": 45})))
    assert (found.verdict, "CPU wait is 45%" in found.advice) == ("unknown", True)


def test_half_a_minute_of_starvation_is_named_with_its_time():
    phases = (300, FED), (30, {"gpu_busy": 20, "cpu_wait": 85}), (270, FED)
    found = diagnose([s._replace(time_s=s.time_s + 1735689600) for s in window(*phases)])
    assert "waited for a CPU for 30 s from 2025-01-01T00:05:00Z (CPU wait 86%)" in found.evidence
    assert (found.verdict, "well fed" in found.advice) == ("compute-bound", False)
    assert "well fed" in diagnose(window((600, FED))).advice


def test_a_stall_is_named_where_only_utilization_is_known():
    busy = [0 if 100 <= second < 140 else 99 for second in range(600)]
    found = diagnose([Sample(*row) for row in enumerate(busy)])
    assert "It had no work for 40 s from 100 s." in found.evidence


@pytest.mark.parametrize(
    ("seconds", "figures", "verdict", "both"),
    [
        (600, {}, "idle", True),
        (60, {}, "cpu-bound", True),
        (600, {"pcie_busy": None}, "cpu-bound", True),
        (600, {"pcie_busy": 3}, "cpu-bound", True),
        (600, {"cpu_cores": 6}, "cpu-bound", True),
        (600, {"gpu_busy": 20}, "cpu-bound", False),
    ],
)
def test_a_spinning_thread_is_told_from_preprocessing(seconds, figures, verdict, both):
    found = diagnose(window((seconds, {"cpu_busy": 100, **figures})))
    assert (found.verdict, "idle server" in found.advice) == (verdict, both)
    assert "preprocessing" in found.advice.lower()


@pytest.mark.parametrize(
    ("memory", "verdict"), [(85, "memory-bound"), (30, "compute-bound"), (None, "unknown")]
)
def test_without_dram_activity_memory_utilization_is_weaker_evidence(memory, verdict):
    found = diagnose(window((60, {"gpu_busy": 99, "dram_busy": None, "memory_busy": memory})))
    assert (found.verdict, "weaker evidence" in found.advice) == (verdict, bool(memory))
    assert found.advice.startswith("The GPU itself is the limit.")


@pytest.mark.parametrize(
    ("figures", "verdict", "said"),
    [
        ({"encoder_busy": 60}, "unknown", "video encoder"),
        ({"decoder_busy": 100}, "compute-bound", "decoder is full"),
        ({"gpu_busy": 2, "gpu_peak": 80}, "unknown", "too brief"),
    ],
)
def test_video_and_short_bursts_are_not_idleness(figures, verdict, said):
    found = diagnose(window((600, figures)))
    assert (found.verdict, said in found.advice) == (verdict, True)


@pytest.mark.parametrize("lost", [None, True])
def test_readings_that_stopped_are_said_first(lost):
    found = diagnose(window((80, FED)) + [Sample(at, lost=lost) for at in range(80, 120)])
    assert found.evidence.startswith("Its readings stopped after 79 s, 40 s before the end")
    assert (found.verdict, "as lost" in found.evidence) == ("unknown", bool(lost))
    assert "Until then it was compute-bound" in found.evidence


def test_a_lost_gpu_is_not_taken_for_one_in_mig_mode():
    lost, sliced = (diagnose([Sample(at, lost=x) for at in range(20)]) for x in (True, False))
    assert ("as lost" in lost.evidence, "MIG" in lost.advice) == (True, False)
    assert ("as lost" in sliced.evidence, "MIG" in sliced.advice) == (False, True)
    assert sliced.mean_busy_percent is None
