"""The agent, with real pods under a real kubelet."""

import contextlib
import itertools
import json
import re
import shlex
from pathlib import Path

import pytest

from nodetune.lab.access import HOST
from nodetune.model import paths, tiers
from nodetune.model.pod import Pod
from nodetune.node.kubelet.cpu_weights import weight_of_request
from nodetune.node.tiers.policy import weights
from nodetune.node.tiers.policy.protection import PodState, rate
from tests.lab.control_plane import ControlPlane
from tests.lab.node import MANIFESTS, SPIN, manifest

AGENT = paths.AGENT_UNIT
ATTACHED = f"test -e {paths.AGENT_ATTACHED}"
BROKEN = f"/run/systemd/system/{AGENT}.d/broken.conf"
KUBELET, REAL_KUBELET = "/usr/bin/kubelet", "/usr/local/lib/real/kubelet"
# The lab has no kubelet 1.36, so this stand-in claims that version and runs the real one.
CLAIMS_1_36 = f"""#!/bin/bash
[ "$1" = --version ] && echo Kubernetes v1.36.0 && exit
exec -a {KUBELET} {REAL_KUBELET} "$@"
"""
CPUS = range(8)
MODES = (tiers.RAISE, tiers.LOWER, tiers.LOWER_NO_IDLE)
RELEASE = "/proc/sys/kernel/osrelease"
GATE = "until [ -e /notes/go ]; do sleep 1; done; "


def cpu(request, limit=None):
    return {"requests": {"cpu": request}, **({"limits": {"cpu": limit}} if limit else {})}


def pair(lab):
    return lab.start_pods(manifest("critical", tier="critical"), manifest("batch", tier="batch"))


def settings(lab, cgroups):
    return [lab.setting(cgroup) for cgroup in cgroups]


def resources(qos, cpus):
    request = {"cpu": str(cpus), "memory": "200Mi"}
    return {
        "Guaranteed": {"requests": request, "limits": request},
        "Burstable": {"requests": request},
        "BestEffort": {},
    }[qos]


def container_of(lab, pod):
    """Returns the cgroup of its container, which unlike its sandbox has the pod's UID."""
    has_uid = "grep -qa UID_= /proc/`head -1 $c/cgroup.procs`/environ"
    return lab.run(f"for c in {pod}/*.scope; do if {has_uid}; then echo $c; fi; done").strip()


def spin(lab, cases):
    """Returns, for each case, the CPUs that each of its cgroups got. See spinners.py."""
    program = Path(__file__).with_name("spinners.py").read_text()
    return json.loads(lab.run(f"python3 -S - {shlex.quote(json.dumps(cases))}", program))


def each_mode(lab):
    """Takes the agent through the modes, by hiding the kubelet's version and the kernel's."""

    def enter(mode, script):
        lab.run(script)
        in_mode = f"""grep -F '"mode": ["{mode}"' {paths.AGENT_STATUS}"""
        lab.wait_for(f"{ATTACHED} && {in_mode}", 90)
        return mode

    restart = f"systemctl restart {AGENT}"
    try:
        enter(tiers.LOWER, f"mount --bind /dev/null {KUBELET}")
        # Beside pods that are at rest, an agent that raises nothing has changed nothing.
        lab.run(f"sleep 1; systemctl kill --signal=STOP {AGENT}")
        yield "stock"
        yield enter(tiers.LOWER, f"systemctl kill --signal=CONT {AGENT} || true")
        yield enter(tiers.RAISE, f"umount -l {KUBELET}")
        hide = f"echo 6.8.0 > /run/osrelease; mount --bind /run/osrelease {RELEASE}"
        yield enter(tiers.LOWER_NO_IDLE, f"{hide}; mount --bind /dev/null {KUBELET}; {restart}")
    finally:
        enter(tiers.RAISE, f"umount -ql {KUBELET} {RELEASE}; {restart}")


