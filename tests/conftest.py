import contextlib
import functools
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import settings

from tests.command_server import CommandServer
from tests.stand_ins.node import StandInNode
from tests.verify.stand_in_host import StandInHost

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _no_fsync(request, monkeypatch):
    """Only the lab cuts the power, and an apply to a stand-in would sync a hundred times."""
    if not request.node.get_closest_marker("lab"):
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def node(tmp_path):
    return StandInNode(tmp_path / "root")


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
    with contextlib.ExitStack() as servers:

        @functools.cache
        def server(reaches_hosts):
            return servers.enter_context(contextlib.closing(CommandServer(reaches_hosts)))

        def run(*arguments, **options):
            arguments = list(map(str, arguments))
            if options.keys() <= {"cwd"}:
                reaches_hosts = any(a.endswith(".py") or a.startswith("@") for a in arguments)
                return server(reaches_hosts).run(arguments, **options)
            command = [sys.executable, "-m", "nodetune.cli", *arguments]
            return subprocess.run(
                command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options
            )

        yield run
