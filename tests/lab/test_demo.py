"""`nodetune lab demo --keep`, and what it then says to try. The tests are steps, in order."""

import re
import shlex

import pytest


@pytest.fixture(scope="module")
def folder(nodetune, tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("demo"))
    nodetune("lab", "down", cwd=folder)


@pytest.fixture(scope="module")
def shown(nodetune, folder):
    done = nodetune("lab", "demo", "--keep", "--install-packages", cwd=folder)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return done.stdout


def figures(shown, name):
    [row] = (line for line in shown.splitlines() if line.startswith(f"│ {name}"))
    return [cell.strip() for cell in row.split("│")[2:4]]


def test_the_probes_measure_the_untuned_node_and_fail_it(shown):
    untuned = " ".join(shown.partition("$ nodetune apply")[0].split())
    assert not re.search("could not run|: unexpected", untuned)
    for failure in ("ticks/s", "shares CPUs 0-7", "of a contended CPU"):
        assert failure in untuned


def test_the_table_shows_what_tuning_changed(shown):
    before, after = map(float, figures(shown, "Ticks/s"))
    assert after < before / 5
    before, after = figures(shown, "A Guaranteed pod's CPUs")
    assert (before, after != before) == ("0-7", True)
    assert figures(shown, "Failed checks")[1] == "0"


def test_a_second_demo_leaves_the_kept_node_alone(nodetune, folder, shown):
    refused = nodetune("lab", "demo", "--keep", cwd=folder)
    assert (refused.returncode, "already runs" in refused.stderr) == (2, True)
    assert "nohz_full" in nodetune("lab", "ssh", "cat", "/proc/cmdline", cwd=folder).stdout


def test_each_command_that_it_offers_works(nodetune, folder, shown):
    offered = re.findall(r"(?m)^  nodetune (.*)$", shown.partition("Try these")[2])
    assert len(offered) == 6
    for command in offered:
        done = nodetune(*shlex.split(command), cwd=folder)
        assert done.returncode == (3 if "--dry" in command else 0), done.stdout + done.stderr
    assert list(folder.iterdir()) == []
