"""Other tools' recordings. Each here has two GPUs, which are 90% and 20% busy on average."""

import json

import pytest

from nodetune.cluster.scale.replay import read_demand
from nodetune.model.errors import InputError
from tests import outside_data

TRUTH = (
    json.loads((outside_data.RECORDINGS / "truth.json").read_text())
    if outside_data.RECORDINGS.exists()
    else {}
)
REFUSED = {
    "smi-csv-all-fields-h200-mig.csv": "nvidia-smi's CSV, with a single reading",
    "dcgm-exporter-t4.prom": "/metrics text, with a single reading",
    "smi-xml-a10g.xml": "XML of nvidia-smi -q -x",
}
START = 1735689600
ROUNDS = [(at, [88 + 4 * (at % 2), 15 + 10 * (at % 2)]) for at in range(40)]
STAMP = "2025/01/01 00:00:{at:02}.00{gpu}"
LABELS = 'gpu="{gpu}",UUID="GPU-{gpu}",modelName="Tesla T4",Hostname="a",pod="{pod}"'


def rows(header, row, *, repeat=False, rounds=ROUNDS):
    """A row for each GPU and round."""
    lines = []
    for at, percents in rounds:
        lines += [header] if header and (repeat or not at) else []
        for gpu, busy in enumerate(percents):
            known = {"at": at, "epoch": START + at, "gpu": gpu, "busy": busy, "ratio": busy / 100}
            lines.append(row.format(**known, pod=at // 25))
    return "\n".join(lines) + "\n"


def columns(header, row):
    return header + "".join(f"\r\n{row.format(*p, at=at, epoch=START + at)}" for at, p in ROUNDS)


def matrix(name="DCGM_FI_DEV_GPU_UTIL", scale=1, late_s=0, **labels):
    return [
        {
            "metric": {"UUID": f"GPU-{gpu}", **({"__name__": name} if name else {}), **labels},
            "values": [[START + at + late_s, str(busy[gpu] * scale)] for at, busy in ROUNDS],
        }
        for gpu in (0, 1)
    ]


def answer(series):
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": series}})


def means(gpus):
    return {name: gpu["mean_busy_percent"] for name, gpu in gpus.items()}


SMI = rows("timestamp, index, utilization.gpu [%]", STAMP + ", {gpu}, {busy} %")
DMON = "# gpu    pwr     sm    mem\n# Idx      W      %      %"
DMON_ROW = "    {gpu}    250     {busy}      -"
DCGMI = "#Entity   DVNAM         GPUTL\nID"
FORMATS = {
    "smi": ("{}", SMI),
    "smi, cut off": ("{}", SMI + "2025/01/01 00:00:40.0"),
    "smi, with its complaints": ("{}", SMI + "Unable to determine the device handle for GPU2\n"),
    "smi, no units": ("{}", rows("utilization.gpu [%], index", "{busy}, {gpu}")),
    "smi, a row of units": (
        "{}",
        rows("timestamp, index, utilization.gpu, power.draw\n, -, %, W", "{at}, {gpu}, {busy}, 70"),
    ),
    "smi, by UUID": ("GPU-{}", rows("uuid, utilization.gpu [%]", "GPU-{gpu}, {busy} %")),
    "smi, rounds by time": ("{}", rows("timestamp, utilization.gpu [%]", STAMP + ", {busy} %")),
    "smi, rounds by header": ("{}", rows("utilization.gpu [%]", "{busy} %", repeat=True)),
    "smi, by model": ("T{}", rows("name, utilization.gpu [%]", "T{gpu}, {busy} %")),
    "smi, no header": ("{}", rows("", STAMP + ", {gpu}, Tesla T4, {busy} %, 5 %, 10 MiB")),
    "smi, a title and no header": ("{}", "Our GPUs,,\n" + rows("", STAMP + ", {gpu}, {busy} %")),
    "smi, no header or units": ("{}", rows("", STAMP + ", {gpu}, {busy}, 15360")),
    "smi, two hosts": ("n{}/0", rows("host,index,utilization.gpu", "n{gpu},0,{busy}")),
    "script": ("{}", rows("Time,GPU ID,GPU Utilization (%)", "{epoch}000,{gpu},{busy}")),
    "spreadsheet": (
        "{}",
        rows("timestamp;index;utilization.gpu", "31.01.2025 10:{at:02};{gpu};{busy},0"),
    ),
    "script, compact times": ("{}", rows("time,gpu,util", "20250101_0000{at:02},{gpu}.0,{busy}")),
    "script, a column each": (
        "gpu{}_util",
        columns("ts,gpu0_util,gpu1_util,gpu0_mem", "{at},{},{},900"),
    ),
    "smi, under a title": ("{}", "GPU utilization\n\n" + SMI.replace(" %", "\xa0%")),
    "script, numbered rows": ("{}", rows("id,gpu,index,gpu_util", "{at}{gpu},T4,{gpu},{busy}")),
    "script, a row for each figure": (
        "{}",
        rows("ts,gpu,metric,value", "{at},{gpu},gpu_util,{busy}\n{at},{gpu},fan,99"),
    ),
    "smi, from a terminal": ("{}", f"$ nvidia-smi -l 1\n{SMI}^C\n(base) me@host:~$ ls\n"),
    "smi, after each date": (
        "{}",
        rows("Wed Jan  1 00:00:00 UTC 2025\nindex, utilization.gpu", "{gpu}, {busy}", repeat=True),
    ),
    "dmon, from a terminal": ("{}", rows(DMON, DMON_ROW) + "root@node01:~#\n"),
    "dmon, with commas": (
        "{}",
        rows("#Time, gpu, pwr, sm\n#HH:MM:SS, Idx, W, %", "00:00:{at:02}, {gpu}, 250, {busy}"),
    ),
    "dmon, GPM": ("{}", rows("# gpu  sm  gract\n# Idx  %  GPM:%", "  {gpu}  -  {busy}")),
    "dcgmi, stamped by a script": (
        "GPU {}",
        rows("1735689600.0,#Entity  GPUTL\n1735689600.0,ID", "{epoch}.1,GPU {gpu}  {busy}"),
    ),
    "dmon": ("{}", rows(DMON, DMON_ROW, repeat=True)),
    "dmon, dated": (
        "{}",
        rows(
            "#Date      Time      gpu  sm  pviol  tviol  fb  sbecc  rxpci  txpci\n#YYYYMMDD",
            " 20250101  00:00:{at:02}  {gpu}  {busy}  0  0  900  -  12  3",
        ),
    ),
    "dmon, stamped by ts": (
        "{}",
        rows("Jan 01 00:00:00 # gpu sm", "Jan 01 00:00:{at:02}   {gpu} {busy}"),
    ),
    "dcgmi": ("GPU {}", rows(DCGMI, "GPU {gpu}     Tesla T4      {busy}", repeat=True)),
    "dcgmi, MIG": ("GPU-I {}", rows("#Entity GPUTL GRACT\nID", "GPU-I {gpu}  N/A  {ratio}")),
    "dcgmi 1": ("{}", rows("# GPU  GPUTL\n   Id", "    {gpu}   {busy}")),
    "scrapes": (
        "GPU-{}",
        rows(
            "# TYPE DCGM_FI_DEV_GPU_UTIL gauge",
            "DCGM_FI_DEV_GPU_UTIL{{" + LABELS + "}} {busy}",
            rounds=ROUNDS[:24],
            repeat=True,
        ),
    ),
    "scrapes, timed": (
        "GPU-{}",
        rows("", "DCGM_FI_DEV_GPU_UTIL{{" + LABELS + "}} {busy} {epoch}000"),
    ),
    "scrapes, MIG": (
        "GPU-a/{}",
        rows("", 'DCGM_FI_PROF_GR_ENGINE_ACTIVE{{UUID="GPU-a",GPU_I_ID="{gpu}"}} {ratio}'),
    ),
    "range": ("GPU-{}", answer(matrix() + matrix("DCGM_FI_DEV_GPU_TEMP", 0.5))),
    "range, two pods": ("GPU-{}", answer(matrix(pod="a") + matrix(pod="b"))),
    "range, of a function": ("GPU-{}", answer(matrix(None))),
    "range, a mean by pod": (
        "pod-{}/unnamed",
        answer([{**found, "metric": {"pod": f"pod-{n}"}} for n, found in enumerate(matrix())]),
    ),
    "range, by promtool": ("GPU-{}", json.dumps(matrix(), indent=2)),
    "range, pasted": ("GPU-{}", f"```json\n// from the dashboard\n{answer(matrix())}\n```\n"),
    "two ranges": ("GPU-{}", answer(matrix("DCGM_FI_DEV_POWER_USAGE", 3, 0.3)) + answer(matrix())),
    "grafana": ("GPU {}", columns('"Time","GPU 0","GPU 1"', "2025-01-01 00:00:{at:02},{}%,{}%")),
    "grafana, with spaces before quotes": (
        "GPU {}",
        columns('"Time", "GPU 0", "GPU 1"', '{epoch}000, "{},0", "{},0"'),
    ),
    "grafana, for Excel": (
        "GPU {}",
        columns('sep=,\r\n"Time","GPU 0","GPU 1"', "{epoch}000,{},{}"),
    ),
    "grafana, with labels": (
        "GPU-{}",
        columns(
            'Time,"DCGM_FI_DEV_GPU_UTIL{UUID=""GPU-0"", gpu=""0""}",'
            '"{__name__=""DCGM_FI_DEV_GPU_UTIL"", UUID=""GPU-1""}"',
            "{epoch}000,{},{}",
        ),
    ),
    "grafana, as rows": (
        "GPU {}",
        rows("Series;Time;Value", '"GPU {gpu}";"2025-01-01T01:00:{at:02}+01:00";{busy}'),
    ),
    "labels as columns": (
        "GPU-{}",
        rows("__name__,UUID,timestamp,value", "DCGM_FI_DEV_GPU_UTIL,GPU-{gpu},{epoch},{busy}"),
    ),
}


@outside_data.needs(outside_data.RECORDINGS)
@pytest.mark.parametrize("name", TRUTH or ["none"])
def test_a_real_recording_gives_its_gpus_and_their_means(diagnose, name):
    if name in REFUSED:
        with pytest.raises(InputError, match=f"{REFUSED[name]}.*record with `nvidia-smi"):
            diagnose(outside_data.RECORDINGS / name)
    else:
        assert (
            means(diagnose(outside_data.RECORDINGS / name)["gpus"])
            == TRUTH[name]["mean_utilisation_percent"]
        )


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_judged_recorded_and_replayed(judged, diagnose, tmp_path, kind):
    name, text = FORMATS[kind]
    expected = {name.format(0): 90, name.format(1): 20}
    assert means(judged(text, "--record", tmp_path / "copy.csv")) == expected
    assert means(diagnose(tmp_path / "copy.csv")["gpus"]) == expected
    assert read_demand(tmp_path / "recording", 4, None, print)[0] == pytest.approx(2.2, abs=0.15)


@pytest.mark.parametrize("kind", ["smi", "dmon", "scrapes", "range", "grafana", "smi, no header"])
def test_the_size_of_a_block_changes_nothing(judged, monkeypatch, kind):
    whole = judged(FORMATS[kind][1])
    monkeypatch.setattr("nodetune.traces.table.BLOCK_CHARS", 333)
    assert judged(FORMATS[kind][1]) == whole


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# gpu   pid  type  sm\n  0  12  C  90\n", "nvidia-smi pmon"),
        ("+---+\n| NVIDIA-SMI 550.54 |\n", "table of plain nvidia-smi"),
        ("======NVSMI LOG======\n", "nvidia-smi -q"),
        (rows("# gpu  pwr  gtemp", "  {gpu}  70  40"), "nvidia-smi dmon, with no GPU utilization"),
        (rows("index, memory.used [MiB]", "{gpu}, 1 MiB"), "no column of GPU utilization"),
        (rows(DMON, DMON_ROW, rounds=ROUNDS[:1]), "dmon, with a single reading"),
        (rows("", STAMP + ", {gpu}, {busy}, 40"), "no header, so nothing tells"),
        (rows("", STAMP + ", 30 %, {busy} %, 40 %"), "no header, so nothing tells"),
        (rows("", STAMP + ", 5 %, {busy} %"), "no header, so nothing tells"),
        (rows("gpu,gpu_util", "{gpu},{ratio}"), "may be a ratio"),
        (columns("Time,GPU 0", "{epoch},0.{}"), "may be a ratio"),
        (columns("Time,GPU 0", "{epoch},{} °C"), "line 2: GPU 0 is '88 °C', which is not a number"),
        (SMI.replace("2025/01/01", "01/02/2025"), "line 2: .* either way round"),
        (SMI.replace("2025/01/01 00:", ""), "line 2: .* not a time"),
        (rows(DMON, DMON_ROW) + rows("# gpu sm mem enc", "{gpu} 9 5 0"), "another recording"),
        (
            rows("time, index, utilization.gpu, fan.speed", "{epoch}, {gpu}, {busy}, 5")
            + rows("time, index, fan.speed, utilization.gpu", "{epoch}, {gpu}, 5, {busy}"),
            "line 82: .* another recording",
        ),
        (columns("Time,GPUTL,GPUTL,POWER", "{epoch},{},{},70"), "two columns gputl"),
        (answer(matrix())[:-40], "not a whole answer"),
        (answer(matrix(None, 0.01)), "may not be percentages"),
        (answer([]), "JSON, with no GPU utilization"),
    ],
    ids=lambda text: text[:30],
)
def test_what_cannot_be_judged_is_named(judged, text, cause):
    with pytest.raises(InputError, match=cause):
        judged(text)


