"""A value on the command line gets the reading that the user meant, or a refusal."""

from pathlib import Path

import click
import pytest

from nodetune.cli.bench.command import bench
from nodetune.cli.cluster.command import replay
from nodetune.cli.status.command import status
from nodetune.cli.verify.command import verify
from nodetune.model.errors import InputError
from nodetune.node.recorder.attribution import question


def parsed(command, *arguments):
    return command.make_context(command.name, list(arguments)).params


@pytest.mark.parametrize(
    ("command", "arguments", "cause"),
    [
        (verify, ["hosts.py", "--html", "--json"], "an option or a file"),
        (verify, ["hosts.py", "--html", "-"], "standard output or a file"),
        (verify, ["--root", ""], "empty"),
        (status, ["hosts.py", "--limit", "gpu[10-12]"], "a range of numbers or one character"),
        (status, ["hosts.py", "--limit", "cpu,gpu-[1:3]"], "a range of numbers or one character"),
        (bench, ["--window", "nan"], "not a number"),
        (bench, ["--request", "nan"], "not a number"),
        (replay, ["trace.csv", "--request-seconds", "nan"], "not a number"),
    ],
)
def test_a_value_with_two_readings_is_refused(command, arguments, cause):
    with pytest.raises(click.BadParameter, match=cause):
        parsed(command, *arguments)


def test_a_pattern_may_have_a_set_of_characters():
    patterns = ("gpu-[1-3]", "gpu-0[12]", "gpu-[a-c]*")
    assert parsed(status, "hosts.py", *(f"--limit={p}" for p in patterns))["limit"] == patterns


def test_a_tilde_that_the_shell_left_is_the_home_folder():
    assert parsed(verify, "hosts.py", "--html=~/report.html")["html"] == Path.home() / "report.html"


def test_a_comma_before_three_digits_of_a_duration_is_refused():
    assert question.parse(None, "1,5h", None, None).seconds == 5400
    with pytest.raises(InputError, match=r"1800 or 1\.800"):
        question.parse(None, "1,800s", None, None)
