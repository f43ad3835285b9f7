"""Recordings past a limit of size or nesting. benchmarks/readers.py times them."""

import pytest

from nodetune.model.errors import InputError
from tests.traces.test_recordings import FORMATS, answer, matrix, means


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"metric": ' + "[" * 3000 + "]" * 3000 + "}", "nested over 32 levels"),
        (answer(matrix()) + '{"metric": ' + '{"a":' * 40, "nested over 32 levels"),
        ('{"metric": {}, "' + "a" * 70_000 + '": 1}', "a name or a value of over 64 KiB"),
        ("DCGM_FI_DEV_GPU_UTIL{" + "a" * 2500 + "} 5\n", "line 1: the labels .* are malformed"),
        (FORMATS["scrapes"][1] + "DCGM_FI_DEV_GPU_UTIL{gpu=0} 5\n", "line 73: the labels"),
        ("time_s,gpu_busy" + ",a" * 10_000 + "\n", "over 10000 columns"),
        ("time_s,gpu_busy\n0," + "1" * 2500 + "x\n", "line 2: .* not a number"),
    ],
    ids=["arrays", "objects", "key", "label", "unquoted label", "columns", "cell"],
)
def test_input_past_a_limit_is_refused_by_name(judged, text, cause):
    with pytest.raises(InputError, match=cause):
        judged(text)


@pytest.mark.parametrize("kind", ["smi", "scrapes", "range", "grafana, as rows"])
def test_too_many_gpus_are_refused_before_any_samples_are_kept(judged, monkeypatch, kind):
    monkeypatch.setattr("nodetune.traces.recording.MOST_GPUS", 1)
    monkeypatch.delattr("nodetune.traces.recording.Recording.add")
    with pytest.raises(InputError, match="has over 1 GPUs"):
        judged(FORMATS[kind][1])


@pytest.mark.parametrize("kind", ["scrapes", "two ranges"])
def test_how_many_series_are_held_changes_nothing(judged, monkeypatch, kind):
    whole = judged(FORMATS[kind][1])
    monkeypatch.setattr("nodetune.traces.prometheus._MOST_HELD_SERIES", 1)
    assert judged(FORMATS[kind][1]) == whole


@pytest.mark.parametrize("block_chars", [1, 1 << 20])
def test_brackets_and_quotes_in_a_label_are_no_nesting(judged, monkeypatch, block_chars):
    monkeypatch.setattr("nodetune.traces.table.BLOCK_CHARS", 300)
    monkeypatch.setattr("nodetune.traces.table._LONGEST_LINE", block_chars)
    found = judged(answer(matrix(a="\\", b='"[{' * 400, c="\\\\", d="[" * 40)))
    assert means(found) == {"GPU-0": 90, "GPU-1": 20}


def test_a_table_may_have_any_number_of_labels(judged):
    header = "uuid,timestamp,value," + ",".join(f"label{n}" for n in range(70))
    lines = [f"GPU-a,{at},50" + f",{at % 2}" * 70 for at in range(10)]
    assert means(judged("\n".join([header, *lines]))) == {"GPU-a": 50}