def test_a_grafana_panel_of_another_figure_is_not_taken_for_utilization(judged):
    with pytest.raises(InputError, match="no GPU utilization"):
        judged(columns("Time,GPU 0", "{epoch},{}"), name="GPU Temperature-data-2025-01-01.csv")


def test_grafanas_columns_are_each_a_gpu_even_under_one_title(judged):
    text = columns("Time,DCGM_FI_DEV_GPU_UTIL,DCGM_FI_DEV_GPU_UTIL", "{epoch},{},{}")
    assert [*means(judged(text)).values()] == [90, 20]
    alone = judged(columns("Time,Value", "{epoch},{}"), name="GPU Utilization-data-2025.csv")
    assert means(alone) == {"Value": 90}


def test_a_header_may_be_stamped_like_the_rows_under_it(judged):
    stamp = "2025-01-01 00:00:{0:02}"
    each = f"{stamp}, index, utilization.gpu [%]\n{stamp}, 0, 90 %\n"
    assert means(judged("".join(map(each.format, range(10))))) == {"0": 90}


def test_dmons_gpm_figures_are_in_percent_and_mib(judged):
    found = judged(rows("# gpu  sm  mem  dram  pcirx", "  {gpu}  99  10  85  900"))["0"]
    assert (found["verdict"], "PCIe in 900 MiB/s" in found["evidence"]) == ("memory-bound", True)


