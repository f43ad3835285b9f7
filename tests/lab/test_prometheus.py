"""`gpu diagnose` against a real Prometheus, which is given an hour of dcgm-exporter's series."""

import json
import subprocess
import time
import urllib.request
from datetime import UTC, datetime

import pytest

from nodetune.lab import tools
from tests.lab.control_plane import eventually, free_ports

pytestmark = pytest.mark.lab
END = int(time.time()) - 600
TIMES = range(END - 3600 + 15, END, 30)
UNTIL = f"--until={datetime.fromtimestamp(END, UTC).isoformat()}"


def history():
    """GPU-a is memory-bound, under two pods in turn. GPU-b goes silent halfway."""
    for metric, of_a, of_b in (("DEV_GPU_UTIL", 98, 40), ("PROF_DRAM_ACTIVE", 0.85, 0.1)):
        for uuid, pod, value, times in (
            ("GPU-a", "first", of_a, TIMES[:30]),
            ("GPU-a", "second", of_a, TIMES[30:]),
            ("GPU-b", "other", of_b, TIMES[:60]),
        ):
            for at in times:
                yield f'DCGM_FI_{metric}{{UUID="{uuid}",Hostname="n",pod="{pod}"}} {value} {at}\n'
    yield "# EOF\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    tools.install(folder, "prometheus")
    (folder / "history").write_text("".join(history()))
    (folder / "prometheus.yml").touch()
    backfill = "tsdb create-blocks-from openmetrics history data"
    tools.run(folder / "bin/promtool", *backfill.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def url(folder):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [folder / "bin/prometheus", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: urllib.request.urlopen(f"http://{address}/-/ready"), 60)
            yield f"http://{address}"
        finally:
            server.kill()


@pytest.fixture
def diagnose(nodetune):
    def run(*arguments):
        done = nodetune("gpu", "diagnose", "--json", *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["gpus"]

    return run


def means(gpus):
    return {name: gpu["mean_busy_percent"] for name, gpu in gpus.items()}


def test_a_range_is_judged(diagnose, url):
    gpus = diagnose("--prometheus", url, UNTIL)
    assert means(gpus) == {"GPU-a": 98, "GPU-b": 40}
    assert (gpus["GPU-a"]["verdict"], gpus["GPU-a"]["episodes"]) == ("memory-bound", [])
    assert gpus["GPU-a"]["evidence"].startswith("Over 3570 s")
    assert gpus["GPU-b"]["evidence"].startswith("Its readings stopped")


@pytest.mark.parametrize("option", ["--window=900", '--selector=pod="second"'])
def test_a_window_or_a_selector_narrows_it(diagnose, url, option):
    assert means(diagnose("--prometheus", url, UNTIL, option)) == {"GPU-a": 98}


@pytest.mark.parametrize(
    ("option", "cause"), [("--window=60", "no series"), ("--selector=pod=", "parse error")]
)
def test_an_empty_range_and_a_refused_query_are_explained(nodetune, url, option, cause):
    done = nodetune("gpu", "diagnose", "--prometheus", url, option)
    assert (done.returncode, cause in done.stderr) == (1, True)


def test_what_prometheus_and_promtool_export_is_read(diagnose, url, folder, tmp_path):
    asked = f"query=DCGM_FI_DEV_GPU_UTIL&start={TIMES[0]}&end={END}&step=60"
    span = f"--start={TIMES[0]}", f"--end={END}", "--step=1m", url, "DCGM_FI_DEV_GPU_UTIL"
    promtool = folder / "bin/promtool"
    for text in (
        urllib.request.urlopen(f"{url}/api/v1/query_range?{asked}").read().decode(),
        tools.run(promtool, "query", "range", "--format=json", *span),
        tools.run(promtool, "tsdb", "dump", folder / "data"),
    ):
        (tmp_path / "export").write_text(text)
        assert means(diagnose(tmp_path / "export")) == {"GPU-a": 98, "GPU-b": 40}
