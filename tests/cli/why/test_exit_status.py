"""`why` exits 0 only where it has an answer about the time and the pod that were asked for."""

import os
import time

import pytest

from nodetune.model import paths
from nodetune.node.recorder.attribution import question
from nodetune.node.recorder.history import NODE, History, Span

RECORDED = {"error": None, "covered": [["then", "now"]], "watched": False}
WATCHED = {**RECORDED, "watched": True}
NOTHING = {**RECORDED, "covered": []}


def test_a_time_that_was_not_recorded_exits_1(stock, host_result):
    now_s, root = time.time(), str(stock.root)
    os.makedirs(root + paths.RECORDER_FOLDER)
    History(root).save([], [Span(NODE, now_s - 600, now_s)])
    assert host_result("why", stock.inventory)["covered"]
    assert host_result("why", stock.inventory, "--at=yesterday 03:00", expect=1)["covered"] == []


@pytest.mark.parametrize(
    ("options", "answers", "is_answered"),
    [
        ({}, [RECORDED, WATCHED], True),
        ({}, [RECORDED, NOTHING], False),
        ({"since": "8h"}, [RECORDED, WATCHED], False),
        ({"watch": "5s"}, [WATCHED], True),
        ({"pod": "a/b"}, [RECORDED, NOTHING], True),
        ({"pod": "a/b"}, [NOTHING, NOTHING], False),
        ({"pod": "a/b"}, [RECORDED, {**NOTHING, "error": "unreachable"}], False),
    ],
)
def test_every_host_must_answer_but_a_pod_runs_on_only_one(options, answers, is_answered):
    asked = question.parse(**dict.fromkeys(("pod", "since", "at", "watch")) | options)
    assert asked.is_answered_by(answers) == is_answered
