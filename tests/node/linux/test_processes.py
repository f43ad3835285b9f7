"""The readers of /proc and of a cgroup's files, on this kernel and on lines that it can write."""

import os
import subprocess
import sys
import time

import pytest

from nodetune.node.linux import cgroup_files, processes
from nodetune.node.linux.interrupts import KernelStat

NAME = "a) R 1 (b"


def test_a_real_process_is_read_whatever_it_calls_itself_and_is_none_once_it_has_ended():
    cpu = max(os.sched_getaffinity(0))
    program = f"""
import os, time
os.sched_setaffinity(0, [{cpu}])
with open("/proc/self/comm", "w") as comm:
    comm.write({NAME!r})
print(time.thread_time_ns(), flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-SIc", program], **pipes) as child:
        folder, ran_ns = f"/proc/{child.pid}", int(child.stdout.readline())
        stat, schedule = processes.stat(folder), processes.schedstat(folder)
        child.communicate(b"\n")
    assert (stat.pid, stat.name, stat.parent, stat.last_cpu) == (child.pid, NAME, os.getpid(), cpu)
    assert not stat.is_kernel_thread
    assert not stat.is_real_time
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - stat.start_ticks / os.sysconf("SC_CLK_TCK")
    assert 0 <= age_s < 600
    assert ran_ns <= schedule.ran_ns < ran_ns + 10**9
    assert processes.stat(folder) is processes.schedstat(folder) is processes.cgroup(folder) is None
    assert processes.is_runnable("/proc/thread-self")
    assert not processes.is_runnable(folder)


@pytest.mark.parametrize(
    ("policy", "is_real_time"), [(0, False), (1, True), (2, True), (5, False), (6, True)]
)
def test_a_deadline_task_is_real_time_too(policy, is_real_time):
    assert processes.parse_stat(f"7 (a) S {'0 ' * 37}{policy} 0\n").is_real_time == is_real_time


@pytest.mark.parametrize(
    ("text", "cgroup"),
    [
        ("0::/a.slice/b:c\n", "/a.slice/b:c"),
        ("0::/a.slice/b.scope (deleted)\n", "/a.slice/b.scope"),
        ("10:cpu,cpuacct:/v1\n0::/v2\n", "/v2"),
        ("10:cpu,cpuacct:/v1\n", None),
    ],
)
def test_only_the_v2_line_names_a_cgroup_and_a_removed_one_keeps_its_name(tmp_path, text, cgroup):
    (tmp_path / "cgroup").write_text(text)
    assert processes.cgroup(str(tmp_path)) == cgroup


def test_a_cgroups_counter_is_a_whole_row_and_unknown_is_not_zero(tmp_path):
    folder = str(tmp_path)
    assert cgroup_files.used_us(folder) is cgroup_files.pressure_us(folder) is None
    (tmp_path / "cpu.stat").write_text("usage_usec 0\nx_throttled_usec 9\nthrottled_usec 4\n")
    (tmp_path / "io.pressure").write_text("some avg10=0.00 total=7\nfull avg10=0.00 total=3\n")
    assert (cgroup_files.used_us(folder), cgroup_files.throttled_us(folder)) == (0, 4)
    assert [cgroup_files.pressure_us(folder, "io", full=full) for full in (False, True)] == [7, 3]


@pytest.mark.parametrize(("text", "cpus"), [("150000 100000\n", 1.5), ("max 100000\n", None)])
def test_a_limit_is_in_cpus(tmp_path, text, cpus):
    (tmp_path / "cpu.max").write_text(text)
    assert cgroup_files.cpu_limit(str(tmp_path)) == cpus


def test_time_is_taken_by_cpu_id_and_a_cpu_that_came_online_has_lost_none():
    second = os.sysconf("SC_CLK_TCK")
    before = KernelStat("cpu  0 0 0 0 0 0 0 0\ncpu8 0 0 0 0 0 0 0 0\nintr 1 0 1\n")
    taken = f"5 5 5 5 5 {second} {second} {3 * second}"
    after = KernelStat(f"cpu  {taken}\ncpu8 {taken}\ncpu9 {taken}\nintr 9 0 9\nctxt 1\n")
    assert list(after.taken_since(before)) == [(8, 2, 3)]
    assert (after.interrupts_s, list(after.irqs_since(before))) == (2, [(1, 8)])
