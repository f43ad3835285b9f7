"""What interrupts a thread that has an isolated CPU, with the node idle and loaded."""

import pytest

from nodetune.checking.baseline import timer_p99_limit_us

MOST_TICKS_PER_S = 5
MOST_PREEMPTIONS_PER_S = 5
MOST_STOLEN_PERCENT = 1
# The slowest kernels tick 100 times a second.
FEWEST_CONTROL_TICKS_PER_S = 30


@pytest.fixture
def isolated(jitter_probe, irqs_left_alone):
    """The runs on isolated CPUs, with the IRQs of `irqs.leave_alone` set apart."""
    return [
        {
            **run,
            "irqs": [irq for irq in run["irqs"] if irq["irq"] not in irqs_left_alone],
            "left_alone": sum(irq["count"] for irq in run["irqs"] if irq["irq"] in irqs_left_alone),
        }
        for run in _runs(jitter_probe, "isolated")
    ]


@pytest.fixture
def cannot_judge(pytestconfig):
    """Fails the check, unless `--allow-skip jitter` accepts that."""
    return pytest.skip if "jitter" in pytestconfig.getoption("nodetune_allow_skip") else pytest.fail


@pytest.fixture
def alone(isolated, cannot_judge):
    """The runs in which nothing used the CPU that the profile allows there."""
    runs = [run for run in isolated if not _shared(run)]
    if not runs:
        cannot_judge("the jitter probe found pods or exempt host work on every free isolated CPU")
    return runs


@pytest.fixture
def controls(jitter_probe):
    return _runs(jitter_probe, "control")


def test_jitter_probe_sees_the_noisy_control(controls, say):
    """The jitter probe detects the ticks, rival and gaps on a CPU made noisy on purpose.

    Fix: If the probe ran, report this: its other verdicts cannot be trusted.
    """
    for run in controls:
        assert _per_s(run, run["ticks"]) >= FEWEST_CONTROL_TICKS_PER_S, f"{_at(run)}: saw no ticks"
        names = [task["name"] for task in run["tasks"]]
        assert "nodetune-noise" in names, f"{_at(run)}: did not see the noise process"
        assert run["gaps"], f"{_at(run)}: the loop never ran"
        assert run["gaps"]["max_us"] >= 500, f"{_at(run)}: saw no gap from 2 ms bursts of noise"
        assert run["timer"], f"{_at(run)}: the timer never ran"
    say(f"{min(_per_s(run, run['ticks']) for run in controls):.0f} ticks/s or more")


def test_busy_isolated_cpus_take_no_ticks(
    partitioned, not_deferred, alone, controls, expect_none, say
):
    """A busy isolated CPU takes at most 5 timer ticks a second.

    Fix: Move the tasks that it names. If every CPU ticks, look for an unstable TSC in `dmesg`.
    """
    if not partitioned.plan.nohz_full:
        pytest.skip("".join(partitioned.plan.warnings) or "the profile leaves the tick running")
    runs = [run for run in alone if run["cpu"] != partitioned.node.machine.online.first]
    assert runs, "the jitter probe measured no CPU that can stop its tick"
    assert all(run["ticks"] for run in controls), "cannot find timer ticks in /proc/interrupts"
    expect_none(
        f"{_at(run)}: {_per_s(run, run['ticks']):.0f} ticks/s{_beside(run)}"
        for run in runs
        if _per_s(run, run["ticks"]) > MOST_TICKS_PER_S
    )
    say(f"at most {max(_per_s(run, run['ticks']) for run in runs):.1f} ticks/s")


def test_isolated_cpus_take_no_device_interrupts(isolated, unmovable_irqs, expect_none):
    """No device interrupted an isolated CPU, except for a pod's own I/O or irqs.leave_alone.

    Fix: Run `nodetune apply` with the node's profile.
    """
    expect_none(
        f"{_at(run)}: {_per_s(run, irq['count']):.3g} interrupts/s "
        f"from IRQ {irq['irq']}, {irq['name']}"
        for run in isolated
        for irq in run["irqs"]
        # A moved IRQ fires once more where it was. A managed one answers I/O issued on its CPU.
        if irq["count"] > 1 and not (irq["irq"] in unmovable_irqs and run["preemptions_by_pods"])
    )


