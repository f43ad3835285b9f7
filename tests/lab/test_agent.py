"""The agent's life under a real kubelet: starts, restarts, upgrades, resizes and `off`."""

from nodetune.lab.access import HOST
from nodetune.model import paths
from tests.lab.control_plane import ControlPlane
from tests.lab.node import GATE, SPIN_ON_7, cpu, manifest

AGENT = paths.AGENT_UNIT
ATTACHED = f"test -e {paths.AGENT_ATTACHED}"
BROKEN = f"/run/systemd/system/{AGENT}.d/broken.conf"
KUBELET, REAL_KUBELET = "/usr/bin/kubelet", "/usr/local/lib/real/kubelet"
# The lab has no kubelet 1.36, so this stand-in claims that version and runs the real one.
CLAIMS_1_36 = f"""#!/bin/bash
[ "$1" = --version ] && echo Kubernetes v1.36.0 && exit
exec -a {KUBELET} {REAL_KUBELET} "$@"
"""
FAULTS = [
    f"systemctl kill --signal=KILL {AGENT}; sleep 2",
    "systemctl restart containerd",
    "systemctl restart kubelet",
    # The agent is frozen until its watchdog ends it, so only the unit properties keep the settings.
    f"systemctl kill --signal=STOP {AGENT}; systemctl daemon-reload",
]


def pair(lab):
    return lab.start_pods(manifest("critical", tier="critical"), manifest("batch", tier="batch"))


def test_30_of_30_containers_find_their_tier_set(tuned):
    kinds = [{"tier": "batch"}, {"tier": "critical"}, {"NVIDIA_VISIBLE_DEVICES": "GPU-1"}]
    tuned.start_pods(*(manifest(f"pod-{n}", **kinds[n % 3]) for n in range(30)))
    seen = tuned.run("for n in `seq 0 29`; do cat /run/notes/pod-$n; done").splitlines()
    found = ["idle" if line.split()[1] == "1" else line.split()[0] for line in seen]
    assert found == ["idle", "10000", "10000"] * 10


