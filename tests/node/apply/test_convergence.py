"""What holds for all the knobs together."""

import itertools
import tomllib

import pytest

from nodetune.files.resources import shipped
from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.apply.scheduling import schedule
from nodetune.node.knobs.knob import DesiredState
from tests.stand_ins.node import StandInNode

PROFILES = {
    path.stem: tomllib.loads(path.read_text())
    for path in (shipped("inventory") / "profiles").iterdir()
}
CONTAINERD = "/etc/containerd/config.toml"


def test_a_second_apply_changes_and_runs_nothing(node):
    assert node.problems() == ""
    node.apply()
    node.reboot()
    node.commands.clear()
    assert node.apply() == ([], [])
    assert node.commands == []


def test_rollback_leaves_every_file_and_setting_as_it_was(node):
    before = node.persistent_files()
    node.apply(tiers={"gate": "strict"})
    assert node.persistent_files() != before
    node.rollback()
    assert node.persistent_files() == before
    assert not node.path("/var/lib/nodetune").exists()
    assert node.read("/proc/sys/vm/stat_interval") == "1\n"
    assert node.read("/sys/fs/cgroup/system.slice/cpuset.cpus.effective") == "0-7\n"


def test_rollback_keeps_other_peoples_later_edits(node):
    node.apply()
    nvidia = (
        '\n[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]\nruntime_type = "x"\n'
    )
    node.write(CONTAINERD, node.read(CONTAINERD) + nvidia)
    node.write("/etc/default/kubelet", node.read("/etc/default/kubelet").replace('="', '="--v=4 '))
    assert node.apply()[0] == []
    node.rollback()
    plugins = tomllib.loads(node.read(CONTAINERD))["plugins"]
    assert list(plugins) == ["io.containerd.grpc.v1.cri"]
    assert "nvidia" in plugins["io.containerd.grpc.v1.cri"]["containerd"]["runtimes"]
    assert node.read("/etc/default/kubelet") == 'KUBELET_EXTRA_ARGS="--v=4"\n'


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(PROFILES, 2)))
def test_a_change_of_profile_leaves_nothing_of_the_first(node, tmp_path, first, second):
    fresh = StandInNode(tmp_path / "fresh")
    fresh.apply(**PROFILES[second])
    node.apply(**PROFILES[first])
    node.apply(**PROFILES[second])
    assert node.persistent_files() == fresh.persistent_files()
    for path in ("/proc/irq/24/smp_affinity_list", "/sys/fs/cgroup/system.slice/cpu.weight"):
        assert node.read(path) == fresh.read(path)


def test_tiers_only_needs_no_reboot_and_leaves_the_kubelet_alone(node):
    node.run_pod()
    done, pending = node.apply(**PROFILES["tiers-only"])
    assert pending == []
    assert not [change for change in done if "kubelet" in change or "GRUB" in change]


def test_nothing_that_could_cost_a_gpu_happens_under_gpu_pods(node):
    node.run_pod(gpu=True)
    pending = node.apply(tiers={"gate": "strict"})[1]
    assert {"reload systemd", "restart containerd.service"} <= set(pending)
    assert not [c for c in node.commands if "daemon-reload" in c or "restart containerd" in c]
    assert "reload systemd" in node.apply(tiers={"gate": "strict"})[1]


@pytest.mark.parametrize(
    "failing",
    [
        "grub-mkconfig",
        "restart irqbalance",
        "set-property",
        "restart containerd",
        "restart nodetune-agent",
        "stop kubelet",
        "restart kubelet",
    ],
)
def test_the_next_run_finishes_one_that_died(node, tmp_path, failing):
    whole = StandInNode(tmp_path / "whole")
    whole.apply()
    node.failing = failing
    with pytest.raises(NodetuneError):
        node.apply()
    node.failing, node.commands = None, []
    node.apply()
    assert [command for command in node.commands if failing in command]
    assert node.persistent_files() == whole.persistent_files()
    assert node.apply()[0] == []


def test_a_configuration_that_containerd_rejects_is_never_installed(node):
    before, node.failing = node.read(CONTAINERD), "config dump"
    with pytest.raises(NodetuneError):
        node.apply()
    assert node.read(CONTAINERD) == before


@pytest.mark.parametrize(
    ("config", "table"),
    [
        ("", "io.containerd.nri.v1.nri"),
        ('root = "/data"\n', "nri"),
        (
            'version = 3\n[plugins."io.containerd.nri.v1.nri"]\ndisable = true\n',
            "io.containerd.nri.v1.nri",
        ),
    ],
)
def test_nri_is_turned_on_in_each_version_of_the_configuration(node, config, table):
    node.write(CONTAINERD, config)
    node.apply()
    assert tomllib.loads(node.read(CONTAINERD))["plugins"][table] == {"disable": False}
    assert node.apply()[0] == []
    node.rollback()
    assert node.read(CONTAINERD) == config


def test_containerd_is_left_alone_where_nri_is_on(node):
    node.facts["nri"] = "on"
    changed = [change for change in node.apply()[0] if "containerd" in change]
    assert changed == [f"write {paths.UNIT_FOLDER}/containerd.service.d/zzz-nodetune-start.conf"]


def test_a_file_that_changed_since_the_snapshot_is_not_overwritten(node):
    step = next(s for s in schedule(node.platform(), node.desired()) if s.knob.name == "containerd")
    node.write(CONTAINERD, "version = 2\n")
    with pytest.raises(NodetuneError, match="changed during this run"):
        node.execute(step.now)
    assert node.read(CONTAINERD) == "version = 2\n"


def test_an_absolute_symlink_is_followed_inside_the_root(node, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    node.path("/etc/sysctl.d").symlink_to(outside)
    node.apply()
    assert list(outside.iterdir()) == []
    assert node.path(f"{outside}/zz-nodetune.conf").exists()


def test_switching_off_undoes_the_live_knobs_and_keeps_the_rest(node):
    node.apply()
    node.reboot()
    plan = node.platform().plan
    done, pending = node.converge(DesiredState(plan, switched_off=True))
    assert pending == []
    assert f"stop {paths.AGENT_UNIT}" in done
    assert node.read("/sys/devices/virtual/workqueue/cpumask") == "ff\n"
    assert not node.path("/etc/systemd/system/system.slice.d").exists()
    assert node.platform().kubelet.settings()["cpuManagerPolicy"] == "static"
