import json

from tests.release.chroot_node import HOST, RELEASE
from tests.release.conftest import tuned as tuned


def test_an_upgrade_under_a_gpu_pod_leaves_nothing_pending(tuned, nodetune):
    tuned.run_gpu_pod()
    profile = RELEASE / "profile.toml"
    done = nodetune("apply", tuned.inventory, "--dry", "--json", "--profile", profile)
    result = json.loads(done.stdout)["hosts"][HOST]
    assert (result["pending"], result["cost"]) == ([], "nothing")
    assert "write /usr/local/bin/nodetune-node" in result["changes"]