def test_an_upgraded_kubelet_finds_no_raised_weight(tuned):
    spins = GATE + SPIN_ON_7
    cgroups = tuned.start_pods(
        manifest("critical", spins, "critical", cpu("2")),
        manifest("system", spins, namespace="kube-system"),
        manifest("normal", resources=cpu("500m")),
        manifest("batch", spins, "batch"),
    )
    critical, system, normal, batch = cgroups
    assert tuned.settings(cgroups) == [10000, 4 * 10000 // 79, 2532, "idle"]
    lowered = [79, 4, 20, "idle"]
    tuned.write({f"{KUBELET}.new": CLAIMS_1_36})
    tuned.run(
        f"mkdir -p `dirname {REAL_KUBELET}`; ln {KUBELET} {REAL_KUBELET}; "
        f"chmod +x {KUBELET}.new; mv {KUBELET}.new {KUBELET}"
    )
    tuned.wait_for(f"grep -x 79 {critical}/cpu.weight && grep -x 20 {normal}/cpu.weight", 60)
    tuned.run("systemctl restart kubelet")
    tuned.wait_for(f"grep 'kubelet 1.36' {paths.AGENT_STATUS}")
    tuned.wait_for_kubelet()
    tuned.run(f"systemctl kill --signal=STOP {AGENT}; systemctl daemon-reload")
    after_reload = tuned.settings(cgroups)
    tuned.run(f"systemctl kill --signal=CONT {AGENT}")
    assert after_reload == lowered
    # What the kubelet would read back of an idle pod.
    assert tuned.run(f"cat {batch}/cpu.weight") == "1\n"
    tuned.start_pods(manifest("late", tier="critical"))
    assert tuned.first_act("late")[0] == 4
    assert "tier mode: lower\n" in tuned.run("nodetune-node status")

    print("critical, system and batch shares:", shares := tuned.shares([critical, system, batch]))
    assert shares[0] >= 0.9
    assert shares[1] >= 0.02
    tuned.run(f"mv {REAL_KUBELET} {KUBELET}; sleep 1; systemctl restart kubelet")
    tuned.wait_for(f"grep -x 10000 {critical}/cpu.weight && grep -x 2532 {normal}/cpu.weight", 60)


def test_verify_passes_with_no_raised_weight(tuned):
    # A program that has changed since it started is of an unknown version.
    tuned.run(f"touch {KUBELET}")
    critical, _ = pair(tuned)
    tuned.wait_for(f"grep 'has changed since' {paths.AGENT_STATUS}", 60)
    assert tuned.setting(critical) == 4
    assert tuned.nodetune("status")["tier_mode"] == "lower"
    checks = {check["id"]: check for check in tuned.nodetune("verify", "--quick")["checks"]}
    assert "in the mode lower" in checks["pods_have_their_tier_settings"]["detail"]
    assert tuned.probe_pods()["critical_pod_wins_the_cpu_from_batch"][0] == "pass"


def test_tiers_outlast_restarts_and_without_nri_pods_are_still_found(tuned):
    cgroups = pair(tuned)
    for number, fault in enumerate(FAULTS):
        tuned.run(fault)
        assert tuned.settings(cgroups) == [10000, "idle"], fault
        # A killed agent leaves its mark until the next one starts.
        tuned.wait_for(
            f"! ps -o stat= -C nodetune-node | grep T && systemctl is-active {AGENT} && {ATTACHED}"
        )
        tuned.start_pods(manifest(f"after-{number}", tier="batch"))
        assert tuned.first_act(f"after-{number}")[1], fault
        assert tuned.settings(cgroups) == [10000, "idle"], fault

    tuned.run("sed -i 's/disable = false/disable = true/' /etc/containerd/config.toml")
    # The start hook would turn NRI on again.
    tuned.run(f"rm {paths.UNIT_FOLDER}/containerd.service.d/zzz-nodetune-start.conf")
    tuned.run("systemctl daemon-reload; systemctl restart containerd")
    [unannounced] = tuned.start_pods(manifest("unannounced", tier="batch"))
    tuned.wait_for(f"grep -x 1 {unannounced}/cpu.idle", 60)
    assert "ordering is not guaranteed" in str(tuned.nodetune("status", expect=3)["notes"])


def test_an_in_place_resize_gives_a_new_original(tuned, tmp_path):
    [other] = tuned.start_pods(manifest("other", tier="critical", resources=cpu("1")))
    pod, pods = (
        manifest("resized", tier="critical", resources=cpu("500m")),
        "/api/v1/namespaces/default/pods",
    )
    with ControlPlane(tmp_path) as plane:
        plane.start(controllers=False)
        plane.join(tuned, HOST)
        api = plane.call
        api("POST", pods, {**pod, "spec": {**pod["spec"], "nodeName": HOST}})
        weight, _, resized = tuned.first_act("resized")
        assert weight == 20 * 10000 // 39
        api(
            "PATCH",
            f"{pods}/resized/resize",
            {"spec": {"containers": [{"name": "main", "resources": cpu("2")}]}},
        )
        tuned.wait_for(
            f"grep -x 10000 {resized}/cpu.weight && grep -x {39 * 10000 // 79} {other}/cpu.weight",
            90,
        )
        tuned.run(f"systemctl stop {AGENT}; nodetune-node release")
        assert tuned.settings([resized, other]) == [79, 39]


def test_the_default_gate_lets_the_kubelet_start_and_the_strict_one_holds_it(tuned, tmp_path):
    break_agent = (
        f"systemctl stop kubelet {AGENT}; mkdir -p `dirname {BROKEN}`; "
        f"printf '[Service]\\nExecStart=\\nExecStart=/bin/false\\n' > {BROKEN}; "
        f"systemctl daemon-reload; systemctl start --no-block {AGENT} kubelet"
    )
    fix = f"rm {BROKEN}; systemctl daemon-reload; systemctl restart {AGENT}"
    tuned.run(break_agent)
    tuned.wait_for_kubelet()
    tuned.run(fix)

    (tmp_path / "strict.toml").write_text('[tiers]\ngate = "strict"\n')
    tuned.nodetune("apply", "--yes", "--profile", tmp_path / "strict.toml")
    assert (
        tuned.run(f"{break_agent}; sleep 15; systemctl show -P SubState kubelet") == "start-pre\n"
    )
    tuned.run(fix)
    tuned.wait_for_kubelet()


def resize_an_idle_pod(lab, folder):
    pod, pods = manifest("idle", tier="batch"), "/api/v1/namespaces/default/pods"
    with ControlPlane(folder) as plane:
        plane.start(controllers=False)
        plane.join(lab, HOST)
        plane.call("POST", pods, {**pod, "spec": {**pod["spec"], "nodeName": HOST}})
        _, idle, cgroup = lab.first_act("idle")
        assert idle
        resized = {"spec": {"containers": [{"name": "main", "resources": cpu("2")}]}}
        plane.call("PATCH", f"{pods}/idle/resize", resized)
        noted = f"grep -F '{cgroup.rpartition('/')[2]}\": [79,' {paths.AGENT_ORIGINALS}"
        lab.wait_for(f"{noted} && grep -x 1 {cgroup}/cpu.idle")


def test_off_restores_everything_and_lasts_into_a_boot_with_the_cgroupfs_driver(tuned, tmp_path):
    cgroups = pair(tuned)
    tuned.run("nodetune-node off; systemctl daemon-reload")
    assert tuned.settings(cgroups) == [4, 4]
    host = "cat /sys/fs/cgroup/system.slice/cpuset.cpus.effective /proc/sys/vm/stat_interval"
    assert tuned.run(host).split() == ["0-7", "1"]

    tuned.remove_pods()
    tuned.run("sed -i 's/SystemdCgroup = true/SystemdCgroup = false/' /etc/containerd/config.toml")
    tuned.run(
        "sed -i 's/cgroupDriver: systemd/cgroupDriver: cgroupfs/' /var/lib/kubelet/config.yaml"
    )
    tuned.reboot()
    cgroups = pair(tuned)
    assert "/kubepods/burstable/" in cgroups[0]
    assert (tuned.settings(cgroups), tuned.run(host).split()) == ([4, 4], ["0-7", "1"])
    assert tuned.nodetune("status")["state"] == "off"

    tuned.run("nodetune-node on")
    assert (tuned.settings(cgroups), tuned.run(host).split()) == ([10000, "idle"], ["0-1", "10"])
    tuned.start_pods(manifest("after", tier="batch"))
    assert tuned.first_act("after")[1]
    assert "critical" in tuned.run("nodetune-node status")
    resize_an_idle_pod(tuned, tmp_path)
    tuned.nodetune("rollback", "--yes", expect=3)
    assert tuned.settings(cgroups) == [4, 4]
