import csv
import json
from pathlib import Path

import pytest

from nodetune.model.errors import InputError
from nodetune.model.gpu import Sample
from nodetune.traces import formats, own_format

TRACE = Path(__file__).parents[1] / "formats/v1/trace.csv"
HEADER = "time_s,gpu,gpu_busy,dram_busy,pcie_busy,cpu_busy,cpu_wait\n"


def samples(path):
    recording = formats.read(path)
    return {name: list(recording.samples(gpu)) for name, gpu in recording.gpus.items()}


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "trace.csv").write_bytes(text.encode(encoding))
    return samples(tmp_path / "trace.csv")


def test_a_trace_is_diagnosed_and_recorded_whole(nodetune, tmp_path):
    done = nodetune("gpu", "diagnose", TRACE, "--json", "--record", tmp_path / "copy.csv")
    verdicts = {name: gpu["verdict"] for name, gpu in json.loads(done.stdout)["gpus"].items()}
    assert verdicts == {"GPU-a": "cpu-bound", "GPU-b": "memory-bound"}
    assert samples(tmp_path / "copy.csv") == samples(TRACE)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spreadsheets_trace_reads_the_same(tmp_path, encoding):
    header, *rows = [line.split(",") for line in TRACE.read_text().splitlines()]
    lines = ["GPU trace, März;;", "", ";".join(f'"{name.upper()} "' for name in header)]
    for time_s, gpu, *figures in reversed(rows):
        cells = [time_s, gpu, *(f"{figure}\xa0%" if figure else "N/A" for figure in figures)]
        lines.append(";".join(cells).replace(".", ","))
    assert read(tmp_path, "\r\n".join([*lines, ";;;"]), encoding) == samples(TRACE)


@pytest.mark.parametrize(
    ("times", "seconds"),
    [("1.200 1.201,5", [1200, 1201.5]), ("1,200 1,5", [1.2, 1.5]), ("1'200.5", [1200.5])],
)
def test_other_cells_tell_a_thousands_separator_from_a_decimal_mark(tmp_path, times, seconds):
    rows = "".join(f"{time_s};0;0,5;;;;\n" for time_s in times.split())
    found = read(tmp_path, HEADER.replace(",", ";") + rows)
    assert [sample.time_s for sample in found["0"]] == seconds


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no column of GPU utilization"),
        (HEADER.replace("dram", "gpu") + "0,0,1,2,,,", "two columns gpu_busy"),
        (HEADER + "0,,1,,,,\n", "line 2: gpu is empty"),
        (HEADER + "0,0,1,,,,\n\n,0,1,,,,\n", "line 4: time_s is empty"),
        (HEADER, "no rows"),
        (HEADER + "0,0,25,5,1,2,3,4\n", "line 2 has 8 cells"),
        (HEADER + "0,0,25,5\n", "line 2 has 4 cells"),
        (HEADER + "0,0,250,,,,\n", "line 2: gpu_busy is '250', outside 0 to 100"),
        (HEADER + "0,0,1.2.3,,,,\n1.5,0,1,,,,\n", "line 2: gpu_busy is '1.2.3', which is not a"),
        (HEADER + "0,0,1,,,,\n1,a\0,1,,,,\n", "line 3: gpu is .* names no GPU"),
        (HEADER + "0,0,high,,,,\n", "not a number"),
        (HEADER + "1.7E+09,0,1,,,,\n1.7E+09,0,2,,,,\n", "may have rounded time_s"),
        (HEADER.replace(",", ";") + "1.200;0;1;;;;\n", "thousands separator"),
        ("PK\0\0", "not a text file"),
    ],
)
def test_a_trace_that_cannot_be_trusted_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_a_missing_column_is_named_with_what_records_it(judged):
    [gpu] = judged("time_s,gpu_busy\n" + "".join(f"{at},40\n" for at in range(9))).values()
    assert "not measured: PCIe, busiest thread, CPU wait" in gpu["advice"]
    assert "`nodetune gpu diagnose INVENTORY` records" in gpu["advice"]


def test_a_column_of_the_users_own_is_ignored_whatever_its_name(judged):
    rows = "".join(f"{at},0,40,,,,,mains\n" for at in range(9))
    assert judged(HEADER.replace("\n", ",power\n") + rows)["0"]["mean_busy_percent"] == 40


def test_a_window_is_the_end_of_a_trace(judged):
    rows = "".join(f"{at},0,{at // 2000 * 50},,,,\n" for at in range(4000))
    assert judged(HEADER + rows, "--window=1500")["0"]["mean_busy_percent"] == 50


@pytest.mark.parametrize(
    "name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "'=1", "'a", "a;=1", "a\r=1"]
)
def test_a_gpus_name_is_no_formula_in_a_trace_and_reads_back(tmp_path, name):
    own_format.write(tmp_path / "trace.csv", {name: [Sample(at, 50) for at in range(3)]}, 0)
    with (tmp_path / "trace.csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    assert len(rows) == 3
    assert not rows[0][1].lstrip(" ").startswith(tuple("=+-@\t\r"))
    # Any file's line endings are read as Unix ones.
    assert list(samples(tmp_path / "trace.csv")) == [name.replace("\r", "\n")]


@pytest.mark.parametrize(("last", "status"), [("40", 0), ("", 1)])
def test_a_gpu_whose_readings_stopped_is_no_success(nodetune, tmp_path, last, status):
    rows = "".join(f"{at},0,{40 if at < 30 else last},,,,\n" for at in range(60))
    (tmp_path / "trace.csv").write_text(HEADER + rows)
    assert nodetune("gpu", "diagnose", tmp_path / "trace.csv").returncode == status
