"""Commands, flags, profile keys and Python functions."""

import json
import re
import subprocess
import sys
import tomllib

import pytest

from tests.release.chroot_node import PROGRAM, RELEASE

CHANGE = (
    "--limit --dry --reboot --reboot-timeout --max-unavailable --kubeconfig --context --no-drain "
    "--drain-timeout --gpu-pods defer wait evict --gpu-timeout --evict-unmanaged --yes "
    "--allow-local --json"
)
# Each flag, followed by its choices.
FLAGS = {
    "plan": "--limit --machine --profile --out --json --gke",
    "capture": "--limit --out",
    "inventory": "--kubeconfig --context --selector --user "
    "--address InternalIP ExternalIP Hostname",
    "apply": f"--profile {CHANGE}",
    "rollback": CHANGE,
    "status": "--limit --json",
    "verify": "--limit --root --profile --quick --gate all node --allow-skip jitter pods "
    "--baseline --json --junit --html",
    "bake": "--limit --root --machine --profile --dry --allow-local --json",
    "gpu top": "--limit --once",
    "gpu diagnose": "--limit --window --record --json",
    "cluster serve": "--kubeconfig --context --namespace --evict --hpa --cooldown --interval "
    "--scheme packing correlation prediction --node-port --prometheus --scrape-interval "
    "--source-token-file --address --port --token-file --tls-cert --tls-key --client-ca "
    "--client-name",
    "cluster manifests": "--image --namespace --evict --hpa-ca",
    "cluster check": "--node-groups --json",
    "cluster replay": "--replicas --max-replicas --cold-start --request-seconds --chart --json",
    "cluster tier-policy": "--critical --normal --batch --profile --api-version v1beta1 v1",
    "bench": "--limit --quick --baseline --chart --json",
    "lab up": "--dir --release --image --user-data --sockets --install-packages",
    "lab down": "--dir",
    "lab ssh": "--dir",
    "lab demo": "--install-packages",
}
KNOBS = """toolkit plan boot_args first_boot irqbalance irqs workqueues sysctls power slices
containerd agent kubelet gpu_sampler features"""
EVERY_KEY = """
first_boot = "reboot"
cpus = {partition = true, housekeeping = "0,96", isolation = "domain", nohz_full = false}
power = {governor = "performance", max_wake_latency_us = 5}
metrics = {address = "192.0.2.1", port = 1000, token_file = "/etc/token"}
gpu = {sampler = false, port = 1001}
limits = {timer_p99_us = 1, timer_max_us = 2, gap_max_us = 3}

[tiers]
enabled = true
gate = "strict"
label = "example.com/tier"
gpu_pods = "normal"
critical_namespaces = ["a"]
batch_namespaces = ["b"]
system_namespaces = ["c"]
may_claim_critical = ["d-*"]

[kernel]
args = ["iommu=pt"]
sysctls = {"vm.swappiness" = "10"}
hugepages_2m = 4
hugepages_1g = 2

[kubelet]
policy_options = ["full-pcpus-only", "strict-cpu-reservation", "prefer-align-cpus-by-uncorecache"]
topology_policy = "restricted"
"""
OTHER_CHOICES = [
    'first_boot = "defer"\ncpus = {housekeeping_cores = 2, isolation = "none"}\n'
    'kubelet = {topology_policy = "none"}\ntiers = {enabled = false, gpu_pods = "critical"}',
    'cpus = {isolation = "managed_irq"}\nkubelet = {topology_policy = "best-effort"}\n'
    'tiers = {gate = "open"}',
]


@pytest.mark.parametrize("command", FLAGS)
def test_each_command_keeps_its_flags_and_their_choices(nodetune, command):
    done = nodetune(*command.split(), "--help")
    # What stands before each option's description.
    usages = re.findall(r"(?m)^  (-\S+(?: \S+)*)", done.stdout)
    words = set(re.findall(r"[\w-]+", " ".join(usages).lower()))
    assert (done.returncode, set(FLAGS[command].lower().split()) - words) == (0, set())


