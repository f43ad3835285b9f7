import pytest

from nodetune.model import paths
from nodetune.model.errors import NodetuneError

DROP_IN = "/etc/kubernetes/kubelet.conf.d/90-nodetune.conf"
STRICTER = {"topology_policy": "restricted"}


def test_a_first_change_that_the_kubelet_does_not_survive_is_undone_whole(node):
    node.kubelet_failure = "it keeps exiting"
    with pytest.raises(NodetuneError, match=r"\(it keeps exiting\), so its change was undone"):
        node.apply()
    assert node.read("/etc/default/kubelet") == "KUBELET_EXTRA_ARGS=\n"
    assert not node.path("/etc/kubernetes").exists()
    assert node.commands[-1] == "systemctl restart kubelet.service"


def test_a_later_one_returns_to_the_settings_that_worked_and_can_be_tried_again(node):
    before = node.persistent_files()
    node.apply()
    node.checkpoint("static", "0-7")
    works, node.kubelet_failure = node.read(DROP_IN), "no answer"
    with pytest.raises(NodetuneError):
        node.apply(kubelet=STRICTER)
    assert (node.read(DROP_IN), node.path(paths.KUBELET_UNDONE).exists()) == (works, True)
    node.kubelet_failure = None
    node.apply(kubelet=STRICTER)
    assert ("restricted" in node.read(DROP_IN), node.path(paths.KUBELET_UNDONE).exists()) == (
        True,
        False,
    )
    node.rollback()
    assert (node.persistent_files(), node.path("/var/lib/nodetune").exists()) == (before, False)


def test_a_run_that_died_before_the_verdict_leaves_it_to_the_next(node):
    node.failing = "confirm"
    with pytest.raises(NodetuneError):
        node.apply()
    node.failing, node.kubelet_failure = None, "no answer"
    with pytest.raises(NodetuneError, match="undone"):
        node.apply()
    assert not node.path(DROP_IN).exists()


def test_a_kubelet_that_has_never_run_is_not_confirmed(node):
    node.path("/var/lib/kubelet/cpu_manager_state").unlink()
    node.kubelet_failure = "it has not joined"
    node.apply()
    assert node.path(DROP_IN).exists()
