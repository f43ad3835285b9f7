"""A cpuset that someone else has set stays, and a container is never confined as a host service."""

import json
import re
import shutil
import subprocess

import pytest

from nodetune.model import paths
from nodetune.node.apply.scheduling import Consent
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.pods.container_units import SEEN
from tests.node.knobs.test_host_slices import CGROUPS, UNITS, cpus_of, drop_in, install_slurm, start
from tests.verify.stand_in_host import StandInHost

ID = "3f4e8a1b9c0d" + "7" * 52
TWO_CORES = {"cpus": {"housekeeping": "0-1,4-5"}}


def apply_under_work(node, **tables):
    return node.converge(node.desired(**tables), Consent.GIVEN)[0]


def start_with_parents(node, cgroup):
    parts = cgroup.split("/")
    cgroups = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
    start(node, *cgroups)
    return cgroups


@pytest.mark.parametrize(
    "cgroup", ["storage.slice", "system.slice", "system.slice/weka.service", "a.slice/a-b.slice"]
)
def test_a_running_units_cpuset_on_the_cpus_of_pods_is_refused_by_name(node, cgroup):
    start(node, cgroup, cpus="2-4")
    unit = cgroup.rpartition("/")[2]
    assert re.search(f"{unit} has the CPUs 2-4 .* gives 2-3 to pods", node.problems())


@pytest.mark.parametrize(
    "path", [f"{UNITS}/storage.slice", "/etc/systemd/system.control/storage.slice.d/50-Cpus.conf"]
)
def test_a_cpuset_in_a_file_is_refused_before_its_unit_starts(node, path):
    node.write(path, "[Slice]\nAllowedCPUs=1 5\n")
    assert f"storage.slice has the CPUs 1,5 by AllowedCPUs= in {path}" in node.problems()
    assert node.problems(**TWO_CORES) == ""


def test_a_service_that_may_use_every_cpu_may_have_any_cpuset(node):
    start(node, "system.slice/weka.service", cpus="2-3")
    start(node, f"system.slice/docker-{ID}.scope", cpus="6-7")
    assert node.problems(host={"unconfined_units": ["weka"]}) == ""


@pytest.mark.parametrize("cpus", ["1,5", "0-1,4-5"])
@pytest.mark.parametrize("unit", ["storage.slice", "system.slice"])
def test_a_cpuset_within_housekeeping_outlasts_apply_and_rollback(node, unit, cpus):
    start(node, unit, cpus=cpus)
    before = node.persistent_files()
    node.apply(**TWO_CORES)
    assert (cpus_of(node, unit), drop_in(node, unit)) == ([cpus], [])
    assert node.apply(**TWO_CORES)[0] == []
    node.rollback()
    assert (cpus_of(node, unit), node.persistent_files()) == ([cpus], before)


def test_a_boot_gives_a_slice_back_the_cpuset_that_our_drop_in_overrode(node):
    node.apply()
    node.write(f"{UNITS}/storage.slice", "[Slice]\nAllowedCPUs=2-3\n")
    start(node, "storage.slice", cpus="0,4")
    node.converge(node.desired(), Consent.LOCAL)
    assert (cpus_of(node, "storage.slice"), drop_in(node, "storage.slice")) == (["2-3"], [])


def test_rollback_leaves_a_slice_that_has_not_started_its_own_cpuset(node):
    node.write(f"{UNITS}/storage.slice", "[Slice]\nAllowedCPUs=4\n")
    node.apply()
    node.rollback()
    assert [c for c in node.commands if "storage.slice" in c and not c.endswith("CPUs=4")] == []


def test_our_own_cpusets_follow_each_change_of_housekeeping(node):
    start(node, "azure.slice")
    for tables, cpus in [({}, "0,4"), (TWO_CORES, "0-1,4-5"), ({}, "0,4")]:
        assert node.problems(**tables) == ""
        node.apply(**tables)
        assert cpus_of(node, "azure.slice") == [cpus]
    node.rollback()
    assert node.problems() == ""


@pytest.mark.parametrize(
    "cgroup",
    [
        f"system.slice/docker-{ID}.scope",
        f"machine.slice/machine-libpod_pod_{ID}.slice/libpod-{ID}.scope",
        f"system.slice/web.service/libpod-payload-{ID}",
        f"user.slice/user-1000.slice/user@1000.service/user.slice/libpod-{ID}.scope",
        "jobs.slice/unheard-of-runtime.scope",
    ],
    ids=["docker", "podman's pod", "quadlet", "rootless", "unknown"],
)
def test_a_running_container_keeps_every_cpu_and_the_service_beside_it_does_not(node, cgroup):
    node.write("/run/systemd/transient/unheard-of-runtime.scope", "[Scope]\nDelegate=yes\n")
    cgroups = start_with_parents(node, cgroup)
    start(node, beside := f"{cgroups[0]}/cron.service")
    apply_under_work(node)
    assert cpus_of(node, *cgroups, beside) == ["0-7"] * len(cgroups) + ["0,4"]
    assert apply_under_work(node) == []


