"""Which host units are confined, with and without Slurm, and on a kernel without nohz_full."""

import json
import re
import shutil
import subprocess

import pytest

from nodetune.model import paths
from nodetune.model.cpuset import CpuSet
from nodetune.node.apply.local import this_node
from nodetune.node.apply.scheduling import Consent
from nodetune.node.boot.grub_files import CONFIG as GRUB_CONFIG
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.probes.threads import Thread
from nodetune.planning.slurm import abstract_cpus
from tests.verify.stand_in_host import StandInHost

CGROUPS, UNITS = "/sys/fs/cgroup", "/usr/lib/systemd/system"
JOBS = "system.slice/slurmstepd.scope"
NOHZ_FULL = "/sys/devices/system/cpu/nohz_full"


def start(node, *cgroups, cpus="0-7"):
    for cgroup in cgroups:
        node.write(f"{CGROUPS}/{cgroup}/cgroup.events", "populated 1\n")
        node.write(f"{CGROUPS}/{cgroup}/cpuset.cpus.effective", f"{cpus}\n")


def cpus_of(node, *cgroups):
    return [node.read(f"{CGROUPS}/{name}/cpuset.cpus.effective").strip() for name in cgroups]


def drop_in(node, unit):
    lines = node.read(f"{paths.UNIT_FOLDER}/{unit}.d/90-nodetune.conf").splitlines()
    return [line for line in lines if line.startswith("AllowedCPUs")][-1:]


def install_slurm(node):
    node.write(f"{UNITS}/slurmd.service", "[Service]\nExecStart=/usr/sbin/slurmd -D\nDelegate=yes")
    start(node, JOBS, "system.slice/slurmd.service", "system.slice/cron.service")


def remove_kubernetes(node):
    for unit in ("kubelet.service", "containerd.service"):
        node.path(f"{UNITS}/{unit}").unlink()
        node.stop(unit)
    shutil.rmtree(node.path("/var/lib/kubelet"))


def test_every_top_level_slice_but_the_pods_is_confined_with_no_reload(node):
    node.run_pod(gpu=True)
    start(node, "azure.slice", "kubepods.slice", paths.UNCONFINED_SLICE)
    node.write(f"{UNITS}/machine.slice", "[Unit]")
    node.converge(node.desired(), Consent.GIVEN)
    assert cpus_of(node, "azure.slice", "machine.slice") == ["0,4", "0,4"]
    assert cpus_of(node, "kubepods.slice", paths.UNCONFINED_SLICE) == ["0-7", "0-7"]
    assert "systemctl daemon-reload" not in node.commands


def test_rollback_frees_the_slices_that_appeared_later(node):
    start(node, "azure.slice")
    node.apply()
    later = ("later.slice", "user.slice/user-0.slice")
    start(node, *later, cpus="0,4")
    assert node.apply()[0] == []
    node.rollback()
    assert cpus_of(node, "azure.slice", *later) == ["0-7"] * 3


def test_the_pods_are_exempt_before_the_rule_comes_and_until_it_has_gone(node):
    rule, exemption = (
        f"{paths.UNIT_FOLDER}/{n}.d/90-nodetune.conf" for n in ("slice", "kubepods.slice")
    )
    done = node.apply()[0]
    assert done.index(f"write {exemption}") < done.index(f"write {rule}")
    done = node.rollback()[0]
    assert done.index(f"remove {rule}") < done.index(f"remove {exemption}")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("has_slurm", [False, True])
