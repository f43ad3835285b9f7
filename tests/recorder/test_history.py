"""The history keeps its promises, and a time that it lacks never reads as quiet."""

import os
import resource
import shutil
import sqlite3
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from nodetune.attribution import Culprit
from nodetune.attribution.episodes import Episode, GpuUse
from nodetune.attribution.text import gaps, seconds
from nodetune.errors import LaterFormat, NodetuneError
from nodetune.model import paths
from nodetune.model.gpu import Sample
from nodetune.model.profile import Profile
from nodetune.node.recorder import history as history_module
from nodetune.node.recorder.backlog import Backlog
from nodetune.node.recorder.history import KEPT_S, NODE, History, Span
from nodetune.node.recorder.recall import recall
from nodetune.node.recorder.recorder import Tick
from nodetune.node.recorder.service import RecorderService
from nodetune.node.recorder.status_file import RecorderStatus

NOW = round(time.time())


@pytest.fixture
def root(tmp_path):
    for folder in (paths.RECORDER_FOLDER, os.path.dirname(paths.RECORDER_STATUS)):
        os.makedirs(f"{tmp_path}{folder}")
    return str(tmp_path)


def loss(start_s, pod="jobs/a", length_s=60):
    culprits = {Culprit("neighbour", "jobs/b", "normal"): length_s / 2}
    return Episode(
        pod, "critical", "neighbour", start_s, start_s + length_s, length_s / 2, 0, culprits
    )


def test_a_question_about_a_part_of_an_episode_gets_that_parts_figures(root):
    start_s = NOW - 7200
    slices = [loss(start_s + 60 * minute) for minute in range(60)]
    History(root).save(slices, [Span(NODE, start_s, NOW)], NOW)
    [whole] = recall(None, 86400, None, root)["episodes"]
    [part] = recall(None, 599, start_s + 1199, root)["episodes"]
    assert (whole["lost_s"], part["lost_s"]) == (1800, 300)
    assert whole["culprits"][0].items() >= {"name": "jobs/b", "share": 1}.items()


def test_a_pod_is_covered_only_while_it_was_followed(root):
    History(root).save([], [Span(NODE, NOW - 900, NOW), Span("jobs/a", NOW - 300, NOW - 200)], NOW)
    [covered] = recall("jobs/a", 3600, NOW - 1, root)["covered"]
    assert [*map(seconds, covered)] == [NOW - 300, NOW - 200]
    assert recall("jobs/other", 3600, NOW - 1, root)["covered"] == []


def test_a_node_with_no_history_is_watched_unless_the_time_has_passed(root):
    assert recall(None, 3600, None, root) is None
    found = recall(None, 3600, NOW - 7200, root)
    assert (found["covered"], "not tuned" in found["notes"][0]) == ([], True)
    assert os.listdir(root + paths.RECORDER_FOLDER) == []


def test_a_week_is_kept_and_what_is_dropped_no_longer_counts_as_recorded(root):
    old, recent = loss(NOW - KEPT_S - 600), loss(NOW - KEPT_S + 600)
    History(root).save([old, recent], [Span(NODE, old.start_s - 60, NOW)], NOW)
    found = recall(None, 2 * KEPT_S, None, root)
    assert [seconds(episode["start"]) for episode in found["episodes"]] == [recent.start_s]
    assert seconds(found["covered"][0][0]) == old.end_s


def test_the_oldest_episodes_make_room_when_the_file_is_at_its_limit(root, monkeypatch):
    monkeypatch.setattr(history_module, "MOST_BYTES", 500_000)
    start_s = NOW - 20 * 500 * 60
    for batch in range(20):
        slices = [loss(start_s + 60 * (500 * batch + minute)) for minute in range(500)]
        History(root).save(slices, [Span(NODE, start_s, slices[-1].end_s)], slices[-1].end_s)
    assert os.path.getsize(root + paths.HISTORY) < 650_000
    found = recall(None, KEPT_S, None, root)
    [episode], [covered] = found["episodes"], found["covered"]
    assert [episode["start"], episode["end"]] == covered
    assert seconds(covered[0]) > start_s


def test_a_step_of_the_clock_leaves_a_gap():
    backlog = Backlog()
    for start_s in (100, 101, 5000, 5001):
        backlog.add(Tick(start_s, start_s + 1, [], {}, []))
    assert backlog.spans == [Span(NODE, 100, 102), Span(NODE, 5000, 5002)]


def test_an_episode_gets_the_use_of_its_own_pods_gpus():
    def gpu(name, busy):
        pod = {"uid": name, "namespace": "jobs", "name": name, "container": "", "tier": None}
        samples = [Sample(at_s, busy if at_s > 100 else 95) for at_s in range(40, 120)]
        return {"uuid": name, "pods": [{**pod, "since_s": 0}], "samples": samples}

    backlog = Backlog()
    backlog.add(Tick(100, 110, [], {}, [loss(100, "jobs/a", 10), loss(100, "jobs/no-gpu", 10)]))
    backlog.add_gpu_use({"columns": Sample._fields, "gpus": [gpu("a", 30), gpu("b", 70)]})
    assert [held.gpu for held in backlog.slices] == [GpuUse(30, 95), None]


def record(service):
    time.sleep(1.1)
    service.record()
    service.save()


def test_what_cannot_be_written_is_kept_until_it_can(root):
    service = RecorderService(Profile(), root)
    record(service)
    saved = recall(None, 60, None, root)["covered"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        record(service)
        record(service)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    found = recall(None, 60, None, root)
    assert (found["covered"], "not being saved" in found["notes"][0]) == (saved, True)
    service.save()
    found = recall(None, 60, None, root)
    [(start, end)] = found["covered"]
    assert (start, end > saved[0][1], found["notes"]) == (saved[0][0], True, [])


def test_a_damaged_history_is_named_and_kept_and_its_time_is_not_recorded(root):
    service = RecorderService(Profile(), root)
    for _ in range(3):
        record(service)
    Path(root + paths.HISTORY).write_text("no database" * 999)
    with pytest.raises(NodetuneError, match=r"history\.sqlite is damaged"):
        recall(None, 60, None, root)
    damaged_s = time.time()
    service.save()
    record(service)
    found = recall(None, 60, None, root)
    assert gaps(found)[0][1] >= damaged_s - 1
    assert "earlier history was damaged" in found["notes"][0]
    assert Path(f"{root}{paths.HISTORY}.damaged").read_text().startswith("no database")


def test_a_later_releases_history_is_refused_and_left_alone(root):
    database = sqlite3.connect(root + paths.HISTORY)
    database.execute("PRAGMA user_version = 999")
    database.close()
    before = Path(root + paths.HISTORY).read_bytes()
    record(RecorderService(Profile(), root))
    with pytest.raises(LaterFormat, match="999"):
        recall(None, 60, None, root)
    assert Path(root + paths.HISTORY).read_bytes() == before


def test_a_python_without_sqlite_says_so(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlite3", None)
    record(RecorderService(Profile(), root))
    assert "no sqlite3" in RecorderStatus.read(root).save_error


def test_a_history_of_version_1_reads_whole(root):
    shutil.copy(Path(__file__).parents[1] / "formats/v1/history.sqlite", root + paths.HISTORY)
    [held], [span] = History(root).read(0, 2000, "jobs/a")
    assert (held, span) == (replace(loss(1000), gpu=GpuUse(30, 95)), Span("jobs/a", 900, 1100))
