"""One GPU's clock among its peers', in recordings that give no reason for it."""

import pytest

from tests.traces.test_recordings import START

EXPORTED = {"GPU_UTIL": "busy", "MEM_COPY_UTIL": "mem", "SM_CLOCK": "mhz", "GPU_TEMP": "celsius"}
LABELS = 'gpu="{gpu}",UUID="{gpu}",modelName="{model}",Hostname="a"'
FORMATS = {
    "exporter": (
        "",
        "\n".join(f"DCGM_FI_DEV_{m}{{{{{LABELS}}}}} {{{k}}}" for m, k in EXPORTED.items()),
    ),
    "dmon": (
        "# gpu  pwr  gtemp  sm  mem  mclk  pclk",
        "  {gpu}  {watts}  {celsius}  {busy}  {mem}  {memory_mhz}  {mhz}",
    ),
    "smi": (
        "timestamp, index, name, utilization.gpu, utilization.memory, clocks.current.graphics, "
        "power.draw, power.limit",
        "{epoch}, {gpu}, {model}, {busy} %, {mem} %, {mhz} MHz, {watts} W, {limit} W",
    ),
}
USUAL = {"busy": 99, "mem": 40, "mhz": 1500, "celsius": 58, "watts": 250, "limit": 300}
USUAL |= {"model": "A100", "memory_mhz": 1215}
HOT = {"mhz": 600, "celsius": 89}


def recording(kind, gpus_at):
    header, row = FORMATS[kind]
    lines = [
        row.format(**USUAL | state, gpu=gpu, epoch=START + at)
        for at in range(100)
        for gpu, state in enumerate(gpus_at(at))
    ]
    return "\n".join([header, *lines, ""])


def limited(gpus):
    return [name for name, gpu in gpus.items() if gpu["verdict"] == "clock-limited"]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_gpu_far_slower_than_its_peers_is_clock_limited(judged, diagnose, tmp_path, kind):
    found = judged(recording(kind, lambda at: [{}, {}, HOT, {}]), "--record", tmp_path / "copy.csv")
    verdicts = [gpu["verdict"] for gpu in found.values()]
    assert verdicts == ["compute-bound", "compute-bound", "clock-limited", "compute-bound"]
    assert "its clock was 600 MHz, where its peers' was 1500 MHz" in found["2"]["evidence"]
    assert limited(diagnose(tmp_path / "copy.csv")["gpus"]) == ["2"]


@pytest.mark.parametrize(
    ("gpus", "slow"),
    [
        ([HOT, {}], ["0"]),
        ([HOT, HOT, {}, {}], ["0", "1"]),
        ([{"mhz": 600, "watts": 150, "limit": 150}, {}, {}], ["0"]),
        ([{"mhz": 1300}, {}, {}], []),
        ([HOT, HOT], []),
        ([{"mhz": 210, "busy": 0}, {}, {}], []),
        ([{"mhz": 600, "watts": 298}, {}, {}], []),
    ],
    ids=["of two", "half", "a lowered cap", "a little", "all", "idle", "at its own cap"],
)
def test_only_a_full_gpu_well_under_its_peers_is_limited(judged, gpus, slow):
    assert limited(judged(recording("smi", lambda at: gpus))) == slow


@pytest.mark.parametrize("kind", FORMATS)
def test_a_gpu_of_another_model_is_no_peer(judged, kind):
    other = {"mhz": 600, "model": "T4", "memory_mhz": 5001}
    assert limited(judged(recording(kind, lambda at: [other, {}, {}]))) == []


def test_a_gpu_that_is_slow_for_a_while_has_an_episode(judged):
    found = judged(recording("dmon", lambda at: [HOT if at >= 80 else {}, {}, {}]))["0"]
    assert found["verdict"] == "compute-bound"
    assert found["episodes"] == [{"kind": "clocks", "start": "sample 81", "end": "sample 101"}]
    assert "600 MHz" in found["evidence"]


def test_clocks_that_fall_together_or_one_wild_sample_single_out_no_gpu(judged):
    def gpus_at(at):
        return [{"mhz": 65535}, {}] if at == 0 else [HOT if at >= 80 else {}] * 2

    assert "MHz" not in str(judged(recording("dmon", gpus_at)))