def test_a_normal_pod_gets_its_request_beside_a_critical_pod_on_every_cpu(tuned):
    critical = {"Guaranteed": 2.1, "BestEffort": 0, "Burstable": 0.5}
    normal = {"Guaranteed": 1.2, "Burstable": 1.9}
    pods = {
        (tier, qos): manifest(f"{tier}-{qos.lower()}", tier=tier, resources=resources(qos, request))
        for tier, requests in (("critical", critical), ("normal", normal))
        for qos, request in requests.items()
    }
    cgroups = tuned.start_pods(*pods.values())
    container = {key: container_of(tuned, pod) for key, pod in zip(pods, cgroups, strict=True)}
    # The one thread stays off the housekeeping CPUs, where the emulated host leaves pods little.
    threads_of = {1: [CPUS[-1]], len(CPUS): [None] * len(CPUS)}
    cases, got = list(itertools.product(critical, normal, threads_of)), {}
    with contextlib.closing(each_mode(tuned)) as modes:
        for mode in modes:
            runs = []
            for critical_qos, normal_qos, count in cases:
                threads = {
                    container["critical", critical_qos]: list(CPUS),
                    container["normal", normal_qos]: threads_of[count],
                }
                # Only there does the agent move a weight, which takes it some seconds.
                is_lowered = critical_qos == normal_qos == "Burstable" and mode != "stock"
                runs.append([*((6, 4) if is_lowered else (0.3, 2.5)), threads])
            for case, shares in zip(cases, spin(tuned, runs), strict=True):
                got[mode, *case] = shares
                print(mode, *case, "critical {:.2f}, normal {:.2f}".format(*shares))
    for mode, case in itertools.product(MODES, cases):
        due = min(normal[case[1]], got["stock", *case][1])
        assert got[mode, *case][1] >= 0.9 * due, (mode, case)
    for mode in MODES:
        shares = got[mode, "Burstable", "Burstable", len(CPUS)]
        assert shares[0] >= 0.75 * (sum(shares) - normal["Burstable"]), mode


def test_a_rating_is_no_better_than_the_measured_share(tuned):
    top, neighbours, too_good = "/sys/fs/cgroup/ratings", 2, []
    folders = {"Guaranteed": "", "Burstable": "burstable/", "BestEffort": "besteffort/"}

    def state(name, tier, qos, cpus):
        weight = 1 if qos == "BestEffort" else weight_of_request(cpus)
        return PodState(Pod(name, "default", name, folders[qos] + name, {}), tier, weight)

    pairings = itertools.product(MODES, ("Burstable", "Guaranteed"), folders)
    for mode, critical_qos, batch_qos in pairings:
        pods = [state("critical", tiers.CRITICAL, critical_qos, 0.5)]
        pods += [state(f"batch-{n}", tiers.BATCH, batch_qos, 0.5) for n in range(neighbours)]
        tiered = {p.pod.cgroup: tiers.TieredPod(p.tier, p.pod.qos, p.weight) for p in pods}
        burstable = sum(p.weight for p in pods if p.pod.qos == "Burstable")
        groups = {"burstable": tiers.Setting(burstable or 1), "besteffort": tiers.Setting(1)}
        groups |= weights.settings(tiered, mode, len(CPUS))
        steps = [f"mkdir -p {top}/burstable {top}/besteffort", f"cd {top}"]
        steps.append("echo +cpu | tee cgroup.subtree_control */cgroup.subtree_control")
        for path, (weight, idle) in groups.items():
            value = f"1 > {path}/cpu.idle" if idle else f"{weight} > {path}/cpu.weight"
            steps.append(f"mkdir -p {path} && echo {value}")
        tuned.run(" && ".join(steps))
        # The worst case on Linux 6.12: its weight is split over every CPU, and theirs is not.
        threads = {f"{top}/{p.pod.cgroup}": [CPUS[-1]] for p in pods}
        threads[f"{top}/{pods[0].pod.cgroup}"] = list(CPUS)
        try:
            lost = sum(spin(tuned, [[0.3, 2.5, threads]])[0][1:])
        finally:
            tuned.run(f"find {top} -depth -type d -exec rmdir {{}} +")
        rating = rate(pods[0], pods, mode, len(CPUS))
        stated = int(re.search(r"up to (\d+)%", rating.reason)[1]) / 100
        line = f"{critical_qos} beside {batch_qos}, {mode}: {rating.protection}"
        print(f"{line}, up to {stated:.0%}; measured {lost:.1%}")
        # A time slice is 0.2% of the window, and the emulator stretches some.
        if lost > stated + 0.03:
            too_good.append(line)
    assert not too_good


