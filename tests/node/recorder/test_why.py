"""The command: its options, its words and its page."""

import json
import os
import random
import time
from datetime import UTC, datetime, timedelta, timezone

import pytest

from nodetune.cli.why.spool import EpisodeSpool
from nodetune.cli.why.timeline import timeline
from nodetune.fleet.why import WorstEpisodes
from nodetune.model import paths
from nodetune.model.errors import InputError, NodetuneError
from nodetune.node.recorder.answer import answer
from nodetune.node.recorder.attribution import question, text
from nodetune.node.recorder.attribution.causes import Culprit
from nodetune.node.recorder.attribution.episodes import Episode
from nodetune.node.recorder.history import NODE, History, Span
from tests.release.conftest import document, host_result

__all__ = ["document", "host_result"]
MORNING = datetime(2026, 3, 10, 9, 30, tzinfo=timezone(timedelta(hours=1)))


@pytest.mark.parametrize(
    "written", ["8h", "8H", " 8 hours ", "8 hours ago", "480m", "7h60m", "7,5h 30min", "28800s"]
)
def test_a_duration_is_read_as_people_type_it(written):
    assert question.parse(None, written, None, None).seconds == 8 * 3600


@pytest.mark.parametrize(
    "written",
    [
        *("03:00", "3:00", "3am", "3:00 AM", "today 03:00", "2026-03-10 03:00", "2026/3/10 3:00"),
        *(
            "2026-03-10T02:00:00Z",
            "2026-03-10t02:00:00.000z",
            "02:00 UTC",
            "03:00 GMT+1",
            "2026-03-09 21:00-05:00",
        ),
    ],
)
def test_a_time_is_read_as_people_type_it(written):
    assert question.moment(written, MORNING) == datetime(2026, 3, 10, 2, tzinfo=UTC).timestamp()


@pytest.mark.parametrize("written", ["23:15", "11:15pm", "yesterday 23:15"])
def test_a_time_of_day_that_is_still_to_come_means_yesterday(written):
    assert question.moment(written, MORNING) == datetime(2026, 3, 9, 22, 15, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"since": "8"}, "write it like 90s"),
        ({"since": "-1h"}, "write it like 90s"),
        ({"since": "9999w"}, "not between 1s and 366d"),
        ({"watch": "2h"}, "not between 1s and 15m"),
        ({"at": "03/04/2026 03:00"}, "write it like 03:00"),
        ({"at": "2026-03-10"}, "write it like 03:00"),
        ({"at": "03:00 03/04/2026"}, "write it like 03:00"),
        ({"at": "8"}, "write it like 03:00"),
        ({"at": "monday 03:00"}, "write it like 03:00"),
        ({"at": "03:00 CST"}, "write it like 03:00"),
        ({"at": "25:00"}, "write it like 03:00"),
        ({"at": "2026-02-30 03:00"}, "write it like 03:00"),
        ({"at": "2999-01-01 03:00"}, "in the future"),
        ({"at": "3am", "since": "1h"}, "only one of --since and --at"),
        ({"pod": "trainer"}, "NAMESPACE/NAME"),
        ({"pod": "a/b' OR 1=1"}, "NAMESPACE/NAME"),
    ],
)
def test_bad_options_are_refused_with_their_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        question.parse(**dict.fromkeys(("pod", "since", "at", "watch")) | options)


def loss(start_s, lost_s, name="backup (backup.service)"):
    culprits = {Culprit("host-process", name): lost_s}
    return Episode("jobs/a", "critical", "host-process", start_s, start_s + 60, lost_s, 0, culprits)


def host(slices=(), covered=((0, 3600),)):
    return answer(slices, [Span(NODE, *pair) for pair in covered], (0, 3600), [], None)


def test_the_fleets_worst_episode_comes_first():
    hosts = {"a": host([loss(100, 5)]), "b": host([loss(100, 1), loss(900, 40)])}
    lines = [line for line in text.describe(hosts, None).splitlines() if " lost " in line]
    assert [line.split()[2:5] for line in lines] == [
        ["b", "lost", "40"],
        ["a", "lost", "5.0"],
        ["b", "lost", "1.0"],
    ]


def test_a_time_that_was_not_recorded_is_not_called_quiet():
    hosts = {
        "quiet": host(),
        "never": host(covered=[]),
        "rebooted": host([], [(0, 600), (900, 3600)]),
    }
    said = text.describe(hosts, None).splitlines()
    assert said == [
        "quiet: no episode in 60 min recorded",
        "never: this time was not recorded",
        f"rebooted: no episode in 55 min recorded. Not recorded: {text.span(600, 900)}",
    ]
    page = timeline({"never": hosts["never"]}, None)
    assert ("Nothing was recorded" in page, "No pod lost time" in page) == (True, False)


