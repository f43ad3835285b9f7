"""What tiers give real pods of a contended CPU, as the kernel counts it."""

import itertools
import json
import re
import shlex
from pathlib import Path

from nodetune.lab.access import HOST
from nodetune.model import paths, tiers
from nodetune.model.pod import Pod
from nodetune.node.kubelet.cpu_weights import weight_of_request
from nodetune.node.tiers.policy import weights
from nodetune.node.tiers.policy.protection import PodState, rate
from tests.lab.node import GATE, MANIFESTS, SPIN, SPIN_ON_7, cpu, manifest

AGENT = paths.AGENT_UNIT
ATTACHED = f"test -e {paths.AGENT_ATTACHED}"
KUBELET = "/usr/bin/kubelet"
CPUS = range(8)
MODES = (tiers.RAISE, tiers.LOWER, tiers.LOWER_NO_IDLE)
RELEASE = "/proc/sys/kernel/osrelease"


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
    enter(tiers.LOWER, f"mount --bind /dev/null {KUBELET}")
    # Beside pods that are at rest, an agent that raises nothing has changed nothing.
    lab.run(f"sleep 1; systemctl kill --signal=STOP {AGENT}")
    yield "stock"
    yield enter(tiers.LOWER, f"systemctl kill --signal=CONT {AGENT} || true")
    yield enter(tiers.RAISE, f"umount -l {KUBELET}")
    hide = f"echo 6.8.0 > /run/osrelease; mount --bind /run/osrelease {RELEASE}"
    yield enter(tiers.LOWER_NO_IDLE, f"{hide}; mount --bind /dev/null {KUBELET}; {restart}")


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
    for mode in each_mode(tuned):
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
    grace_s = 5
    spinners = f"for n in 1 2 3 4; do {SPIN_ON_7} & done; wait"
    batch = {
        qos: manifest(qos.lower(), GATE + spinners, "batch", resources(qos, 0.5))
        for qos in ("Burstable", "Guaranteed")
    }
    for pod in batch.values():
        pod["spec"]["terminationGracePeriodSeconds"] = grace_s
    # This one has to be killed.
    command = batch["Burstable"]["spec"]["containers"][0]["command"]
    command[-1] = command[-1].replace("trap exit TERM", "")
    critical = manifest("critical", f"{GATE}sleep 2; {SPIN_ON_7}", "critical", cpu("2"))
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
    _, batch = tuned.start_pods(
        manifest("critical", GATE + SPIN_ON_7, "critical", cpu("2")),
        manifest("batch", SPIN_ON_7, "batch"),
    )
    usage = f"$(grep usage_usec {batch}/cpu.stat)"
    next_turn = f"""
        before={usage} seconds=0
        while [ "{usage}" = "$before" -a $seconds -lt 60 ]; do
            sleep 5; seconds=$((seconds + 5))
        done
        echo $seconds
    """
    tuned.run("touch /run/notes/go; sleep 5")
    for _ in range(2):
        waited_s = int(tuned.run(next_turn))
        print(f"it waited for up to {waited_s} s")
        assert waited_s < 60


def test_under_contention_critical_wins_system_is_served_and_limits_hold(tuned):
    everywhere = f"for n in 1 2 3 4 5 6 7 8; do {SPIN} & done; wait"
    critical, batch, system, limited, _ = tuned.start_pods(
        manifest(
            "critical", GATE + SPIN_ON_7, "critical", cpu("2"), NVIDIA_VISIBLE_DEVICES="GPU-1"
        ),
        manifest(
            "batch", GATE + f"for n in 1 2 3 4; do {SPIN_ON_7} & done; wait", "batch", cpu("3")
        ),
        manifest("system", GATE + SPIN_ON_7, namespace="kube-system"),
        manifest("limited", GATE + f"taskset 20 sh -c '{SPIN}'", "critical", cpu("300m", "300m")),
        manifest("flood", f"until [ -e /notes/flood ]; do sleep 1; done; {everywhere}", "critical"),
    )
    print("critical, batch and system shares:", shares := tuned.shares([critical, batch, system]))
    assert shares[0] >= 0.9
    assert shares[2] >= 0.02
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
