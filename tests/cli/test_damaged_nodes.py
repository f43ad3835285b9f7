"""The real command line against a stand-in node on which a file is damaged."""

import json

from nodetune.model import paths

KUBELET_CONFIG = "/var/lib/kubelet/config.yaml"
CONTAINERD_CONFIG = "/etc/containerd/config.toml"


def test_an_empty_plan_is_drift_and_blocks_no_rollback(tuned, host_result):
    tuned.write(paths.PLAN, "")
    status = host_result("status", tuned.inventory, expect=3)
    assert status["state"] == "drifted"
    assert f"{paths.PLAN} is damaged" in status["warnings"][0]
    assert "pass --profile" in host_result("apply", tuned.inventory, "--dry", expect=2)["error"]
    result = host_result("rollback", tuned.inventory, "--yes", expect=3)
    assert (result["error"], result["cost"]) == (None, "reboot")
    assert tuned.persistent_files() == tuned.before


def test_a_plan_of_a_later_release_is_not_called_damaged(tuned, host_result):
    tuned.write(paths.PLAN, json.dumps({**json.loads(tuned.read(paths.PLAN)), "version": 999}))
    assert "999" in host_result("status", tuned.inventory, expect=1)["error"]


def test_invalid_kubelet_yaml_fails_only_its_own_part_of_a_rollback(tuned, host_result):
    intact = tuned.read(KUBELET_CONFIG)
    tuned.write(KUBELET_CONFIG, "a: [")
    assert "not valid YAML" in host_result("status", tuned.inventory, expect=1)["error"]
    result = host_result("rollback", tuned.inventory, "--yes", "--reboot", expect=1)
    assert f"kubelet CPU manager: {KUBELET_CONFIG} is not valid YAML" in result["error"]
    assert tuned.read("/proc/sys/vm/swappiness").strip() == "60"
    assert (tuned.path(paths.PLAN).exists(), tuned.path(paths.PROGRAM).exists()) == (False, True)
    assert "reboot" not in result["changes"]
    tuned.write(KUBELET_CONFIG, intact)
    host_result("rollback", tuned.inventory, "--yes", expect=3)
    assert tuned.persistent_files() == tuned.before


def test_a_knob_that_fails_hides_no_drift_and_fails_the_preflight(tuned, host_result):
    tuned.write(CONTAINERD_CONFIG, "[not toml")
    tuned.write("/proc/sys/vm/swappiness", "60\n")
    status = host_result("status", tuned.inventory, expect=1)
    assert (status["state"], "NRI in containerd" in status["error"]) == ("failed", True)
    assert "swappiness" in str(status["changes"])
    before = tuned.persistent_files()
    assert "not valid TOML" in host_result("apply", tuned.inventory, "--yes", expect=1)["error"]
    assert tuned.persistent_files() == before