def test_what_was_assumed_is_noted(diagnose, tmp_path):
    (tmp_path / "log").write_text(FORMATS["smi, no header"][1])
    assert "column 4 is taken as utilization" in diagnose(tmp_path / "log")["notes"]["recording"]


@pytest.mark.parametrize(
    ("limit_w", "thermal", "verdict"),
    [
        (70, "Not Active", "compute-bound"),
        (60, "Not Active", "clock-limited"),
        (70, "Active", "clock-limited"),
    ],
)
def test_a_gpu_at_the_power_cap_that_it_was_built_for_is_healthy(judged, limit_w, thermal, verdict):
    header = (
        "index, utilization.gpu [%], utilization.memory [%], power.draw [W], power.limit [W], "
        "power.default_limit [W], clocks.current.sm [MHz], clocks.max.sm [MHz], "
        "clocks_throttle_reasons.sw_power_cap, clocks_throttle_reasons.hw_thermal_slowdown"
    )
    row = (
        f"{{gpu}}, 99 %, 40 %, 59.12 W, {limit_w} W, 70.00 W, 900 MHz, 1590 MHz, Active, {thermal}"
    )
    assert judged(rows(header, row))["0"]["verdict"] == verdict


@pytest.mark.parametrize(
    ("titles", "cells", "verdict"),
    [
        ("GPUTL DRAMA", "99 0.850", "memory-bound"),
        ("GPUTL DRAMA DVCCTR", "99 0.300 64", "clock-limited"),
        ("GPUTL DRAMA DVCCTR", "99 0.300 4", "compute-bound"),
        ("GPUTL PCITX PCIRX PCILG PCILW", "30 1000 25000000000 4 16", "pcie-bound"),
        ("GPUTL ECUTL", "0 60", "unknown"),
        ("GPUTL ECUTL", "0 0", "idle"),
    ],
)
def test_dcgms_other_figures_count(judged, titles, cells, verdict):
    assert judged(rows(f"#Entity {titles}", "GPU {gpu} " + cells))["GPU 0"]["verdict"] == verdict


