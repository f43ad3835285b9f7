import json

import pytest

from nodetune.fleet.captures import load_machine
from nodetune.model.cpuset import CpuSet
from nodetune.model.example import example_snapshot
from nodetune.model.profile import Profile
from nodetune.node.linux.machine import read_machine
from nodetune.planning.planner import make_plan
from tests import outside_data
from tests.planning.invariants import assert_valid_default

TRUTH = (
    json.loads((outside_data.MACHINES / "truth.json").read_text())
    if outside_data.MACHINES.exists()
    else {}
)
NODE = "/sys/devices/system/node"
GPU = "/sys/bus/pci/devices/0000:10:00.0"


@pytest.mark.skipif(not TRUTH, reason="there are no captured machines beside this checkout")
@pytest.mark.parametrize("name", TRUTH or ["none"])
def test_captured_machines_read_as_they_are_and_get_a_valid_plan(name):
    truth = TRUTH[name]
    machine = read_machine(load_machine(outside_data.MACHINES / truth["archive"]))
    assert str(machine.online) == truth["online"]
    assert [list(core.cpus) for core in machine.cores] == sorted(truth["cores"])
    assert len({core.socket for core in machine.cores}) == truth["sockets"]
    assert {str(n): str(cpus) for n, cpus in machine.numa_nodes.items()} == truth["numa_nodes"]
    assert [(gpu.pci, str(gpu.cpus)) for gpu in machine.gpus] == [
        (gpu["pci"], gpu["local_cpulist"]) for gpu in truth["gpus"]
    ]
    for gpu, true in zip(machine.gpus, truth["gpus"], strict=True):
        assert gpu.numa_node == max(0, true.get("nearest_cpu_node", true["numa_node"]))
    assert_valid_default(machine, make_plan(machine, Profile()))


def test_odd_spellings_read_as_the_clean_ones():
    assert CpuSet.parse("      (null)\n") == CpuSet()
    snapshot = example_snapshot(2, 2, 0)
    snapshot.files[f"{NODE}/node0/cpulist"] += "\n\0"
    del snapshot.files[f"{NODE}/node1/cpulist"]
    snapshot.files[f"{NODE}/node1/cpumap"] = "00000000,000000cc\n"
    assert read_machine(snapshot) == read_machine(example_snapshot(2, 2, 0))


@pytest.mark.parametrize(
    ("sockets", "local", "numa_node", "cpus"),
    [
        (1, None, 0, "0-3"),
        (2, "2-3,6-7", 1, "2-3,6-7"),
        (2, "0-7", None, "0-7"),
        (2, None, None, "0-7"),
    ],
)
def test_a_gpu_without_a_numa_node_is_never_put_on_node_0(sockets, local, numa_node, cpus):
    snapshot = example_snapshot(sockets, 2, sockets)
    snapshot.files[f"{GPU}/numa_node"] = "-1"
    if local:
        snapshot.files[f"{GPU}/local_cpulist"] = local
    gpu = read_machine(snapshot).gpus[0]
    assert (gpu.numa_node, str(gpu.cpus)) == (numa_node, cpus)
