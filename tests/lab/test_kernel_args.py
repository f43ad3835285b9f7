"""A profile's own kernel arguments, on a real kernel. The lab's siblings are 0-1, 2-3 and so on."""

import pytest

from tests.lab.saved_states import STOCK

ONLINE = "cat /sys/devices/system/cpu/online"


@pytest.fixture(scope="module")
def lab(boot):
    return boot(STOCK, sockets=2)


def test_a_limit_on_cpus_is_refused_by_name(lab):
    profile = lab.profile('kernel.args = ["maxcpus=4"]')
    assert "maxcpus=4" in lab.nodetune("apply", *profile, "--yes", expect=1)["error"]


def test_nosmt_takes_one_reboot_verifies_and_rolls_back(lab):
    profile = lab.profile('kernel.args = ["nosmt"]')
    planned = lab.nodetune("plan", *profile)
    assert lab.nodetune("apply", *profile, "--reboot", "--yes")["check_counts"]["pass"]
    assert lab.run(ONLINE).strip() == "0,2,4,6"
    assert f"nohz_full={planned['isolated']}" in lab.run("cat /proc/cmdline").split()
    assert lab.nodetune("apply", *profile, "--reboot", "--yes")["state"] == "unchanged"
    lab.nodetune("rollback", "--reboot", "--yes")
    assert lab.run(ONLINE).strip() == "0-7"
