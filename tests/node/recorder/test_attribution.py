"""Who is blamed, and how losses become episodes."""

import random

import pytest

from nodetune.node.recorder.attribution.causes import NOBODY, Culprit
from nodetune.node.recorder.attribution.episodes import (
    SLICE_S,
    Episode,
    GpuUse,
    Slicer,
    join,
    main_cause,
)
from nodetune.node.recorder.attribution.losses import Reading
from nodetune.node.recorder.attribution.switches import IDLE, Schedule, Switch, Task

VICTIM, A, B = 10, 20, 30
RIVAL = Culprit("neighbour", "jobs/rival", "normal")


def ran_instead(waited_s, **cpus):
    """Each CPU's runs are a start, a thread, and whether the one before it was preempted."""
    schedule = {
        int(cpu[3:]): [
            Switch(at_s, before[1], preempted, tid, tid)
            for before, (at_s, tid, preempted) in zip([(0, 0), *runs], runs, strict=False)
        ]
        for cpu, runs in cpus.items()
    }
    found = Schedule(schedule, 0, 1).ran_instead({VICTIM: waited_s})
    return {task.tid: round(seconds, 6) for task, seconds in found.items() if seconds > 1e-9}


def test_a_preempted_thread_blames_each_task_until_it_runs_again():
    runs = [(0, VICTIM, False), (0.2, A, True), (0.5, B, True), (0.6, VICTIM, True)]
    assert ran_instead(0.4, cpu0=runs) == {A: 0.3, B: 0.1}


def test_the_blame_ends_when_the_thread_runs_on_another_cpu():
    first, second = [(0, VICTIM, False), (0.2, A, True)], [(0, B, False), (0.3, VICTIM, True)]
    assert ran_instead(0.1, cpu0=first, cpu1=second) == {A: 0.1}


def test_what_ran_while_the_thread_slept_is_not_blamed():
    runs = [(0, VICTIM, False), (0.1, A, False), (0.8, B, False), (0.9, VICTIM, True)]
    assert ran_instead(0.1, cpu0=runs) == {B: 0.1}


def test_a_thread_that_never_got_back_blames_the_task_that_still_runs():
    assert ran_instead(1, cpu0=[(-9, VICTIM, False), (-5, A, True)]) == {A: 1}


def test_slow_wake_ups_are_not_blamed_on_a_task_that_ran_briefly():
    runs = [(0, VICTIM, False), (0.1, 0, False), (0.5, A, False), (0.501, VICTIM, False)]
    assert ran_instead(0.3, cpu0=runs) == {A: 0.001, IDLE.tid: 0.299}


@pytest.mark.parametrize("seed", range(20))
def test_the_blame_adds_up_to_the_wait(seed):
    choose = random.Random(seed)
    times = sorted(choose.uniform(-0.2, 1) for _ in range(40))
    tids = [choose.choice([0, VICTIM, A, B]) for _ in range(41)]
    switches = [
        Switch(at_s, left, choose.random() < 0.5, arrived, arrived)
        for at_s, left, arrived in zip(times, tids, tids[1:], strict=False)
        if left != arrived
    ]
    waited_s = choose.random()
    found = Schedule({0: switches}, 0, 1).ran_instead({VICTIM: waited_s})
    assert sum(found.values()) == pytest.approx(waited_s)
    assert found.get(Task(VICTIM, VICTIM), 0) == 0


@pytest.mark.parametrize(
    ("reading", "is_loss"),
    [
        (Reading(1, ran_s=0.5, waited_s=0.5), True),
        (Reading(1, ran_s=0.001, waited_s=0.01), False),
        (Reading(1, ran_s=31, waited_s=1, waits=dict.fromkeys(range(32), 1 / 32)), False),
        (Reading(1, ran_s=31.5, waited_s=0.5, waits={1: 0.5}), True),
        (Reading(1, ran_s=1, interrupts={3: 0.3}), True),
    ],
    ids=["halved", "nearly asleep", "32 threads a little", "one thread of 32", "interrupted"],
)
def test_what_counts_as_a_loss(reading, is_loss):
    assert reading.is_loss is is_loss


def test_a_limit_holds_back_every_thread_although_the_kernel_counts_it_once():
    reading = Reading(1, ran_s=0.2, waited_s=3.8, throttled_s=0.8)
    assert (reading.limit_s, reading.contended_s) == pytest.approx((3.2, 0.6))


def episodes_of(*culprits):
    """One culprit for each second, or None for a quiet one."""
    slicer, slices = Slicer(), {}
    for at_s, culprit in enumerate(culprits):
        if culprit:
            seconds = {culprit: 0.5}
            loss = Episode(
                "jobs/a", "critical", main_cause(seconds), at_s, at_s + 1, 0.5, 0, seconds
            )
            held = slicer.add(loss)
            slices[held.start_s] = held
    assert all(held.end_s - held.start_s <= SLICE_S for held in slices.values())
    return sorted((e.start_s, e.end_s, e.cause, e.lost_s) for e in join(slices.values()))


def test_a_long_loss_is_one_episode_and_a_pause_ends_it():
    found = episodes_of(*[RIVAL] * 200, *[None] * 5, RIVAL, *[None] * 30, RIVAL)
    assert found == [(0, 206, "neighbour", 100.5), (236, 237, "neighbour", 0.5)]


def test_each_cause_has_its_own_episode():
    found = episodes_of(*[RIVAL] * 5, *[Culprit("steal", "the hypervisor")] * 5)
    assert found == [(0, 5, "neighbour", 2.5), (5, 10, "steal", 2.5)]


def test_an_unknown_first_or_last_second_joins_its_episode_and_a_long_one_does_not():
    assert episodes_of(NOBODY, *[RIVAL] * 5, NOBODY) == [(0, 7, "neighbour", 3.5)]
    causes = [cause for _, _, cause, _ in episodes_of(*[RIVAL] * 5, *[NOBODY] * 20)]
    assert causes == ["neighbour", "unknown"]


def test_the_gpus_use_is_a_mean_over_an_episodes_slices():
    slices = [
        Episode("jobs/a", "critical", "io", 0, 60, 9, gpu=GpuUse(20, 90)),
        Episode("jobs/a", "critical", "io", 60, 80, 9, gpu=GpuUse(60, 20)),
    ]
    assert [episode.gpu for episode in join(slices)] == [GpuUse(30, 90)]
