from __future__ import annotations

import json
import pickle
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypedDict, get_args

import pytest

from nodetune.model import changes
from nodetune.model.errors import NodetuneError
from nodetune.model.ledger import Entry
from nodetune.node import wire
from nodetune.node.function import node_function


class Span(NamedTuple):
    start: float
    end: float | None


class Row(TypedDict):
    verdict: Literal["pass", "fail"]
    spans: tuple[Span, ...]


@dataclass
class Table:
    by_cpu: dict[int, Row]


@node_function(takes_s=lambda seconds, **_: 2 * seconds)
def measure(name: str, seconds: int = 3) -> Table:
    return Table({seconds: {"verdict": "pass", "spans": (Span(1, None),)}})


def through_json(value):
    return json.loads(wire.dumps(value))


def test_a_result_comes_back_with_its_types():
    table = measure.read_result(through_json(measure("a")))
    assert table == measure("a")
    assert table.by_cpu[3]["spans"][0].start == 1


def test_each_kind_of_change_keeps_its_class_and_its_fields():
    entry = Entry("kubelet", "file", None, splices=[(1, 2, "x")])
    sent = [
        changes.Restart(
            "a", changes.Disturbs.SERVICE, [changes.Write("/a", "\udcff", None, entry)]
        ),
        changes.Write("/a", "", None, entry),
        changes.WriteSecret("/a", "", None, entry),
        changes.Remove("/a"),
        changes.Forget("/a"),
        changes.Set("/a", "1", "0", None),
        changes.Require("/a", "absent"),
        changes.Enable("a", True),
        changes.Run("run", ["true"]),
        changes.RebuildGrub([]),
        changes.Reboot("to load"),
    ]
    assert set(map(type, sent)) == set(get_args(changes.Change))
    received = wire.decode(list[changes.Change], through_json(sent))
    assert received == sent
    assert received[0].disturbs is changes.Disturbs.SERVICE


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (["Welcome!"], "expected Table, not list"),
        ({}, "expected the fields of Table"),
        ({"by_cpu": {}, "more": 1}, "expected the fields of Table"),
        ({"class": "Chair", "by_cpu": {}}, "expected Table, not another class"),
        ({"by_cpu": {"x": {"verdict": "pass", "spans": []}}}, "by_cpu: expected keys of int"),
        ({"by_cpu": {"1": {"verdict": "pass"}}}, "by_cpu: Row lacks spans"),
        ({"by_cpu": {"1": {"verdict": "maybe", "spans": []}}}, "by_cpu: verdict: expected Literal"),
        ({"by_cpu": {"1": {"verdict": "pass", "spans": [[1]]}}}, "by_cpu: spans: expected Span"),
        ({"by_cpu": {"1": {"verdict": "pass", "spans": [[True, 2]]}}}, ".*float, not bool"),
    ],
)
def test_a_malformed_answer_is_an_error_that_names_the_field(answer, said):
    with pytest.raises(NodetuneError, match=f"its answer to `measure` is malformed: {said}"):
        measure.read_result(answer)


def test_a_call_takes_its_time_from_its_arguments_and_their_defaults():
    assert (measure.bind("a").takes_s, measure.bind("a", seconds=5).takes_s) == (6, 10)


def test_a_call_can_be_handed_to_another_process():
    assert pickle.loads(pickle.dumps(measure.bind("a"))) == measure.bind("a")
