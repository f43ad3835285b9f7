"""Each part of the fleet's benchmark checks what its command prints, so it runs here too."""

import pytest

from benchmarks.fleet import PARTS
from benchmarks.mock_hosts import add_nodes
from tests.stand_ins.fleet import StandInFleet


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with StandInFleet(tmp_path_factory.mktemp("fleet")) as started:
        add_nodes(started)
        yield started


@pytest.mark.parametrize("name", PARTS)
def test_each_part_runs_on_a_few_hosts(fleet, name, capsys):
    PARTS[name](fleet, hosts=2, timeout=1)
    assert ", 2 hosts" in capsys.readouterr().out