def test_a_deleted_batch_pod_is_gone_soon_after_its_grace_period(tuned):
    # The batch pods have one CPU, on which the critical pod has its whole weight. Eight busy CPUs
    # would slow an emulated runtime until it took half a minute to send a signal.
    on_7, grace_s = f"taskset 80 sh -c '{SPIN}'", 5
    spinners = f"for n in 1 2 3 4; do {on_7} & done; wait"
    batch = {
        qos: manifest(qos.lower(), GATE + spinners, "batch", resources(qos, 0.5))
        for qos in ("Burstable", "Guaranteed")
    }
    for pod in batch.values():
        pod["spec"]["terminationGracePeriodSeconds"] = grace_s
    # This one has to be killed.
    command = batch["Burstable"]["spec"]["containers"][0]["command"]
    command[-1] = command[-1].replace("trap exit TERM", "")
    critical = manifest("critical", f"{GATE}sleep 2; {on_7}", "critical", cpu("2"))
    _, *cgroups = tuned.start_pods(critical, *batch.values())
    processes = " ".join(f"{cgroup}/*/cgroup.procs" for cgroup in cgroups)
    tuned.run(
        f"for pid in `cat {processes}`; do busybox taskset -p 80 $pid || true; done; "
        "touch /run/notes/go; sleep 6"
    )
    late_s = []
    for qos, cgroup in zip(batch, cgroups, strict=True):
        now = "cut -d' ' -f1 /proc/uptime"
        running = f"grep -qs 'populated 1' {cgroup}/cgroup.events"
        wait = f'timeout 40 sh -c "while {running}; do sleep 0.5; done"'
        script = f"{now}; rm {MANIFESTS}/{qos.lower()}.json; {wait}; {now}"
        deleted_at, gone_at = map(float, tuned.run(script).split())
        late_s.append(gone_at - deleted_at - grace_s)
        print(f"the {qos} pod was gone {late_s[-1]:.1f} s after its grace period")
    assert max(late_s) <= 10


def test_a_starved_batch_thread_gets_a_turn_within_a_minute(tuned):
    on_7 = f"taskset 80 sh -c '{SPIN}'"
    _, batch = tuned.start_pods(
        manifest("critical", GATE + on_7, "critical", cpu("2")), manifest("batch", on_7, "batch")
    )
    usage = f"grep usage_usec {batch}/cpu.stat"
    seen = tuned.run(f"touch /run/notes/go; for n in `seq 16`; do sleep 5; {usage}; done")
    longest_s = 5 * max(len(list(same)) for _, same in itertools.groupby(seen.splitlines()))
    print(f"it waited for up to {longest_s} s", seen.split()[1::2])
    assert longest_s < 60


def test_30_of_30_containers_find_their_tier_set(tuned):
    kinds = [{"tier": "batch"}, {"tier": "critical"}, {"NVIDIA_VISIBLE_DEVICES": "GPU-1"}]
    tuned.start_pods(*(manifest(f"pod-{n}", **kinds[n % 3]) for n in range(30)))
    seen = tuned.run("for n in `seq 0 29`; do cat /run/notes/pod-$n; done").splitlines()
    found = ["idle" if line.split()[1] == "1" else line.split()[0] for line in seen]
    assert found == ["idle", "10000", "10000"] * 10


