import pytest

from nodetune.model import paths
from nodetune.model.errors import InputError
from nodetune.profiles import loading

WATCH = "nodetune-follow-pool.path"
PLACING = {"placement": "gpu-local"}


def test_the_kubelets_checkpoint_is_watched_only_while_pods_are_placed(node):
    unit = f"{paths.UNIT_FOLDER}/{WATCH}"
    node.apply(tiers=PLACING)
    assert "PathChanged=/var/lib/kubelet/cpu_manager_state\n" in node.read(unit)
    assert node.path(paths.enabling_link(WATCH)).is_symlink()
    node.apply()
    assert not node.path(unit).exists()
    assert not node.path(paths.enabling_link(WATCH)).is_symlink()


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ({"tiers": {"enabled": False}}, "needs tiers.enabled"),
        ({"kubelet": {"policy_options": ["strict-cpu-reservation"]}}, "needs reserved CPUs"),
    ],
)
def test_a_profile_under_which_pods_cannot_be_placed_is_refused(layer, cause):
    with pytest.raises(InputError, match=cause):
        loading.merge([{"tiers": PLACING}, layer])
