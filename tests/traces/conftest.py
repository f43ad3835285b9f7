import json

import pytest
from click.testing import CliRunner

from nodetune.cli.gpu.command import gpu


@pytest.fixture
def diagnose():
    """The document of `gpu diagnose --json`. With no inventory, it can run in this process."""

    def run(*arguments):
        command = ["diagnose", "--json", *map(str, arguments)]
        done = CliRunner().invoke(gpu, command, catch_exceptions=False, standalone_mode=False)
        return json.loads(done.stdout)

    return run


@pytest.fixture
def judged(diagnose, tmp_path):
    """The GPUs of a file with this text."""

    def run(text, *options, name="recording"):
        (tmp_path / name).write_text(text)
        return diagnose(tmp_path / name, *options)["gpus"]

    return run