def test_systemd_applies_the_drop_ins_to_the_host_and_to_no_pod_or_job(node, has_slurm):
    if has_slurm:
        install_slurm(node)
    node.apply(host={"unconfined_units": ["loader"]})
    pods = ["kubepods", "kubepods-pod1", "kubepods-burstable", "kubepods-burstable-pod1"]
    due = {f"{name}.slice": "" for name in (*pods, "unconfined")}
    due |= dict.fromkeys(["later.slice", "system-getty.slice", "user.slice"], "0 4")
    due |= dict.fromkeys(["slurmd.service", "loader.service", paths.PROBE_UNIT], "")
    due |= {"system.slice": "" if has_slurm else "0 4", "cron.service": "0 4" if has_slurm else ""}
    for unit in due:
        node.write(
            f"{UNITS}/{unit}", "[Service]\nExecStart=/bin/true" * unit.endswith("service") + "\n"
        )
    dump = subprocess.run(
        [shutil.which("systemd-analyze"), "verify", "--man=no", f"--root={node.root}", *due],
        env={"SYSTEMD_LOG_LEVEL": "debug"}, capture_output=True, text=True,
    ).stdout  # fmt: skip
    found = dict(re.findall(r"(?s)-> Unit (\S+):\n.*?\tAllowedCPUs: ([^\n]*)", dump))
    assert {unit: found.get(unit) for unit in due} == due


def test_verify_names_a_slice_that_is_not_confined(node):
    start(node, "azure.slice")
    host = StandInHost.tuned(node)
    assert host.failures() == {}
    start(node, "azure.slice")
    assert "azure.slice" in host.failures()["host_slices_are_on_housekeeping_cpus"]


@pytest.mark.parametrize("has_kubelet", [True, False])
def test_bake_leaves_slurms_jobs_their_cpus(node, nodetune, has_kubelet):
    install_slurm(node)
    if not has_kubelet:
        remove_kubernetes(node)
    done = nodetune("bake", "--root", node.root, "--machine", "example")
    assert done.returncode == 0, done.stdout
    confined = [f"AllowedCPUs={node.platform().plan.housekeeping}"]
    assert [drop_in(node, unit) for unit in ("slice", "service", "user.slice")] == [confined] * 3
    assert drop_in(node, "system.slice") == drop_in(node, "slurmd.service") == []
    assert node.path(f"{paths.UNIT_FOLDER}/{paths.AGENT_UNIT}").exists() == has_kubelet


def test_slurm_that_comes_later_gets_its_cpus_and_the_other_services_stay_confined(node):
    before = node.persistent_files()
    node.apply()
    install_slurm(node)
    node.apply()
    assert cpus_of(node, "system.slice", JOBS, "system.slice/slurmd.service") == ["0-7"] * 3
    assert cpus_of(node, "system.slice/cron.service") == ["0,4"]
    assert node.apply()[0] == []
    node.rollback()
    assert cpus_of(node, "system.slice/cron.service") == ["0-7"]
    node.path(f"{UNITS}/slurmd.service").unlink()
    assert node.persistent_files() == before


def test_a_slice_that_slurm_is_configured_to_use_is_exempt(node):
    install_slurm(node)
    node.write("/etc/slurm/cgroup.conf", "cgroupslice=hpc.slice # jobs\n")
    start(node, "hpc.slice")
    node.apply()
    assert (cpus_of(node, "hpc.slice"), drop_in(node, "hpc.slice")) == (["0-7"], [])


def test_verify_agrees_on_a_slurm_node_without_a_kubelet(node):
    install_slurm(node)
    remove_kubernetes(node)
    assert node.problems() == ""
    host = StandInHost.tuned(node)
    host.audit["kubelet_error"] = "kubelet.service is not running"
    assert host.failures() == {}
    start(node, "system.slice/cron.service")
    start(node, JOBS, cpus="0,4")
    failures = host.failures()
    assert "cron.service" in failures["host_slices_are_on_housekeeping_cpus"]
    assert "lacks CPUs 1-3,5-7" in failures["slurm_jobs_keep_their_cpus"]


@pytest.mark.parametrize(
    ("cgroup", "owner"),
    [
        (f"{JOBS}/job_1/step_0/user/task_0", "unconfined"),
        ("system.slice/slurmd.service", "unconfined"),
        ("system.slice/slurmctld.service", "host"),
    ],
)
def test_a_job_is_no_intruder(monkeypatch, cgroup, owner):
    monkeypatch.setattr(Thread, "cgroup", cgroup)
    assert Thread(1, "python", "R", 1, False, False, 0, 0).owner == owner


