"""Logs that are damaged or interrupted in one place. Each has two GPUs, 96% busy for 300 s."""

import json

import pytest

from nodetune.model.errors import InputError
from nodetune.model.gpu import Sample
from nodetune.traces import own_format
from tests.traces.test_recordings import DMON, DMON_ROW, START, answer, matrix, means, rows

ROUNDS = [(at, [96, 96]) for at in range(300)]
METRIC = 'DCGM_FI_DEV_GPU_UTIL{{gpu="{gpu}"}} {busy}'
LOGS = {
    "dcgmi": rows("#Entity GPUTL\nID", "GPU {gpu}   {busy}", rounds=ROUNDS),
    "dmon": rows(DMON, DMON_ROW, rounds=ROUNDS),
    "smi": rows("timestamp, index, utilization.gpu", "{epoch}, {gpu}, {busy} %", rounds=ROUNDS),
    "smi, no header": rows("", "{epoch}, {gpu}, {busy} %, 900 MiB", rounds=ROUNDS),
    "smi, no header or units": rows("", "{epoch}, {gpu}, {busy}, 900", rounds=ROUNDS),
    "grafana": rows("Series,Time,Value", "GPU {gpu},{epoch},{busy}", rounds=ROUNDS),
    "scrapes": rows("", METRIC, rounds=ROUNDS),
    "scrapes, timed": rows("", METRIC + " {epoch}000", rounds=ROUNDS),
}
LOST = "Unable to determine the device handle for GPU0000:3B:00.0: GPU is lost"
# What becomes of a line, and what the note then shows.
DAMAGE = {
    "out of range": (lambda line: "3071".join(line.rsplit("96", 1)), "3071"),
    "not a number": (lambda line: "9x6".join(line.rsplit("96", 1)), "9x6"),
    "cut, and begun again": (lambda line: line[:-9] + line + line, "line 302"),
    "zeros, after a power cut": (lambda line: line[:7] + "\0" * 4096, "line 302"),
    "a stray quote": (lambda line: '"' + line[:3], "line 302"),
    "a complaint": (lambda line: LOST, "GPU is lost"),
    "an error": (lambda line: "Error: the host engine is gone\nTrying it again now", "host engine"),
}


@pytest.fixture
def read(diagnose, tmp_path):
    """The GPUs' means, and the note."""

    def run(text):
        (tmp_path / "log").write_text(text)
        found = diagnose(tmp_path / "log")
        assert not [g for g in found["gpus"].values() if "which cover" in g["evidence"]]
        return [*means(found["gpus"]).values()], found["notes"].get("recording", "")

    return run


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("log", LOGS)
def test_a_damaged_line_is_left_out_and_shown(read, log, damage):
    change, shown = DAMAGE[damage]
    lines = LOGS[log].split("\n")
    lines[301] = change(lines[301])
    found, note = read("\n".join(lines))
    assert (found, shown in note) == ([96, 96], True), note


@pytest.mark.parametrize("log", ["smi", "grafana", "scrapes, timed"])
def test_a_log_that_is_cut_anywhere_in_its_last_line_is_read_up_to_there(read, log):
    for cut in range(1, 20):
        assert read(LOGS[log][:-cut])[0] == pytest.approx([96, 96], abs=0.3)


@pytest.mark.parametrize("log", ["dcgmi", "smi", "scrapes"])
def test_a_log_that_ends_in_more_errors_than_it_has_rows_is_read_up_to_them(read, log):
    errors = "".join(f"Error: attempt {attempt} has failed\n" for attempt in range(900))
    found, note = read(f"{LOGS[log]}{errors}{LOST}\n")
    assert (found, "attempt 0" in note, "GPU is lost" in note) == ([96, 96], True, True)


def test_a_log_that_is_cut_in_a_repeat_of_its_header_is_read(read):
    assert read(LOGS["dmon"] + DMON[:20])[0] == [96, 96]


@pytest.mark.parametrize("stamp", ["0", "17356", "noon", ""])
@pytest.mark.parametrize("second", [0, 150, 299])
def test_a_row_with_a_stray_time_is_left_out(read, stamp, second):
    found, note = read(LOGS["smi"].replace(f"{START + second}, {int(second > 0)}", f"{stamp}, 1"))
    assert (found, "timestamp is" in note) == ([96, 96], True)


@pytest.mark.parametrize("name", ["DCGM_FI_DEV_GPU_UTIL", None])
def test_a_sample_of_prometheus_that_is_out_of_range_is_left_out_and_shown(read, name):
    series = matrix(name)
    series[0]["values"].append([START + 40, "3071"])
    found, note = read(answer(series))
    assert (found, "3071" in note) == ([90, 20], True)


def test_answers_that_were_appended_are_read_up_to_one_that_is_cut(read):
    found, note = read(answer(matrix()) + "\n" + answer(matrix(late_s=40))[:200])
    assert (found, "read only up to" in note) == ([90, 20], True)


def test_rows_that_only_their_order_tells_apart_are_read_up_to_a_missing_one(read):
    rounds = [(at, [90, 20]) for at in range(300)]
    lines = rows("timestamp, utilization.gpu", "{epoch}.00{gpu}, {busy}", rounds=rounds).split("\n")
    lines[201] = LOST
    found, note = read("\n".join(lines))
    assert (found, "up to line 202" in note) == ([90, 20], True)


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("log", ["dcgmi", "smi", "grafana"])
def test_a_log_that_is_wrong_throughout_is_refused(read, log, every):
    lines = LOGS[log].split("\n")
    lines[::every] = ["3071".join(line.rsplit("96", 1)) for line in lines[::every]]
    with pytest.raises(InputError, match=r"line \d+: .*3071.*outside 0 to 100"):
        read("\n".join(lines))


@pytest.mark.parametrize(("header", "row"), [(DMON, DMON_ROW), ("", METRIC)])
def test_a_gpu_that_leaves_a_log_with_no_times_has_stopped(judged, header, row):
    rounds = [(at, [96, 96][: 1 + (at < 200)]) for at in range(300)]
    found = judged(rows(header, row, rounds=rounds))
    assert found["1"]["evidence"].startswith("Its readings stopped after sample 200, 100 samples")
    assert "stopped" not in found["0"]["evidence"]


def test_logs_of_different_lengths_that_follow_each_other_have_not_stopped(judged):
    text = "index, utilization.gpu\n" + "0, 96\n" * 50 + "1, 96\n" * 300 + "2, 96\n" * 50
    assert "stopped" not in json.dumps(judged(text))


def test_a_trace_that_was_not_finished_does_not_replace_the_last(tmp_path):
    def samples():
        yield from (Sample(at, 50) for at in range(1000))
        raise KeyboardInterrupt

    (tmp_path / "trace.csv").write_text("the last")
    with pytest.raises(KeyboardInterrupt):
        own_format.write(tmp_path / "trace.csv", {"0": samples()}, 0)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the last"]
