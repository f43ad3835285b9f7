import math

import pytest

from nodetune.checking.baseline import timer_p99_limit_us
from nodetune.fleet.bench import SavedMedians
from nodetune.model import documents
from nodetune.model.errors import InputError


@pytest.mark.parametrize("command", ["bench", "verify"])
def test_a_deeply_nested_baseline_is_bad_input(nodetune, tmp_path, command):
    (baseline := tmp_path / "baseline.json").write_text("[" * 200_000)
    done = nodetune(command, tmp_path / "hosts.py", "--baseline", baseline)
    assert (done.returncode, "baseline.json is not valid JSON" in done.stderr) == (2, True)


def test_a_baseline_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "baseline.json").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(InputError, match="limit of 512 MiB"):
        timer_p99_limit_us(tmp_path / "baseline.json")


def test_a_baseline_that_was_cut_off_is_refused(tmp_path):
    (tmp_path / "baseline.json").write_text('{"version": 1, "hosts": {"a": {"checks": []}')
    with pytest.raises(InputError, match="not valid JSON"):
        timer_p99_limit_us(tmp_path / "baseline.json")


@pytest.mark.parametrize("median", [math.nan, math.inf, -1])
def test_a_median_that_is_no_measurement_is_refused(tmp_path, median):
    case = dict.fromkeys(("host", "workload", "pairing", "arm", "neighbours"), "a")
    (tmp_path / "saved").write_text(documents.dump({"results": [{**case, "median": median}]}))
    with pytest.raises(InputError, match="holds no results"):
        SavedMedians.read(tmp_path / "saved")
