import signal
import subprocess
import sys

import pytest
from hypothesis import settings

from tests.stand_ins.node import StandInNode

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def node(tmp_path):
    return StandInNode(tmp_path / "root")


@pytest.fixture(scope="session")
def nodetune():
    """The command, in a process of its own: it patches that process with gevent."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "nodetune.cli", *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options
        )

    return run