@pytest.mark.parametrize("text", [EVERY_KEY, *OTHER_CHOICES])
def test_each_profile_key_reaches_the_plan(nodetune, tmp_path, text):
    (tmp_path / "site.toml").write_text(f"version = 1\n{text}")
    done = nodetune("plan", "--machine=example", "--profile=site.toml", "--out=out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    [plan] = tmp_path.glob("out/*/etc/nodetune/plan.json")
    stored = json.loads(plan.read_text())["profile"]
    for name, asked in tomllib.loads(text).items():
        found = {key: stored[name][key] for key in asked} if name != "first_boot" else stored[name]
        assert found == asked


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("inference", ["isolcpus=managed_irq", "nohz_full=", "rcu_nocbs=", "irqaffinity="]),
        ("training", ["isolcpus=managed_irq", "rcu_nocbs=", "irqaffinity="]),
        ("lowest-latency", ["isolcpus=domain", "nohz_full=", "rcu_nocbs=", "irqaffinity="]),
        ("tiers-only", []),
    ],
)
def test_each_shipped_profile_keeps_its_name_and_meaning(document, name, keys):
    [plan] = document("plan", "--machine=example", "--profile", name)["hosts"].values()
    assert [re.match(r"\w+=[a-z_]*", word)[0] for word in plan["kernel_args"]] == keys


def test_knobs_keep_the_names_that_ledgers_hold(internals):
    assert set(KNOBS.split()) - internals.knob_names() == set()


def test_bad_input_exits_with_2_and_prints_no_document(nodetune, tmp_path):
    for arguments in (["--machine", tmp_path / "absent"], ["--unheard-of"]):
        done = nodetune("plan", "--json", *arguments)
        assert (done.returncode, done.stdout) == (2, "")


def test_inventory_data_keeps_its_names(stock, host_result):
    stock.set_data(nodetune_profile="training", nodetune={"cpus": {"housekeeping": "1,5"}})
    plan = host_result("plan", stock.inventory)
    assert (plan["housekeeping"], "nohz_full" in str(plan["kernel_args"])) == ("1,5", False)
    stock.set_data(nodetune_machine=str(RELEASE / "capture.tar.gz"))
    host_result("bake", stock.inventory)
    assert "irqaffinity=0,4" in stock.read("/boot/grub/grub.cfg")


@pytest.mark.parametrize("name", ["nodetune_allow_restarts", "nodetune_allow_local"])
def test_consent_in_the_inventory_is_still_read(stock, nodetune, name):
    stock.set_data(**{name: "perhaps"})
    done = nodetune("apply", stock.inventory, "--dry")
    assert (done.returncode, name in done.stdout + done.stderr) == (2, True)


def deploy(node, call):
    script = node.inventory.with_name("deploy.py")
    script.write_text(f"from nodetune.operations import bake, rollback, tune\n{call}\n")
    command = [sys.executable, "-m", "pyinfra", "-y", node.inventory, script]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr


def test_tune_and_rollback_run_in_a_deploy(stock):
    before = stock.persistent_files()
    deploy(stock, "tune(profile='tiers-only')")
    assert json.loads(stock.read("/etc/nodetune/plan.json"))["isolated"] == ""
    deploy(stock, "rollback()")
    assert stock.persistent_files() == before


@pytest.mark.parametrize(
    ("arguments", "isolated"),
    [("", ""), (f"profile='training', machine={str(RELEASE / 'capture.tar.gz')!r}", "1-3,5-7")],
    ids=["any shape", "a capture"],
)
def test_bake_runs_in_a_deploy(stock, arguments, isolated):
    deploy(stock, f"bake({arguments})")
    assert json.loads(stock.read("/etc/nodetune/plan.json"))["isolated"] == isolated


def test_the_nodes_own_commands_switch_tuning_off_and_on(tuned, nodetune, host_result):
    nodetune("apply", tuned.inventory, "--profile", RELEASE / "profile.toml", "--yes")

    def run(command):
        return subprocess.check_output(tuned.command(f"{PROGRAM} {command}"), text=True)

    assert "1-3,5-7" in run("status")
    for command, state, swappiness in (("off", "off", "60"), ("on", "tuned", "10")):
        run(command)
        assert tuned.read("/proc/sys/vm/swappiness").strip() == swappiness
        assert host_result("status", tuned.inventory)["state"] == state
