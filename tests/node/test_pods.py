import pytest

from nodetune.node import pods
from nodetune.node.cgroups import ROOT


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
    cgroup = tmp_path / ROOT.lstrip("/") / "pod"
    cgroup.mkdir(parents=True)
    (cgroup / "cgroup.threads").write_text("7\n")
    looks = [before, after]
    monkeypatch.setattr(pods, "_look_at", lambda thread: looks.pop(0))
    observer = pods.Observer(str(tmp_path))
    observer._usage["pod"] = pods._Usage()
    observer._measure("pod")
    assert observer._measure("pod")["cpu_wait_percent"] == percent
