"""An image is judged by the entry that it will boot, since it has no running kernel."""

import shutil

import pytest

from nodetune.knobs import image
from nodetune.knobs.knob import DesiredState
from nodetune.model.grub import CONFIG as GRUB_CONFIG
from nodetune.model.plan import Plan
from tests.knobs.test_kubelet_layouts import read

WITH_NOHZ_FULL, WITHOUT = "CONFIG_NO_HZ_FULL=y\n", "CONFIG_NO_HZ_IDLE=y\n"


def problems(node, **tables):
    return "\n".join(image.problems(read(node), node.desired(**tables)))


def give_the_entry(node, words):
    node.write("/etc/default/grub", f'GRUB_CMDLINE_LINUX="{words}"\n')
    node.update_grub()


@pytest.mark.parametrize(
    ("words", "tables", "cause"),
    [
        ("systemd.unified_cgroup_hierarchy=0", {}, "entry's systemd.unified_cgroup_hierarchy=0"),
        ("cgroup_disable=cpu", {"cpus": {"partition": False}}, "entry's cgroup_disable=cpu"),
        ("cgroup_disable=cpuset cgroup_disable=memory", {}, "entry's cgroup_disable=cpuset"),
        ("nohz=off", {}, "entry's nohz=off"),
        ("systemd.cpu_affinity=0-1", {}, "that systemd.cpu_affinity=0-1 sets"),
        ("hugepages=4", {"kernel": {"hugepages_2m": 8}}, "already has hugepages="),
        ("a=" + "b" * 2000, {}, "would pass 2047 characters"),
    ],
    ids=range(7),
)
def test_an_argument_of_the_entry_that_undoes_the_tuning_is_refused(node, words, tables, cause):
    assert problems(node, **tables) == ""
    give_the_entry(node, words)
    assert cause in problems(node, **tables)


@pytest.mark.parametrize("words", ["{0}=0 {0}=1", "-- {0}=0"])
def test_an_argument_that_has_no_effect_is_not_refused(node, words):
    give_the_entry(node, words.format("systemd.unified_cgroup_hierarchy"))
    assert problems(node) == ""


@pytest.mark.parametrize("word", ["cgroup_disable=memory", "cgroup-disable=rdma,pids"])
def test_an_argument_under_which_no_container_starts_is_refused(node, word):
    assert problems(node, kernel={"args": ["cgroup_disable=rdma"]}) == ""
    assert f"{word} takes away a cgroup controller" in problems(node, kernel={"args": [word]})


def test_an_old_kernel_that_is_the_default_is_refused_beside_a_new_one(node):
    node.write("/boot/vmlinuz-5.4.0", "")
    assert problems(node) == ""
    node.write(GRUB_CONFIG, node.read(GRUB_CONFIG).replace("6.12.0", "5.4.0"))
    assert "Linux 5.4.0 lacks cpu.idle" in problems(node)


@pytest.mark.parametrize("path", ["/boot/config-6.12.0", "/usr/lib/modules/6.12.0/config"])
@pytest.mark.parametrize(("own", "newer"), [(WITHOUT, WITH_NOHZ_FULL), (WITH_NOHZ_FULL, WITHOUT)])
def test_nohz_full_follows_the_default_kernel_and_not_the_newest(node, path, own, newer):
    node.write(path, own)
    node.write("/boot/vmlinuz-6.14.0", "")
    node.write("/boot/config-6.14.0", newer)
    assert read(node).can_stop_the_tick == (own == WITH_NOHZ_FULL)


def test_an_unmounted_boot_is_not_taken_for_one_that_awaits_grub(node):
    node.write("/etc/fstab", "LABEL=BOOT /boot ext4 defaults 0 2\n")
    shutil.rmtree(node.path("/boot/grub"))
    assert problems(node) == ""
    node.path("/boot/vmlinuz-6.12.0").unlink()
    node.path("/boot/efi").mkdir()
    assert "/boot is empty" in problems(node)
    any_shape = DesiredState(Plan.for_any_shape(node.profile))
    assert image.problems(read(node), any_shape) == []
