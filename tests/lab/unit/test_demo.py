"""The parts of `nodetune lab demo` that need no VM."""

import fcntl
import shutil
import subprocess

import pytest

from nodetune.cli.lab import figure_table
from nodetune.cli.terminal import console
from nodetune.files.resources import PACKAGE
from nodetune.lab import demo, tools
from nodetune.model.errors import NodetuneError


@pytest.fixture
def apt_lock(tmp_path, monkeypatch):
    """The held lock of a real apt that has no sources, and whose root is a temporary folder."""
    if not shutil.which("apt-get"):
        pytest.skip("there is no apt-get")
    for folder in ("var/lib/apt/lists/partial", "var/cache/apt", "etc/apt/apt.conf.d"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "status").touch()
    (tmp_path / "apt.conf").write_text(f'Dir "{tmp_path}"; Dir::State::status "{tmp_path}/status";')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setattr(tools, "_SUDO", ())
    monkeypatch.setattr(tools, "_APT_RETRY_S", 0.05)
    with (tmp_path / "var/lib/apt/lists/lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        yield lock


def test_apt_is_tried_again_until_its_lock_is_free(apt_lock):
    said = []
    tools.apt_get(lambda line: (said.append(line), apt_lock.close()), "update")
    [line] = said
    assert "waiting for another program to release apt's lock" in line


def test_a_lock_that_is_never_released_is_named(apt_lock, monkeypatch):
    monkeypatch.setattr(tools, "_APT_TIMEOUT_S", 0.2)
    with pytest.raises(NodetuneError, match="Could not get lock"):
        tools.apt_get(print, "update")


def test_any_other_failure_of_apt_is_not_waited_out(apt_lock):
    with pytest.raises(NodetuneError, match="Invalid operation"):
        tools.apt_get(pytest.fail, "no-such-operation")


def verified(ticks, cpuset, usage):
    run = {"role": "isolated", "ticks": ticks, "seconds": 2, "irqs": []}
    stat = {"usage_usec": usage, "nr_throttled": 0}
    pod = {"cpuset": cpuset, "pod": stat, "container": stat}
    pods = dict.fromkeys(("guaranteed", "critical", "batch"), pod)
    return {"checks": [], "measurements": {"jitter": {"runs": [run]}, "pods": {"pods": pods}}}


def rows(capsys, before, after):
    console().print(figure_table(demo.comparison(before, after)))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    cells = [[cell.strip() for cell in line.split("│")[1:-1]] for line in lines if "│" in line]
    return {name: figures for name, *figures in cells}


def test_the_comparison_has_both_figures_of_each_row(capsys):
    shown = rows(capsys, verified(500, "0-7", 9), verified(2, "2-3", 9))
    assert shown["Ticks/s on a busy isolated CPU"] == ["250.0", "1.0"]
    assert shown["A Guaranteed pod's CPUs"] == ["0-7", "2-3"]
    assert len(shown) == 6


def test_a_row_that_lacks_a_figure_is_dropped(capsys):
    before = verified(500, "", 0)
    del before["measurements"]["jitter"]
    assert list(rows(capsys, before, verified(2, "2-3", 9))) == [
        "Failed checks",
        "A Guaranteed pod's throttled periods",
    ]


def commands_of_make(folder, target):
    """Return what make would run in a fresh clone, whose PATH has only the folder's `bin`."""
    shutil.copy(PACKAGE.parents[1] / "Makefile", folder)
    (folder / "pyproject.toml").touch()
    command = [shutil.which("make") or pytest.skip("there is no make"), "--dry-run", target]
    return subprocess.check_output(command, cwd=folder, env={"PATH": f"{folder}/bin"}, text=True)


def test_make_demo_runs_the_nodetune_that_is_installed(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nodetune").touch(0o755)
    assert commands_of_make(tmp_path, "demo") == "nodetune lab demo --install-packages\n"


def test_make_demo_installs_only_what_the_lab_needs_where_nothing_is(tmp_path):
    commands = commands_of_make(tmp_path, "demo")
    assert "'.[lab]'" in commands
    assert commands.endswith(".venv/bin/nodetune lab demo --install-packages\n")
    assert "'.[lab,dev]'" in commands_of_make(tmp_path, "test")