def test_a_process_name_stays_text_in_the_terminal_and_on_the_page():
    hosts = {"<i>host": host([loss(100, 5, '"><script>\x1b[2J')])}
    page = timeline(hosts, None)
    assert ("<script>" in page, "<i>host" in page, "&lt;script&gt;" in page) == (False, False, True)
    assert "\x1b" not in text.describe(hosts, None) + page


def test_the_command_reads_a_nodes_history(stock, host_result, tmp_path):
    now_s, root = time.time(), str(stock.root)
    os.makedirs(root + paths.RECORDER_FOLDER)
    History(root).save([loss(now_s - 7200, 30)], [Span(NODE, now_s - 9000, now_s)])
    found = host_result("why", stock.inventory, "--since=8h", "--html", tmp_path / "why.html")
    [episode] = found["episodes"]
    assert {"pod", "start", "end", "lost_s", "cause", "culprits", "advice"} <= set(episode)
    assert (len(found["covered"]), found["error"], found["watched"]) == (1, None, False)
    assert "100% backup (backup.service)" in (tmp_path / "why.html").read_text()
    assert host_result("why", stock.inventory, "--since=1h")["episodes"] == []
    at = datetime.fromtimestamp(now_s - 7000, UTC).isoformat()
    assert host_result("why", stock.inventory, "--at", at)["episodes"] == [episode]


def test_a_host_that_fails_has_an_error_and_covers_no_time(stock, host_result, tmp_path):
    stock.path("/usr/bin/python3").unlink()
    found = host_result("why", stock.inventory, "--html", tmp_path / "why.html", expect=1)
    assert ("python3" in found["error"], found["covered"], found["episodes"]) == (True, [], [])
    assert json.dumps(found["error"])[1:20] in (tmp_path / "why.html").read_text()


def fleet_of(count):
    """Yields hosts with full histories, as their answers arrive."""
    choose = random.Random(0)
    full = json.dumps(host([loss(100 * n, 1) for n in range(500)]))
    for number in range(count):
        found = json.loads(full)
        for episode, lost_s in zip(found["episodes"], range(9000, 0, -18), strict=True):
            episode["lost_s"] = lost_s + choose.random()
        yield f"gpu-{number}", found


def test_a_fleets_worst_episodes_give_the_same_words_and_page_as_all_of_them():
    whole, worst = dict(fleet_of(3)) | {"mild": host([loss(100, 1)])}, WorstEpisodes()
    kept = {name: worst.take_from(name, found) for name, found in whole.items()}
    worst.give_back(kept)
    assert sum(len(found["episodes"]) for found in kept.values()) == 500
    assert text.describe(kept, None) == text.describe(whole, None)
    page = timeline(kept, None)
    assert page.partition("<h2>What")[2] == timeline(whole, None).partition("<h2>What")[2]
    assert ("And 1001 smaller" in page, ">no episode<" in page) == (True, False)


def test_the_spooled_document_has_every_episode_and_none_of_a_host_that_failed(tmp_path):
    whole, worst, kept = dict(fleet_of(2)) | {'a "quiet" one': host()}, WorstEpisodes(), {}
    with (tmp_path / "spool").open("w+b", buffering=0) as file:
        spool = EpisodeSpool(file)
        for name, found in whole.items():
            spool.add(name, found)
            kept[name] = worst.take_from(name, found)
        whole["gpu-0"] = kept["gpu-0"] = {**host(), "error": "its pod could not be removed"}
        worst.give_back(kept)
        printed = json.loads("".join(spool.document(dict(reversed(kept.items())))))
    assert printed == {"version": 1, "hosts": whole}
    assert list(printed["hosts"]) == list(reversed(whole))


def test_a_full_temporary_folder_is_named():
    with open("/dev/full", "wb", buffering=0) as file, pytest.raises(NodetuneError, match="space"):
        EpisodeSpool(file).add("gpu-0", host([loss(100, 1)]))


def test_a_culprit_is_listed_once_with_all_that_it_took():
    parts = [("neighbour", "x/y", "normal"), ("neighbour", "x/y", "batch"), ("io", "x/y", "")]
    culprits = {Culprit("neighbour", f"x/{n}", "normal"): 10 for n in range(8)}
    culprits |= dict(zip((Culprit(*part) for part in parts), (7, 7, 6), strict=True))
    [episode] = host([Episode("a/b", "critical", "neighbour", 0, 60, 100, 0, culprits)])["episodes"]
    assert text.culprits(episode) == ", ".join(["20% x/y", *(f"10% x/{n}" for n in range(7))])
    assert "x/y" in episode["advice"]


def test_a_pods_own_limit_and_its_own_threads_are_two_culprits():
    causes = {"own-limit": 7, "own-threads": 3}
    culprits = {Culprit(cause, "a/b", "itself"): lost_s for cause, lost_s in causes.items()}
    [episode] = host([Episode("a/b", "critical", "own-limit", 0, 60, 10, 0, culprits)])["episodes"]
    assert text.culprits(episode) == "70% its own CPU limit, 30% its own threads"