def test_plan_prints_the_housekeeping_cpus_in_slurms_numbering(node, nodetune):
    assert str(abstract_cpus(node.platform().machine, CpuSet.parse("0,2,4,6"))) == "0-1,4-5"
    assert "Slurm: CpuSpecList=0-1\n" in nodetune("plan", "--machine", node.root).stdout
    (planned,) = json.loads(nodetune("plan", "--machine", node.root, "--json").stdout)[
        "hosts"
    ].values()
    assert (planned["housekeeping"], planned["cpu_spec_list"]) == ("0,4", "0-1")


def test_an_image_without_nohz_full_gets_the_rest_with_a_warning(node, nodetune, tmp_path):
    node.write("/boot/config-6.12.0", "CONFIG_NO_HZ_IDLE=y\n# CONFIG_NO_HZ_FULL is not set\n")
    (tmp_path / "own.toml").write_text("[cpus]\nnohz_full = true")
    refused = nodetune("bake", "--root", node.root, "--profile", tmp_path / "own.toml")
    assert (refused.returncode, node.path(paths.PLAN).exists()) == (1, False)
    baked = nodetune("bake", "--root", node.root, "--machine", "example", "--json")
    assert "CONFIG_NO_HZ_FULL" in json.loads(baked.stdout)["hosts"][str(node.root)]["warnings"][0]
    assert ("isolcpus=" in node.read(GRUB_CONFIG), "nohz_full" in node.read(GRUB_CONFIG)) == (
        True,
        False,
    )
    verified = nodetune("verify", "--root", node.root, "--json")
    assert (verified.returncode, "CONFIG_NO_HZ_FULL" in verified.stdout) == (0, True)


def test_a_node_that_boots_a_kernel_without_nohz_full_plans_without_it(node, capsys):
    host = StandInHost.tuned(node)
    node.path(NOHZ_FULL).unlink()
    plan = this_node.plan_for_this_hardware(node.platform())
    assert "CONFIG_NO_HZ_FULL" in capsys.readouterr().out
    assert [word for word in plan.kernel_args if "nohz_full" in word] == []
    node.converge(DesiredState(plan))
    node.reboot()
    checks = {check["id"]: check for check in host.verify()["checks"]}
    assert [name for name, check in checks.items() if check["status"] == "fail"] == []
    assert "CONFIG_NO_HZ_FULL" in checks["isolated_cpus_are_nohz_full"]["detail"]
    node.write(NOHZ_FULL, "(null)\n")
    assert "isolated_cpus_are_nohz_full" in host.failures()


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/etc/slurm/cgroup.conf", "CgroupSlice=hpc-jobs.slice"),
        (f"{UNITS}/slurmd.service.d/site.conf", "[Service]\nSlice=hpc-jobs.slice"),
    ],
)
def test_a_nested_slice_for_slurm_is_refused(node, path, text):
    install_slurm(node)
    assert node.problems() == ""
    node.write(path, text)
    assert f"the nested slice hpc-jobs.slice, which {path} names" in node.problems()


@pytest.mark.parametrize(
    ("folder", "section"),
    [
        ("system/service.d", "Service"),
        ("system.control/containerd.service.d", "Service"),
        ("system.conf.d", "Manager"),
    ],
)
def test_an_affinity_that_pods_would_inherit_is_refused_until_it_is_emptied(node, folder, section):
    path = f"/etc/systemd/{folder}/10-site.conf"
    node.write(path, f"[{section}]\nCPUAffinity=0-1\n")
    assert f"CPUAffinity= in {path}" in node.problems()
    node.write(f"/etc/systemd/{folder}/20-undo.conf", f"[{section}]\nCPUAffinity=\n")
    assert node.problems() == ""
