"""A profile that holds a site's own tuning. The tests are steps, in order, on one node."""

import json

import pytest

from tests.lab.node import FINGERPRINT, manifest

HUGE = "/sys/kernel/mm/transparent_hugepage/enabled"
PROFILE = f"""
extends = "training"

[kernel]
modules = ["br_netfilter"]
sysctls = {{"net.bridge.bridge-nf-call-arptables" = 0}}
sysfs = {{"{HUGE}" = "never", "/sys/kernel/mm/ksm/run" = 1}}

[kubelet.config]
topologyManagerScope = "pod"
authentication.anonymous.enabled = true

[containers]
memlock = "unlimited"
stack = "64Mi"

[irqs]
leave_alone = ["ttyS0"]

[host]
unconfined_units = ["loader"]
"""
LOADER = """
[Service]
ExecStart=/bin/sleep infinity
[Install]
WantedBy=multi-user.target
"""
SETTINGS = f"cat {HUGE} /sys/kernel/mm/ksm/run"
LOADERS_CPUS = "grep Cpus_allowed_list /proc/$(systemctl show -P MainPID loader)/status"
CONFIGZ = """python3 -c '
import ssl, urllib.request as web
unverified = ssl._create_unverified_context()
print(web.urlopen("https://127.0.0.1:10250/configz", context=unverified).read().decode())'
"""


@pytest.fixture(scope="module")
def untuned(lab):
    lab.write({"/etc/systemd/system/loader.service": LOADER})
    lab.run("systemctl enable --now loader")
    return lab.run(FINGERPRINT), lab.run(SETTINGS)


def assert_in_force(lab):
    huge, ksm = lab.run(SETTINGS).splitlines()
    assert ("[never]" in huge, ksm) == (True, "1")
    assert lab.run("sysctl -n net.bridge.bridge-nf-call-arptables") == "0\n"
    assert lab.run(LOADERS_CPUS).split()[1] == "0-7"
    assert json.loads(lab.run(CONFIGZ))["kubeletconfig"]["topologyManagerScope"] == "pod"
    limits = "echo `ulimit -l` `ulimit -s` > /notes/limits; sleep 999"
    lab.start_pods(manifest("limited", script=limits))
    lab.wait_for("test -s /run/notes/limits")
    assert lab.run("cat /run/notes/limits") == "unlimited 65536\n"
    lab.remove_pods()


def test_it_is_in_force_before_the_reboot(lab, untuned):
    lab.nodetune("apply", "--yes", *lab.profile(PROFILE), expect=3)
    assert_in_force(lab)


def test_it_is_in_force_after_the_reboot_and_verifies(lab):
    lab.nodetune("apply", "--yes", "--reboot", *lab.profile(PROFILE))
    assert_in_force(lab)
    assert lab.nodetune("apply", "--dry", *lab.profile(PROFILE))["state"] == "unchanged"
    lab.nodetune("verify", "--quick")


def test_drift_shows_and_fails_its_check(lab):
    lab.run(f"echo always > {HUGE}; rmmod br_netfilter")
    assert set(lab.nodetune("status", expect=3)["changes"]) >= {
        f"set {HUGE} to never (was always)",
        "load br_netfilter",
    }
    failed = lab.failed_checks("--quick")
    assert {"sysfs_settings_match_the_plan", "kernel_modules_are_loaded"} <= set(failed)


def test_it_rolls_back(lab, untuned):
    lab.nodetune("rollback", "--yes", expect=3)
    assert lab.run(SETTINGS) == untuned[1]
    assert "system.slice" in lab.run("systemctl show -P ControlGroup loader")
    lab.nodetune("rollback", "--yes", "--reboot")
    assert lab.run(FINGERPRINT) == untuned[0]
