"""`tiers.placement = "gpu-local"`, with real pods under a real kubelet and stand-in GPUs."""

import time

import pytest

from nodetune.lab.access import HOST
from nodetune.model import paths
from nodetune.model.cpuset import CpuSet
from tests.lab.node import BURSTABLE, GPU, MANIFESTS, manifest, statuses
from tests.lab.saved_states import TUNED

AGENT = paths.AGENT_UNIT
GPUS_NODE = "4-7"
# A placed pod also keeps a reserved CPU, which no Guaranteed pod can be given.
NEAR, FAR, EVERY = f"1,{GPUS_NODE}", "0-3", "0-7"
GPUS = 30
CHECK = "pods_have_their_placement"
# With the shell's built-in commands alone, so that it reads its own status.
NOTE_CPUS = """
note() {
    while read key cpus; do
        [ $key = Cpus_allowed_list: ] && echo $NAME $cpus >> /notes/cpus
    done < /proc/self/status
}
note
"""


@pytest.fixture(scope="module")
def placing(boot):
    lab = boot(TUNED, sockets=2)
    lab.nodetune("apply", *lab.profile('tiers.placement = "gpu-local"'), "--yes")
    assert lab.run("cat /sys/devices/system/node/node1/cpulist").strip() == GPUS_NODE
    lab.start_device_plugin("1 " * GPUS)
    return lab


@pytest.fixture
def node(placing):
    yield placing
    placing.run(f"systemctl start {AGENT}")
    placing.remove_pods()


def noting(name, resources=GPU, tier=None, again=True):
    """A pod that notes its CPUs as its first act, and then twice a second."""
    script = "while :; do note; sleep 0.5; done" if again else "sleep 99999"
    pod = manifest(name, script, tier, resources)
    pod["spec"]["containers"][0]["command"][2] = (
        NOTE_CPUS + pod["spec"]["containers"][0]["command"][2]
    )
    return pod


def noted(node):
    return [tuple(line.split()) for line in node.run("cat /run/notes/cpus").splitlines()]


def wait_for_cpus(node, name, cpus):
    node.wait_for(f"grep '^{name} ' /run/notes/cpus | tail -1 | grep -x '{name} {cpus}'")


def test_30_of_30_gpu_pods_are_on_their_local_cpus_at_their_first_act(node):
    node.start_pods(*(noting(f"pod-{n}", again=False) for n in range(GPUS)))
    assert [cpus for _, cpus in noted(node)] == [NEAR] * 30


def test_it_stays_there_through_reconciles_a_reload_and_restarts(node):
    node.start_pods(noting("trainer"))
    for event in ("daemon-reload", f"restart {AGENT}", f"kill -s KILL {AGENT}", "restart kubelet"):
        node.run(f"systemctl {event}")
        node.wait_for_kubelet()
        time.sleep(12)  # the kubelet rewrites each container's cpuset every 10 s
    node.run(f"systemctl stop {AGENT}; systemctl daemon-reload; sleep 12")
    assert len(seen := noted(node)) > 40
    assert set(seen) == {("trainer", NEAR)}


def test_batch_pods_are_kept_away_and_status_and_verify_say_so(node):
    trainer, _ = node.start_pods(noting("trainer"), noting("batch", BURSTABLE, "batch"))
    wait_for_cpus(node, "batch", FAR)
    pods = {pod["name"]: pod for pod in node.nodetune("status")["pods"]}
    shown = pods[f"trainer-{HOST}"]
    assert (shown["placement"], shown["placement_reason"]) == (NEAR, "near its GPUs")
    assert pods[f"batch-{HOST}"]["placement"] == FAR
    assert node.run(f"cat {trainer}/cpuset.mems.effective").strip() == "0-1"
    assert statuses(node.nodetune("verify", "--quick"))[CHECK] == "pass"
    node.run(f"systemctl stop {AGENT}; echo {FAR} > {trainer}/cpuset.cpus")
    assert f"has CPUs {FAR}, and should have CPUs {NEAR}" in node.failed_checks("--quick")[CHECK]


@pytest.mark.parametrize(
    ("agent", "sizes"), [("start", (4, 3)), ("stop", (4,))], ids=["agent running", "agent stopped"]
)
def test_no_placed_pod_is_ever_on_a_guaranteed_pods_cpus(node, agent, sizes):
    # They request no CPU, so that a Guaranteed pod can be given every isolated one.
    small = {"requests": {"memory": "16Mi"}}
    node.start_pods(noting("trainer", {**GPU, **small}), noting("batch", small, "batch"))
    wait_for_cpus(node, "batch", FAR)
    node.run(f"systemctl {agent} {AGENT}")
    for cpus in sizes:
        node.run(": > /run/notes/cpus; rm -f /run/notes/owner")
        node.start_pods(noting("owner", {"limits": {"cpu": cpus, "memory": "64Mi"}}))
        time.sleep(12)
        seen = noted(node)
        seen = seen[[name for name, _ in seen].index("owner") :]
        own = CpuSet.parse(seen[0][1])
        print(agent, set(seen))
        assert len(own) == cpus
        assert {name for name, _ in seen} == {"owner", "trainer", "batch"}
        assert {name for name, used in seen if CpuSet.parse(used) & own} == {"owner"}
        node.run(f"rm {MANIFESTS}/owner.json")
        node.wait_for('grep \'"defaultCpuSet":"0-7"\' /var/lib/kubelet/cpu_manager_state')
        wait_for_cpus(node, "trainer", NEAR if agent == "start" else EVERY)


def test_off_and_rollback_give_the_pods_every_cpu_again(placing):
    [trainer] = placing.start_pods(noting("trainer"))
    placing.run(f"{paths.PROGRAM} off")
    wait_for_cpus(placing, "trainer", EVERY)
    placing.run("systemctl daemon-reload; : > /run/notes/cpus; sleep 3")
    assert set(noted(placing)) == {("trainer", EVERY)}
    placing.run(f"{paths.PROGRAM} on")
    wait_for_cpus(placing, "trainer", NEAR)

    placing.nodetune("rollback", "--yes", expect=3)
    assert placing.run(f"cat {trainer}/cpuset.cpus.effective").strip() == EVERY
    assert "nodetune-follow" not in placing.run("systemctl list-units --state=active")