def test_under_contention_critical_wins_system_is_served_and_limits_hold(tuned):
    on_7, everywhere = (
        f"taskset 80 sh -c '{SPIN}'",
        f"for n in 1 2 3 4 5 6 7 8; do {SPIN} & done; wait",
    )
    critical, batch, system, limited, _ = tuned.start_pods(
        manifest("critical", GATE + on_7, "critical", cpu("2"), NVIDIA_VISIBLE_DEVICES="GPU-1"),
        manifest("batch", GATE + f"for n in 1 2 3 4; do {on_7} & done; wait", "batch", cpu("3")),
        manifest("system", GATE + on_7, namespace="kube-system"),
        manifest("limited", GATE + f"taskset 20 sh -c '{SPIN}'", "critical", cpu("300m", "300m")),
        manifest("flood", f"until [ -e /notes/flood ]; do sleep 1; done; {everywhere}", "critical"),
    )
    usage = (
        f"awk '/usage_usec/ {{print $2}}' {critical}/cpu.stat {batch}/cpu.stat {system}/cpu.stat"
    )
    read = list(
        map(int, tuned.run(f"touch /run/notes/go; sleep 5; {usage}; sleep 10; {usage}").split())
    )
    used = [after - before for before, after in zip(read[:3], read[3:], strict=True)]
    print("critical, batch and system shares:", [round(part / sum(used), 4) for part in used])
    assert used[0] / sum(used) >= 0.9
    assert used[2] / sum(used) >= 0.02
    assert "nr_throttled 0" not in tuned.run(
        f"cat {limited}/cpu.stat {limited}/*/cpu.stat | sort -k2 -n | grep nr_throttled | tail -1"
    )
    pods = {pod["name"]: pod for pod in tuned.nodetune("status")["pods"]}
    assert pods[f"limited-{HOST}"]["protection"] == "partial"
    assert pods[f"batch-{HOST}"]["cpu_wait_percent"] > pods[f"critical-{HOST}"]["cpu_wait_percent"]

    tuned.run("touch /run/notes/flood; sleep 5")
    assert tuned.run("busybox wget -q -T 10 -O- http://127.0.0.1:10248/healthz") == "ok"
    assert "nodetune_agent_attached 1" in tuned.run(
        "busybox wget -q -T 10 -O- http://127.0.0.1:9477/metrics"
    )
    tuned.start_pods(manifest("late", tier="critical"))
    assert tuned.first_act("late")[0] > 4


