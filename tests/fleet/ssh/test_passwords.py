"""Passwords through pyinfra's own connectors, for the commands and for the operations."""

import json
import os
import subprocess
import sys

import pytest

from tests.release.chroot_node import HOST

PASSWORD = "s3cret $x 'y'"
# As sudo(8) says: -S reads a line of standard input, and nothing is read where no password is due.
STAND_IN_SUDO = """#!/bin/sh
printf '%s\\n' "$*" "$(env | grep s3cret)" >> "$0.seen"
due=$(cat "$0.password")
while :; do
    case $1 in
    -S) [ -z "$due" ] || IFS= read -r given ;;
    -A) given=$("$SUDO_ASKPASS") ;;
    -p) shift ;;
    -n) [ -z "$due" ] || { echo "sudo: a password is required" >&2; exit 1; } ;;
    -*) ;;
    *) break ;;
    esac
    shift
done
[ -z "$due" ] || [ "$given" = "$due" ] || { echo "Sorry, try again." >&2; exit 1; }
exec "$@"
"""


@pytest.fixture
def sudo(stock, tmp_path, monkeypatch):
    """Puts the stand-in on the PATH. Returns what it saw in its arguments and its environment."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/sudo").write_text(STAND_IN_SUDO)
    (tmp_path / "bin/sudo").chmod(0o755)
    (tmp_path / "bin/sudo.password").write_text(PASSWORD)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    stock.set_data(_sudo=True, _sudo_password=PASSWORD)
    return (tmp_path / "bin/sudo.seen").read_text


def error_of(done):
    return json.loads(done.stdout)["hosts"][HOST]["error"]


@pytest.mark.parametrize("due", [PASSWORD, ""], ids=["asked for", "not asked for"])
def test_a_command_gets_its_input_and_no_argument_has_the_password(
    stock, sudo, nodetune, tmp_path, due
):
    (tmp_path / "bin/sudo.password").write_text(due)
    assert error_of(nodetune("status", stock.inventory, "--json")) is None
    assert "s3cret" not in sudo()


def test_a_typed_password_goes_the_same_way(stock, sudo):
    stock.set_data(_sudo=True)
    command = [sys.executable, "-m", "nodetune.cli", "status", stock.inventory, "--json"]
    # Without a terminal of its own, getpass reads standard input.
    done = subprocess.run(
        command, input=f"{PASSWORD}\n", capture_output=True, text=True, start_new_session=True
    )
    assert (error_of(done), "s3cret" in sudo()) == (None, False)


@pytest.mark.parametrize(
    ("password", "said"), [("wrong", "sudo refused the password"), ("a\nb", "has a line break")]
)
def test_a_bad_password_is_named(stock, sudo, nodetune, password, said):
    stock.set_data(_sudo=True, _sudo_password=password)
    assert said in error_of(nodetune("status", stock.inventory, "--json"))


def test_an_operation_keeps_the_password_out_of_arguments_and_logs(stock, sudo, deploy):
    done = deploy("operations.tune(profile='tiers-only')", "-y", "-vvv", "--debug")
    assert stock.path("/etc/nodetune/plan.json").exists()
    assert "s3cret" not in sudo() + done.stdout + done.stderr
