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

from nodetune.model import paths
from nodetune.model.errors import LaterFormat, NodetuneError
from nodetune.model.gpu import Sample
from nodetune.model.profile import Profile
from nodetune.node.metrics.recorder_status import RecorderStatus
from nodetune.node.recorder import history as history_module
from nodetune.node.recorder.attribution.causes import Culprit
from nodetune.node.recorder.attribution.episodes import Episode, GpuUse
from nodetune.node.recorder.attribution.text import gaps, seconds
from nodetune.node.recorder.backlog import Backlog
from nodetune.node.recorder.history import NODE, History, Span
from nodetune.node.recorder.recall import recall
from nodetune.node.recorder.recorder import Tick
from nodetune.node.recorder.service import RecorderService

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
    History(root).save(slices, [Span(NODE, start_s, NOW)])
    [whole] = recall(None, 86400, None, root)["episodes"]
    [part] = recall(None, 599, start_s + 1199, root)["episodes"]
    assert (whole["lost_s"], part["lost_s"]) == (1800, 300)
    assert whole["culprits"][0].items() >= {"name": "jobs/b", "share": 1}.items()


def test_a_pod_is_covered_only_while_it_was_followed(root):
    History(root).save([], [Span(NODE, NOW - 900, NOW), Span("jobs/a", NOW - 300, NOW - 200)])
    [covered] = recall("jobs/a", 3600, NOW - 1, root)["covered"]
    assert [*map(seconds, covered)] == [NOW - 300, NOW - 200]
    assert recall("jobs/other", 3600, NOW - 1, root)["covered"] == []


def test_a_node_with_no_history_is_watched_unless_the_time_has_passed(root):
    assert recall(None, 3600, None, root) is None
    found = recall(None, 3600, NOW - 7200, root)
    assert (found["covered"], "not tuned" in found["notes"][0]) == ([], True)
    assert os.listdir(root + paths.RECORDER_FOLDER) == []


def test_the_oldest_episodes_make_room_when_the_file_is_at_its_limit(root, monkeypatch):
    monkeypatch.setattr(history_module, "MOST_BYTES", 500_000)
    start_s = NOW - 20 * 500 * 60
    for batch in range(20):
        slices = [loss(start_s + 60 * (500 * batch + minute)) for minute in range(500)]
        History(root).save(slices, [Span(NODE, start_s, slices[-1].end_s)])
    assert os.path.getsize(root + paths.HISTORY) < 650_000
    found = recall(None, 7 * 86400, None, root)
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
    shutil.copy(Path(__file__).parents[2] / "formats/v1/history.sqlite", root + paths.HISTORY)
    [held], [span] = History(root).read(0, 2000, "jobs/a")
    assert (held, span) == (replace(loss(1000), gpu=GpuUse(30, 95)), Span("jobs/a", 900, 1100))
    later = replace(loss(1500), qos="Guaranteed", has_whole_cpus=True)
    RecorderService(Profile(), root)
    History(root).save([later], [])
    assert History(root).read(0, 2000, "jobs/a") == ([held, later], [span])


def overwrite_a_page(content):
    middle = len(content) // 8192 * 4096
    return content[:middle] + b"\x55" * 4096 + content[middle + 4096 :]


@pytest.mark.parametrize("while_it_runs", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        overwrite_a_page,
        lambda content: content.replace(b'[["neighbour"', b'[{"neighbour"', 40),
        lambda content: content.replace(b"jobs/b", b"jobs/\xff", 40),
    ],
    ids=["a page", "a list of culprits", "a name"],
)
def test_damage_that_no_save_meets_is_found(root, monkeypatch, damage, while_it_runs):
    History(root).save([loss(NOW - 60 * minute) for minute in range(1, 300)], [])
    service = RecorderService(Profile(), root) if while_it_runs else None
    path = Path(root + paths.HISTORY)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(NodetuneError):
        recall(None, 86400, NOW - 1, root)
    if service:
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 3600)
        service.save()
    else:
        RecorderService(Profile(), root)
    assert "earlier history was damaged" in recall(None, 86400, NOW - 1, root)["notes"][-1]


def test_only_the_oldest_of_a_full_backlog_make_room_and_only_their_time_is_not_recorded():
    backlog, pods = Backlog(), ["jobs/a", "jobs/quiet"]
    backlog.add(Tick(0, 100, pods, {}, []))
    for start_s in range(100, 5110):
        backlog.add(Tick(start_s, start_s + 1, pods, {}, [loss(start_s, length_s=1)]))
    assert [held.start_s for held in backlog.slices] == list(range(110, 5110))
    assert sorted((span.pod, span.start_s, span.end_s) for span in backlog.spans) == [
        *((NODE, 0, 100), (NODE, 110, 5110)),
        *(("jobs/a", 0, 100), ("jobs/a", 110, 5110)),
        ("jobs/quiet", 0, 5110),
    ]


def test_only_the_oldest_of_too_many_ended_pods_leave_the_backlog():
    backlog = Backlog()
    backlog.add(Tick(0, 1, [], {}, [loss(0)]))
    for at_s in range(1, 5100):
        backlog.add(Tick(at_s, at_s + 1, [f"jobs/{at_s}"], {}, []))
    recorded = {span.pod: span.start_s for span in backlog.spans}
    assert (len(backlog.slices), recorded[NODE]) == (1, 0)
    assert ("jobs/1" in recorded, "jobs/200" in recorded) == (False, True)


def test_pods_that_come_and_go_without_a_loss_do_not_outgrow_the_limit(root, monkeypatch):
    monkeypatch.setattr(history_module, "MOST_BYTES", 200_000)
    for batch in range(10):
        starts = range(NOW - 20_000 + 1000 * batch, NOW - 19_000 + 1000 * batch)
        History(root).save([], [Span(f"jobs/{at_s:040}", at_s, at_s + 1) for at_s in starts])
    assert os.path.getsize(root + paths.HISTORY) < 350_000
    assert History(root).read(0, NOW, f"jobs/{starts[-1]:040}")[1]