def test_an_upgraded_kubelet_finds_no_raised_weight(tuned):
    on_7 = f"until [ -e /notes/go ]; do sleep 1; done; taskset 80 sh -c '{SPIN}'"
    cgroups = tuned.start_pods(
        manifest("critical", on_7, "critical", cpu("2")),
        manifest("system", on_7, namespace="kube-system"),
        manifest("normal", resources=cpu("500m")),
        manifest("batch", on_7, "batch"),
    )
    critical, system, normal, batch = cgroups
    assert settings(tuned, cgroups) == [10000, 4 * 10000 // 79, 2532, "idle"]
    lowered = [79, 4, 20, "idle"]
    try:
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
        after_reload = settings(tuned, cgroups)
        tuned.run(f"systemctl kill --signal=CONT {AGENT}")
        assert after_reload == lowered
        # What the kubelet would read back of an idle pod.
        assert tuned.run(f"cat {batch}/cpu.weight") == "1\n"
        tuned.start_pods(manifest("late", tier="critical"))
        assert tuned.first_act("late")[0] == 4
        assert "tier mode: lower\n" in tuned.run("nodetune-node status")

        stats = " ".join(f"{cgroup}/cpu.stat" for cgroup in (critical, system, batch))
        usage = f"awk '/usage_usec/ {{print $2}}' {stats}"
        read = tuned.run(f"touch /run/notes/go; sleep 5; {usage}; sleep 10; {usage}").split()
        used = [int(after) - int(before) for before, after in zip(read[:3], read[3:], strict=True)]
        print("critical, system and batch shares:", [round(part / sum(used), 4) for part in used])
        assert used[0] / sum(used) >= 0.9
        assert used[1] / sum(used) >= 0.02
    finally:
        tuned.run(f"mv {REAL_KUBELET} {KUBELET}; sleep 1; systemctl restart kubelet")
        tuned.wait_for_kubelet()
    tuned.wait_for(f"grep -x 10000 {critical}/cpu.weight && grep -x 2532 {normal}/cpu.weight", 60)


def test_verify_passes_with_no_raised_weight(tuned):
    # A program that has changed since it started is of an unknown version.
    tuned.run(f"touch {KUBELET}")
    try:
        critical, _ = pair(tuned)
        tuned.wait_for(f"grep 'has changed since' {paths.AGENT_STATUS}", 60)
        assert tuned.setting(critical) == 4
        assert tuned.nodetune("status")["tier_mode"] == "lower"
        checks = {check["id"]: check for check in tuned.nodetune("verify")["checks"]}
        assert "in the mode lower" in checks["pods_have_their_tier_settings"]["detail"]
        assert checks["critical_pod_wins_the_cpu_from_batch"]["status"] == "pass"
    finally:
        tuned.run("systemctl restart kubelet")
        tuned.wait_for_kubelet()
    tuned.wait_for(f"grep -x 10000 {critical}/cpu.weight", 60)


@pytest.mark.parametrize(
    "fault",
    [
        f"systemctl kill --signal=KILL {AGENT}; sleep 2",
        "systemctl restart containerd",
        "systemctl restart kubelet",
        # The agent is frozen, so that only the unit properties can keep the settings.
        f"systemctl kill --signal=STOP {AGENT}; systemctl daemon-reload",
    ],
    ids=["kill", "runtime restart", "kubelet restart", "daemon-reload and watchdog"],
)
def test_tiers_outlast(tuned, fault):
    cgroups = pair(tuned)
    tuned.run(fault)
    assert settings(tuned, cgroups) == [10000, "idle"]
    tuned.wait_for(f"{ATTACHED} && ! ps -o stat= -C nodetune-node | grep T")
    tuned.start_pods(manifest("after", tier="batch"))
    assert tuned.first_act("after")[1]
    assert settings(tuned, cgroups) == [10000, "idle"]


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
        released = settings(tuned, [resized, other])
        tuned.run(f"systemctl start {AGENT}")
        assert released == [79, 39]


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
    tuned.nodetune("apply", "--yes")


def test_without_nri_pods_are_still_found_and_status_says_so(tuned):
    toggle = "sed -i 's/disable = {}/disable = {}/' /etc/containerd/config.toml; "
    toggle += "systemctl restart containerd"
    tuned.run(toggle.format("false", "true"))
    try:
        critical, batch = pair(tuned)
        tuned.wait_for(f"grep -x 1 {batch}/cpu.idle && grep -x 10000 {critical}/cpu.weight", 60)
        assert "ordering is not guaranteed" in str(tuned.nodetune("status", expect=3)["notes"])
    finally:
        tuned.run(toggle.format("true", "false"))
    tuned.wait_for(ATTACHED)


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
    assert settings(tuned, cgroups) == [4, 4]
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
    assert (settings(tuned, cgroups), tuned.run(host).split()) == ([4, 4], ["0-7", "1"])
    assert tuned.nodetune("status")["state"] == "off"

    tuned.run("nodetune-node on")
    assert (settings(tuned, cgroups), tuned.run(host).split()) == ([10000, "idle"], ["0-1", "10"])
    tuned.start_pods(manifest("after", tier="batch"))
    assert tuned.first_act("after")[1]
    assert "critical" in tuned.run("nodetune-node status")
    resize_an_idle_pod(tuned, tmp_path)
    tuned.nodetune("rollback", "--yes", expect=3)
    assert settings(tuned, cgroups) == [4, 4]
