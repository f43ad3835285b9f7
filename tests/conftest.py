import contextlib
import functools
import gc
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import settings

from tests import forks
from tests.release.conftest import stock as stock
from tests.stand_ins import bytecode_cache
from tests.stand_ins.cuda import StandInDriver
from tests.stand_ins.node import StandInNode
from tests.verify.stand_in_host import StandInHost

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all the modules and tests


@pytest.fixture(autouse=True)
def _no_fsync(request, monkeypatch):
    """Only the lab cuts the power, and an apply to a stand-in would sync a hundred times."""
    if not request.node.get_closest_marker("lab"):
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def _chroot_nodes_compile_once(request, tmp_path_factory):
    """It is not a part of the fixture `stock`, because tests/release is never edited."""
    with contextlib.ExitStack() as stack:
        if "stock" in request.fixturenames:
            kept = tmp_path_factory.getbasetemp() / "bytecode"
            stack.enter_context(bytecode_cache.shared(request.getfixturevalue("stock"), kept))
        yield


@pytest.fixture
def node(tmp_path):
    return StandInNode(tmp_path / "root")


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """The stand-in for NVIDIA's driver. Each GPU that gets a context leaves `touched-N` there."""
    monkeypatch.setenv("STAND_IN_TOUCHED", str(tmp_path / "gpus"))
    return StandInDriver(tmp_path / "gpus")


@pytest.fixture(scope="session")
def saved_node(tmp_path_factory):
    """Gives the stand-in node that a function has prepared. It is shared: only copy it."""

    @functools.cache
    def saved(prepare):
        prepared = StandInNode(tmp_path_factory.mktemp("saved") / "root")
        prepare(prepared)
        return prepared

    return saved


@pytest.fixture
def host(node, saved_node):
    """The connection to `node`, which is tuned with the defaults."""
    node.copy_from(saved_node(StandInHost.tuned))
    return StandInHost(node)


@pytest.fixture(scope="session")
def nodetune():
    """The command, in a process of its own: it patches that process with gevent."""

    def run(*arguments, **options):
        command = ["-m", "nodetune.cli", *map(str, arguments)]
        if options.keys() <= {"cwd"}:
            reaches_hosts = any(word.endswith(".py") or word.startswith("@") for word in command)
            return forks.python(*command, patched=reaches_hosts, **options)
        pipes = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL}
        return subprocess.run([sys.executable, *command], **pipes, **options)

    return run
