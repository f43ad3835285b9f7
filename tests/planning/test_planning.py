from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import InputError
from nodetune.model.example import example_snapshot
from nodetune.model.machine import Core, Device, Irq, Machine
from nodetune.model.plan import Plan
from nodetune.model.profile import Cpus, Profile, Tiers
from nodetune.node.linux.machine import read_machine
from nodetune.planning import advice
from nodetune.planning.planner import make_plan
from tests.planning.invariants import assert_valid_default

CPU = "/sys/devices/system/cpu"


def plan(machine, **cpus):
    return make_plan(machine, Profile(Cpus(**cpus)))


def with_irqs(machine, count):
    return replace(machine, irqs=tuple(Irq(number, "", number % 2) for number in range(count)))


@st.composite
def machines(draw, io=True):
    nodes, per_node = draw(st.integers(1, 8)), draw(st.integers(2, 24))
    threads, gap = draw(st.sampled_from([1, 2, 4])), draw(st.sampled_from([0, 3]))
    count = nodes * per_node
    cores = tuple(
        Core(
            CpuSet.of(gap + i + t * (count + gap) for t in range(threads)),
            0,
            i % nodes,
            CpuSet(),
            False,
        )
        for i in range(count)
    )
    cpus_of = {
        n: CpuSet.union(core.cpus for core in cores if core.numa_node == n) for n in range(nodes)
    }
    placed = [("gpu", node) for node in range(nodes)] * draw(st.integers(0, 2))
    if io:
        placed += draw(
            st.lists(
                st.tuples(st.sampled_from(["gpu", "nvme", "fast-nic"]), st.integers(0, nodes - 1))
            )
        )
    devices = tuple(
        Device(str(i), kind, node, cpus_of[node]) for i, (kind, node) in enumerate(placed)
    )
    machine = Machine(CpuSet.union(cpus_of.values()), cores, cpus_of, devices, ())
    return with_irqs(machine, draw(st.integers(0, 3000)) if io else 0)


@given(machines())
def test_every_default_plan_is_valid_and_is_stored_whole(machine):
    planned = plan(machine)
    assert_valid_default(machine, planned)
    assert Plan.load(planned.dump()) == planned
    short_of_vectors = 200 * len(planned.housekeeping) < len(machine.irqs)
    assert short_of_vectors == any("vectors" in w for w in advice.warnings(machine, planned))


@given(machines(io=False))
def test_with_nothing_more_to_serve_it_takes_4_percent_evenly(machine):
    housekeeping = plan(machine).housekeeping
    taken = [core.numa_node for core in machine.cores if core.cpus <= housekeeping]
    assert len(taken) == max(1, round(0.04 * len(machine.cores)))
    per_node = [taken.count(node) for node in machine.numa_nodes]
    assert max(per_node) - min(per_node) <= 1


@given(machines(), st.data())
def test_a_number_of_cores_is_met_exactly(machine, data):
    asked = data.draw(st.integers(1, len(machine.cores) - 1))
    housekeeping = plan(machine, housekeeping_cores=asked).housekeeping
    assert len(housekeeping) == asked * len(machine.cores[0].cpus)


def test_cores_come_from_a_node_without_gpus_first():
    machine = read_machine(example_snapshot())
    machine = replace(machine, devices=tuple(gpu for gpu in machine.gpus if gpu.numa_node == 0))
    assert str(plan(machine).housekeeping) == "0,48-50,96,144-146"


def test_a_node_with_a_fast_nic_gets_a_core_beyond_the_4_percent():
    assert str(plan(read_machine(example_snapshot(2, 10, 0))).housekeeping) == "0,10,20,30"


def test_cpus_are_never_a_range_of_their_count():
    snapshot = example_snapshot(1, 18, 0)
    snapshot.files = {k: v for k, v in snapshot.files.items() if "siblings" not in k}
    snapshot.files[f"{CPU}/online"] = "0-11,24-35"
    assert str(plan(read_machine(snapshot), housekeeping="28-35").isolated) == "0-11,24-27"


@pytest.mark.parametrize(
    ("cpus", "cause"),
    [
        ({"housekeeping": "0-1"}, "splits a core; use 0-1,96-97"),
        ({"housekeeping": "190-200"}, "not online: 192-200"),
        ({"housekeeping": "0-N"}, "leaves no core"),
        ({"housekeeping_cores": 96}, "at most 95"),
    ],
    ids=["case_3", "offline", "all", "too many"],
)
def test_what_cannot_be_planned_is_refused_with_the_fix(cpus, cause):
    with pytest.raises(InputError, match=cause):
        plan(read_machine(example_snapshot()), **cpus)


def test_cores_of_unlike_sizes_are_whole_and_efficiency_cores_go_first():
    snapshot = example_snapshot(1, 6, 0)
    for cpu in range(12):
        siblings = f"{cpu & ~1}-{cpu | 1}" if cpu < 8 else str(cpu)
        snapshot.files[f"{CPU}/cpu{cpu}/topology/thread_siblings_list"] = siblings
        snapshot.files[f"{CPU}/cpu{cpu}/cpufreq/cpuinfo_max_freq"] = "5000" if cpu < 8 else "3900"
    assert str(plan(read_machine(snapshot), housekeeping_cores=3).housekeeping) == "0-1,8-9"


def test_cpuless_numa_nodes_turn_the_topology_manager_off_with_a_warning():
    snapshot = example_snapshot()
    assert advice.wants_topology_manager(read_machine(snapshot))
    snapshot.files |= {f"/sys/devices/system/node/node{n}/cpulist": "\n" for n in range(2, 34)}
    machine = read_machine(snapshot)
    assert str(plan(machine).housekeeping) == "0-1,48-49,96-97,144-145"
    assert not advice.wants_topology_manager(machine)
    assert "Topology Manager is left off" in advice.warnings(machine, plan(machine))[0]


def test_the_default_has_vectors_for_every_irq_and_a_smaller_choice_is_warned():
    machine = with_irqs(read_machine(example_snapshot(2, 28, 0)), 1800)
    assert len(plan(machine).housekeeping) == 10
    assert advice.warnings(machine, plan(machine)) == []
    assert "1800 IRQs need" in advice.warnings(machine, plan(machine, housekeeping="0,56"))[0]


def test_a_plan_stands_through_new_irqs_but_not_new_hardware():
    machine = read_machine(example_snapshot())
    standing = plan(machine)
    assert make_plan(with_irqs(machine, 4000), Profile(), standing) == standing
    smaller = read_machine(example_snapshot(1, 8, 0))
    assert make_plan(smaller, Profile(), standing) == plan(smaller)


def test_placement_reserves_a_core_near_each_gpu_and_warns_where_there_is_none():
    machine = read_machine(example_snapshot(2, 8, 2))
    machine = replace(machine, devices=tuple(machine.gpus))
    profile = Profile(tiers=Tiers(placement="gpu-local"))
    assert str(plan(machine).housekeeping) == "0,16"
    placing = make_plan(machine, profile)
    assert (str(placing.housekeeping), advice.warnings(machine, placing)) == ("0,8,16,24", [])
    (warning,) = advice.warnings(machine, make_plan(machine, profile, stored=plan(machine)))
    assert "GPU 0001:10:00.0 has no housekeeping CPU near it" in warning