@pytest.mark.parametrize("last_rows", ["", "2025/01/01 00:00:39.001, 1, [GPU is lost]\n"])
def test_a_gpu_whose_rows_end_early_has_stopped(judged, last_rows):
    rounds = [(at, busy[: 1 + (at < 20)]) for at, busy in ROUNDS]
    text = rows("timestamp, index, utilization.gpu", STAMP + ", {gpu}, {busy}", rounds=rounds)
    evidence = judged(text + last_rows)["1"]["evidence"]
    assert evidence.startswith("Its readings stopped after 2025-01-01T00:00:19, 20 s before")
    assert ("as lost" in evidence) == bool(last_rows)


def test_a_spreadsheets_serial_dates_are_days(judged):
    text = "timestamp,utilization.gpu\n" + "".join(f"{45658 + at / 1440},50\n" for at in range(11))
    assert judged(text)["unnamed"]["evidence"].startswith("Over 600 s")


def test_a_name_with_a_separate_accent_is_one_gpu(judged):
    text = rows("gpu,utilization.gpu", "cafe\N{COMBINING ACUTE ACCENT}-{gpu},{busy}")
    assert means(judged(text)) == {"café-0": 90, "café-1": 20}


def test_times_of_day_go_on_past_midnight(judged):
    times = [f"23:59:{second}" for second in range(50, 60)] + [f"00:00:0{n}" for n in range(10)]
    text = "#Time gpu sm\n" + "".join(f"{time} 0 50\n" for time in times)
    assert judged(text)["0"]["evidence"].startswith("Over 19 s it was 50% busy")


def test_a_row_of_units_says_how_times_and_figures_are_read(diagnose, tmp_path):
    body = "".join(f"{at * 500},0.5\n" for at in range(40))
    (tmp_path / "a.csv").write_text(f"time,gpu_util\n(ms),(%)\n{body}")
    (tmp_path / "b.csv").write_text(f"time_ms,gpu_util [%]\n{body}")
    with_a_row, in_the_titles = (diagnose(tmp_path / name)["gpus"] for name in ("a.csv", "b.csv"))
    assert with_a_row == in_the_titles
    assert [*means(with_a_row).values()] == [0.5]