def test_a_container_that_has_ended_by_the_time_of_the_change_can_come_back(node):
    before = node.persistent_files()
    start(node, scope := f"system.slice/nerdctl-{ID}.scope")
    assert any("slice.d" in change for change in node.apply()[1])
    shutil.rmtree(node.path(f"{CGROUPS}/{scope}"))
    node.converge(node.desired(), Consent.LOCAL)
    assert (cpus_of(node, "system.slice"), drop_in(node, "system.slice")) == (["0-7"], [])
    node.rollback()
    assert node.persistent_files() == before


def test_a_damaged_list_of_container_units_is_replaced_and_a_later_releases_is_refused(node):
    start(node, f"system.slice/docker-{ID}.scope")
    apply_under_work(node)
    whole = node.read(SEEN)
    node.write(SEEN, whole[:-9])
    assert apply_under_work(node) == [f"write {SEEN}"]
    assert node.read(SEEN) == whole
    node.write(SEEN, json.dumps({**json.loads(whole), "version": 99}))
    assert SEEN in node.problems()


def test_docker_that_comes_later_frees_its_slice_and_verify_agrees(node):
    start(node, "system.slice/cron.service")
    host = StandInHost.tuned(node)
    node.write("/usr/bin/dockerd", "")
    assert "node_matches_its_plan" in host.failures()
    node.apply()
    assert cpus_of(node, "system.slice", "system.slice/cron.service") == ["0-7", "0,4"]
    start(node, scope := f"system.slice/docker-{ID}.scope")
    task = {"name": "python", "pid": 9, "cgroup": scope, "cpus": "1-3", "realtime": False}
    host.audit["intruders"] = [task]
    assert host.failures() == {}
    start(node, "system.slice/cron.service")
    assert "cron.service" in host.failures()["host_slices_are_on_housekeeping_cpus"]


def test_an_image_with_docker_is_baked_and_verified_with_its_slice_free(node, nodetune):
    node.write("/usr/bin/dockerd", "")
    assert nodetune("bake", "--root", node.root, "--machine", "example").returncode == 0
    assert drop_in(node, "system.slice") == []
    verified = nodetune("verify", "--root", node.root)
    assert verified.returncode == 0, verified.stdout


def test_a_container_that_an_earlier_release_confined_beside_slurm_is_freed(node):
    install_slurm(node)
    node.apply()
    earlier = f"{paths.UNIT_FOLDER}/docker-.scope.d/90-nodetune.conf"
    assert not node.path(earlier).exists()
    node.write(earlier, "[Scope]\nAllowedCPUs=\nAllowedCPUs=0,4\n")
    start(node, scope := f"system.slice/docker-{ID}.scope", cpus="0,4")
    node.converge(DesiredState(node.platform().plan), Consent.GIVEN)
    assert cpus_of(node, scope) == ["0-7"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_reads_the_drop_ins_as_freeing_containers_and_keeping_cpusets(node):
    for program in ("dockerd", "podman"):
        node.write(f"/usr/bin/{program}", "")
    node.write("/etc/docker/daemon.json", '{"cgroup-parent": "ci-jobs.slice"}')
    node.write("/etc/containers/systemd/web.container", "[Container]")
    free = ["system", "machine", "machine-libpod_pod_1", "user", "user-1000", "ci", "ci-jobs"]
    due = {f"{name}.slice": "" for name in free} | {"web.service": "", "user@1000.service": ""}
    due |= dict.fromkeys(["cron.service", "later.slice", "system-getty.slice"], "0 4")
    own = {"storage.slice": "[Slice]\nAllowedCPUs=4\n", "weka.service": "AllowedCPUs=4\n"}
    for unit in (*due, *own):
        service = "[Service]\nExecStart=/bin/true" * unit.endswith("service")
        node.write(f"{UNITS}/{unit.replace('@1000', '@')}", f"{service}\n{own.get(unit, '')}")
    due |= dict.fromkeys(own, "4")
    node.apply()
    dump = subprocess.run(
        [shutil.which("systemd-analyze"), "verify", "--man=no", f"--root={node.root}", *due],
        env={"SYSTEMD_LOG_LEVEL": "debug"}, capture_output=True, text=True,
    ).stdout  # fmt: skip
    found = dict(re.findall(r"(?s)-> Unit (\S+):\n.*?\tAllowedCPUs: ([^\n]*)", dump))
    assert {unit: found.get(unit) for unit in due} == due
