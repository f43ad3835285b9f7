"""`gpu diagnose` against a real Prometheus, which is given an hour of dcgm-exporter's series."""

import json
import subprocess
import threading
import time
import urllib.request
from datetime import UTC, datetime
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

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
                yield f'DCGM_FI_{metric}{{UUID="{uuid}",pod="{pod}"}} {value} {at}000\n'


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Prometheus takes the times in what it scrapes, so one scrape gives it the whole hour."""
    folder = tmp_path_factory.mktemp("prometheus")
    tools.install(folder, "prometheus")
    (folder / "metrics.txt").write_text("".join(history()))
    exporter = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    )
    threading.Thread(target=exporter.serve_forever, daemon=True).start()
    job = {"job_name": "dcgm", "scrape_interval": "5s", "metrics_path": "/metrics.txt"}
    job["static_configs"] = [{"targets": [f"127.0.0.1:{exporter.server_port}"]}]
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [folder / "bin/prometheus", f"--web.listen-address={address}"]
    with exporter, subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: "GPU-a" in fetch(f"http://{address}", "query", f"time={END}"), 90)
            yield f"http://{address}"
        finally:
            server.kill()
            exporter.shutdown()


def fetch(url, kind, span):
    asked = f"{url}/api/v1/{kind}?query=DCGM_FI_DEV_GPU_UTIL&{span}"
    return urllib.request.urlopen(asked).read().decode()


@pytest.fixture
def diagnose(nodetune):
    def run(*arguments):
        """The exit status is 1 where GPU-b is among them, since its readings stop."""
        done = nodetune("gpu", "diagnose", "--json", *arguments)
        gpus = json.loads(done.stdout)["gpus"]
        assert done.returncode == ("GPU-b" in gpus), done.stderr
        return gpus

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


def test_a_saved_answer_is_read(diagnose, url, tmp_path):
    (tmp_path / "range").write_text(
        fetch(url, "query_range", f"start={TIMES[0]}&end={END}&step=60")
    )
    assert means(diagnose(tmp_path / "range")) == {"GPU-a": 98, "GPU-b": 40}
