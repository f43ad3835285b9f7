"""Holds `CpuSpecList` against hwloc, whose logical order slurmd takes. It needs no VM."""

import subprocess

import pytest

from nodetune.fleet import captures
from nodetune.node.linux.machine import read_machine
from nodetune.planning.slurm import abstract_cpus
from tests import outside_data
from tests.lab import debian

CAPTURES = sorted(outside_data.MACHINES.glob("*.tar.gz"))


@pytest.mark.parametrize("capture", CAPTURES, ids=lambda path: path.name)
def test_each_core_has_the_logical_numbers_that_hwloc_gives_it(capture, tmp_path):
    hwloc = debian.unpacked("bookworm", "hwloc-nox", "libhwloc15")
    machine = read_machine(captures.load_machine(capture))
    subprocess.run(["tar", "-xzf", capture, "-C", tmp_path], check=True)
    # slurmd restricts the tree to the performance cores of a hybrid Intel processor.
    most = max(len(core.cpus) for core in machine.cores)
    cores = [core for core in machine.cores if len(core.cpus) == most or not core.efficiency]
    kept = sum(1 << cpu for core in cores for cpu in core.cpus)
    mask = ",".join(f"0x{kept >> shift & 0xFFFFFFFF:08x}" for shift in range(992, -1, -32))
    listed = subprocess.check_output(
        [hwloc / "usr/bin/hwloc-calc", "--restrict", mask, "--po", "--intersect", "pu", "all"],
        env={
            "LD_LIBRARY_PATH": str(next(hwloc.glob("usr/lib/*-linux-gnu"))),
            "HWLOC_FSROOT": str(tmp_path),
            "HWLOC_COMPONENTS": "linux,stop",
        },
        text=True,
    )
    order = [int(cpu) for cpu in listed.split(",")]
    for core in cores:
        assert list(abstract_cpus(machine, core.cpus)) == sorted(map(order.index, core.cpus))
