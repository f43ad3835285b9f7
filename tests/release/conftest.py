import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack

import pytest

from tests.release.chroot_node import HOST, RELEASE, UNSHARE, ChrootNode


class Internals:
    """The only way from these tests to nodetune's internals. Edit it when those move."""

    @staticmethod
    def knob_names():
        from nodetune.node.apply.scheduling import TUNING_ORDER

        return {knob.name for knob in TUNING_ORDER}

    @staticmethod
    def timer_limit_us(baseline):
        from nodetune.checking.baseline import timer_p99_limit_us

        return timer_p99_limit_us(baseline)

    @staticmethod
    def load_gpu_driver(node):
        from tests.stand_ins.nvml import StandInGpus

        StandInGpus(node.root).load_driver({})

    @staticmethod
    def bench(*options):
        """Runs `nodetune bench` with no cgroups, and 100 for every measurement."""
        script = """
from unittest import mock
from nodetune.cli import main
with mock.patch("nodetune.node.bench.tier_benchmark.Arena") as arena:
    arena().__enter__().cpus = [0, 1]
    arena().__enter__().run.return_value = {"figure": 100.0, "batch_cpus": 1.0}
    main()
"""
        command = [sys.executable, "-c", script, "bench", *options]
        return subprocess.check_output(command, text=True)


@pytest.fixture
def internals():
    return Internals


@pytest.fixture
def stock(tmp_path):
    """A node that was never tuned."""
    if not shutil.which("unshare") or subprocess.call([*UNSHARE.split(), "true"]):
        pytest.skip("this user may not create namespaces")
    return ChrootNode(tmp_path)


@pytest.fixture
def tuned(stock):
    """That node as the release left it. `before` holds its files from before."""
    stock.before = stock.persistent_files()
    stock.restore(json.loads((RELEASE / "tuned-node.json").read_text()))
    return stock


@pytest.fixture
def document(nodetune):
    """Runs a command with --json, and returns what it printed."""

    def run(*arguments, expect=0):
        done = nodetune(*arguments, "--json")
        assert done.returncode == expect, done.stdout + done.stderr
        printed = json.loads(done.stdout)
        assert printed["version"] == 1
        return printed

    return run


@pytest.fixture
def host_result(document):
    return lambda *arguments, expect=0: document(*arguments, expect=expect)["hosts"][HOST]


@pytest.fixture
def free_port():
    given = set()

    def find():
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        if port in given:
            return find()
        given.add(port)
        return port

    return find


@pytest.fixture
def start():
    """Starts a process that ends with the test."""
    with ExitStack() as stack:
        yield lambda command: stack.callback(stack.enter_context(subprocess.Popen(command)).kill)


@pytest.fixture
def fetch():
    """Asks a loopback port until it answers with the awaited text. With a body, it posts."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(port, path, body=None, awaited=""):
        data = body and json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} if body else {}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
        for _ in range(300):
            try:
                if awaited in (text := opener.open(request, timeout=30).read().decode()):
                    return text
            except OSError as error:
                text = str(error)
            time.sleep(0.1)
        pytest.fail(f"{path} answered: {text}")

    return ask
