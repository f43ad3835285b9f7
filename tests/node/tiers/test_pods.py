import pytest

from nodetune.node.pods import pod_usage
from nodetune.node.pods.cgroups import Cgroups


@pytest.mark.parametrize(
    ("before", "after", "percent"),
    [
        ((1, 100, 100, 0), (1, 400, 200, 1), 25),
        ((1, 100, 100, 0), (1, 100, 100, 0), 100),
        ((0, 100, 100, 0), (0, 100, 100, 0), 0),
    ],
    ids=["contended", "never given the CPU", "asleep"],
)
def test_cpu_wait(tmp_path, monkeypatch, before, after, percent):
    (tmp_path / "pod").mkdir()
    (tmp_path / "pod/cgroup.threads").write_text("7\n")
    readings = [(state, pod_usage._ThreadCounts(*counts)) for state, *counts in (before, after)]
    monkeypatch.setattr(pod_usage, "_read_thread", lambda thread: readings.pop(0))
    usage = pod_usage.PodUsage(Cgroups(str(tmp_path)), "pod")
    usage.measure()
    assert usage.measure()["cpu_wait_percent"] == percent