def test_isolated_cpus_run_no_other_tasks(isolated, controls, expect_none):
    """No host or kernel task ran on an isolated CPU over 5 times a second, or held it.

    Fix: Move the task.
    """
    assert all(run["tasks"] for run in controls), "cannot read which tasks ran from /proc"
    intrusions = [
        f"{_at(run)}: {task['name']} (pid {task['pid']}) "
        f"ran {task['times']} times, for {task['ms']} ms"
        for run in isolated
        for task in run["tasks"]
        # Beside a pod, kernel threads are doing that pod's own work.
        if task["owner"] == "host" or (task["owner"] == "kernel" and not _shared(run))
        if _per_s(run, task["times"]) > MOST_PREEMPTIONS_PER_S or _holds_the_cpu(run, task)
    ]
    starved = [run for run in isolated if not (run["gaps"] or _shared(run))]
    expect_none([*intrusions, *(f"{_at(run)}: the probe never got the CPU" for run in starved)])


def test_isolated_cpus_lose_less_time_than_the_control(
    jitter_probe, alone, controls, cannot_judge, expect_none, say
):
    """An isolated CPU loses at most a fifth as much time as the noisy control.

    Fix: Look for firmware interrupts. In a VM, ask for dedicated CPUs.
    """
    if jitter_probe["emulated"]:
        pytest.skip("times mean nothing under emulation")
    assert any(run["gaps"] for run in controls), "the control's busy loop gave no reading"
    expect_none(f"{_at(run)}: the busy loop gave no reading" for run in alone if not run["gaps"])
    control = min(run["gaps"]["lost_percent"] for run in controls if run["gaps"])
    lost = [(run, run["gaps"]["lost_percent"]) for run in alone]
    if any(run["steal_percent"] > MOST_STOLEN_PERCENT for run, _ in lost):
        cannot_judge(
            f"the hypervisor took up to {max(run['steal_percent'] for run, _ in lost)}% of a CPU"
        )
    expect_none(
        f"{_at(run)}: lost {percent:.1f}% of its time, and the control {control:.1f}%{_beside(run)}"
        for run, percent in lost
        if percent > control / 5
    )
    say(f"at most {max(percent for _, percent in lost):.2f}%, against {control:.0f}%")


def test_latency_is_within_its_limits(partitioned, alone, pytestconfig, expect_none):
    """Timer lateness and busy-loop gaps are within the profile's or the baseline's limits.

    Fix: Compare the plots of --html, and check C-states.
    """
    limits = (partitioned.profile or partitioned.plan.profile).limits
    baseline = pytestconfig.getoption("baseline")
    p99 = limits.timer_p99_us or (baseline and timer_p99_limit_us(baseline))
    named = [
        ("timer", "p99_us", p99),
        ("timer", "max_us", limits.timer_max_us),
        ("gaps", "max_us", limits.gap_max_us),
    ]
    if not any(limit for _, _, limit in named):
        pytest.skip("neither the profile nor a baseline gives limits")
    faults = []
    for run in alone:
        for loop, figure, limit in named:
            if not limit:
                continue
            # A busy loop may see no gap, but a timer that took no sample never ran.
            if not run[loop] or (loop == "timer" and not run[loop]["samples"]):
                faults.append(f"{_at(run)}: the {loop} loop gave no reading{_beside(run)}")
            elif (found := run[loop][figure]) > limit:
                over = f"{loop} {figure[:3]} is {found} µs, over {limit} µs"
                faults.append(f"{_at(run)}: {over}{_beside(run)}")
    expect_none(faults)


def _runs(jitter_probe, role):
    runs = [run for run in jitter_probe["runs"] if run["role"] == role]
    assert runs, f"the jitter probe measured no {role} CPU"
    return runs


def _at(run):
    return f"CPU {run['cpu']} ({run['condition']})"


def _per_s(run, count):
    return count / run["seconds"]


def _holds_the_cpu(run, task):
    return _per_s(run, task["ms"]) > 250


def _shared(run):
    """Whether pods, unconfined units or IRQs that are left alone were at work on the CPU."""
    tenants = [task for task in run["tasks"] if task["owner"] in ("pod", "unconfined")]
    interruptions = run["preemptions_by_pods"] + run["left_alone"]
    return any(_holds_the_cpu(run, task) for task in tenants) or _per_s(run, interruptions) > 1


def _beside(run):
    names = [task["name"] for task in run["tasks"][:3]]
    return f", beside {', '.join(names)}" if names else ""
