import json

import pytest

from nodetune.model.cpuset import CpuSet
from nodetune.node.kubelet import cpu_checkpoint


def test_a_pods_cpus_are_those_of_all_its_containers():
    state = {"policyName": "static", "defaultCpuSet": "0-3", "entries": {"u": {"a": "4", "b": "6"}}}
    assert cpu_checkpoint.parse(json.dumps(state)) == cpu_checkpoint.CpuCheckpoint(
        "static", CpuSet.parse("0-3"), {"u": CpuSet.parse("4,6")}
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{}",
        "[]",
        '{"policyName": ""}',
        '{"policyName": "static", "defaultCpuSet": "0-',
        '{"policyName": "static", "defaultCpuSet": "three"}',
        '{"policyName": "static", "entries": {"u": "4"}}',
    ],
)
def test_a_damaged_checkpoint_is_unknown(text):
    assert cpu_checkpoint.parse(text) is None
