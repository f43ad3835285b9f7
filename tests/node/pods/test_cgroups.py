"""Every part of the node finds the same pods' cgroups."""

import pytest

from nodetune.node.linux.tree import Folder
from nodetune.node.pods.cgroups import ROOT, Cgroups
from nodetune.node.pods.work import Work
from nodetune.node.tiers.observation import observe_window

UID = "0a1b2c3d-0000-1111-2222-333344445555"
UNIT = f"pod{UID.replace('-', '_')}.slice"


def make(root, cgroup, *names):
    folder = root / ROOT[1:] / cgroup
    (folder / "container").mkdir(parents=True)
    for name in names:
        (folder / name).write_text("7\n")


@pytest.mark.parametrize(
    "cgroup",
    [
        f"kubepods/pod{UID}",
        f"kubepods/burstable/pod{UID}",
        f"kubepods.slice/kubepods-{UNIT}",
        f"kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-{UNIT}",
        f"k.slice/k-kubepods.slice/k-kubepods-burstable.slice/k-kubepods-burstable-{UNIT}",
    ],
)
def test_the_probes_and_the_list_of_work_see_the_same_pod(tmp_path, cgroup):
    make(tmp_path, cgroup)
    make(tmp_path, f"system.slice/other.service/pod{'1' * 32}")
    assert Cgroups(f"{tmp_path}{ROOT}").of_pods() == {cgroup}
    assert Work.read(Folder(str(tmp_path))).pods == [UID]


def test_a_pod_under_cgroup_v1_is_unseen_and_is_not_taken_for_empty(tmp_path):
    make(tmp_path, f"cpu/kubepods/pod{UID}", "tasks")
    assert observe_window(0, str(tmp_path))["unseen_pods"] == [UID]
