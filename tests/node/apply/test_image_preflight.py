"""An image is judged by the entry that it will boot, since it has no running kernel."""

import shutil

import pytest

from nodetune.checking.image import kernel_faults
from nodetune.model import paths
from nodetune.model.errors import InputError
from nodetune.model.plan import Plan
from nodetune.model.profile import sysctl_path
from nodetune.node.apply import image_tuning
from nodetune.node.apply.mounted_image import snapshot
from nodetune.node.apply.reads import reads_for
from nodetune.node.boot.grub_files import CONFIG as GRUB_CONFIG
from nodetune.node.knobs.boot import boot_args
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.platform import Platform
from tests.node.kubelet.test_kubelet_layouts import read
from tests.stand_ins import boot_layouts, layouts
from tests.stand_ins.node import KUBELET_CONFIG

WITH_NOHZ_FULL, WITHOUT = "CONFIG_NO_HZ_FULL=y\n", "CONFIG_NO_HZ_IDLE=y\n"


def problems(node, **tables):
    desired = node.desired(**tables)
    taken = snapshot(reads_for(node.profile), root=str(node.root))
    return "\n".join(image_tuning.problems(Platform(taken), desired))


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
    assert image_tuning.problems(read(node), any_shape) == []


def configure_kernel(node, *lines, release="6.12.0"):
    node.write(f"/boot/config-{release}", WITH_NOHZ_FULL + "\n".join(lines) + "\n")


def sysctls(**values):
    return {"kernel": {"sysctls": {name.replace("__", "."): v for name, v in values.items()}}}


THP = "/sys/kernel/mm/transparent_hugepage/enabled"


@pytest.mark.parametrize(
    ("option", "tables", "key"),
    [
        ("CPUSETS", {}, "cpuset"),
        ("FAIR_GROUP_SCHED", {"cpus": {"partition": False}}, "cpu controller"),
        ("HUGETLBFS", {"kernel": {"hugepages_2m": 8}}, "huge pages"),
        ("TRANSPARENT_HUGEPAGE", {"kernel": {"sysfs": {THP: "never"}}}, THP),
        ("CPU_FREQ", {"power": {"governor": "performance"}}, "governor performance"),
        ("CPU_FREQ_GOV_ONDEMAND", {"power": {"governor": "ondemand"}}, "governor ondemand"),
        ("PM", {"power": {"max_wake_latency_us": 5}}, "power.max_wake_latency_us"),
        ("NUMA_BALANCING", sysctls(kernel__numa_balancing=0), "kernel.numa_balancing"),
        ("NET_RX_BUSY_POLL", sysctls(net__core__busy_read=50), "net.core.busy_read"),
        ("IPV6", sysctls(net__ipv6__conf__all__forwarding=1), "net.ipv6.conf.all.forwarding"),
        ("TCP_CONG_BBR", sysctls(net__ipv4__tcp_congestion_control="bbr"), "bbr"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isupper() else "",
)
def test_a_key_that_the_kernel_was_built_without_is_refused(node, option, tables, key):
    configure_kernel(node, f"CONFIG_{option}=y")
    assert problems(node, **tables) == ""
    configure_kernel(node, f"# CONFIG_{option} is not set")
    found = problems(node, **tables)
    assert key in found
    assert f"CONFIG_{option}" in found


def test_a_generated_configuration_leaves_out_what_depends_on_something_that_is_off(node):
    header = "#\n# Automatically generated file; DO NOT EDIT.\n#"
    configure_kernel(node, header, "CONFIG_CPUSETS=y", "CONFIG_FAIR_GROUP_SCHED=y")
    assert problems(node) == ""
    assert "CONFIG_NUMA_BALANCING" in problems(node, **sysctls(kernel__numa_balancing=0))


def test_a_kernel_with_64k_pages_has_no_huge_pages_of_1g(node):
    configure_kernel(node, "CONFIG_ARM64_64K_PAGES=y")
    assert problems(node, kernel={"hugepages_2m": 8}) == ""
    assert "no huge pages of 1G" in problems(node, kernel={"hugepages_1g": 1})


def test_a_value_that_no_kernel_takes_is_refused(node):
    assert "no governor performence" in problems(node, power={"governor": "performence"})
    assert "does not take off" in problems(node, kernel={"sysfs": {THP: "off"}})


def test_intel_pstate_has_its_own_powersave_governor(node):
    configure_kernel(
        node, "# CONFIG_CPU_FREQ_GOV_POWERSAVE is not set", "CONFIG_X86_INTEL_PSTATE=y"
    )
    assert problems(node, power={"governor": "powersave"}) == ""


@pytest.mark.parametrize(
    ("name", "removed_in"),
    [
        ("kernel.sched_latency_ns", "5.13"),
        ("kernel.sched_migration_cost_ns", "5.13"),
        ("kernel.numa_balancing_scan_delay_ms", "5.13"),
        ("net.ipv4.tcp_tw_recycle", "4.12"),
        ("kernel.sched_child_runs_first", "6.7"),
    ],
)
def test_a_sysctl_that_linux_has_removed_is_refused(node, name, removed_in):
    found = problems(node, kernel={"sysctls": {name: 1}})
    assert f"has no sysctl {name}, which Linux {removed_in} removed" in found


def test_a_sysctl_is_taken_by_a_kernel_from_before_its_removal(node):
    node.write("/boot/vmlinuz-6.1.0", "")
    node.write(GRUB_CONFIG, node.read(GRUB_CONFIG).replace("6.12.0", "6.1.0"))
    assert problems(node, **sysctls(kernel__sched_child_runs_first=1)) == ""


def test_ipv6_sysctls_are_refused_where_the_entry_turns_ipv6_off(node):
    give_the_entry(node, "ipv6.disable=1")
    assert "ipv6.disable=1" in problems(node, **sysctls(net__ipv6__conf__all__forwarding=1))


def test_what_only_a_running_kernel_can_tell_is_listed(node):
    plan = node.desired(kernel={"sysctls": {"vm.swappiness": 1}, "sysfs": {THP: "never"}}).plan
    assert f"judged at the first boot: vm.swappiness, {THP}" in image_tuning.notes(read(node), plan)


def test_bake_looks_up_modules_and_lists_what_it_cannot_judge(node, nodetune, tmp_path):
    node.write("/lib/modules/6.12.0/modules.dep", "kernel/net/ipv4/tcp_bbr.ko.xz:\n")
    profile = tmp_path / "site.toml"
    profile.write_text('[kernel]\nmodules = ["tcp_bbr"]\nsysctls.vm.swappiness = 1')
    done = nodetune("bake", "--root", node.root, "--profile", profile)
    assert done.returncode == 0, done.stdout
    assert "judged at the first boot: vm.swappiness" in done.stdout
    assert "the module ib_core cannot be loaded" in problems(node, kernel={"modules": ["ib_core"]})


PROTECTED = {
    "vm.overcommit_memory": 1,
    "vm.panic_on_oom": 0,
    "kernel.panic": 10,
    "kernel.panic_on_oops": 1,
    "kernel.keys.root_maxkeys": 1000000,
    "kernel.keys.root_maxbytes": 25000000,
}
PROTECTS = {
    "file": lambda node: node.write(
        KUBELET_CONFIG, node.read(KUBELET_CONFIG) + "protectKernelDefaults: true\n"
    ),
    "flag": lambda node: node.write(
        "/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--protect-kernel-defaults\n"
    ),
}


def on_both(node, **tables):
    """Return the problems of the node and of its image, which must be the same."""
    for name in PROTECTED:
        node.write(sysctl_path(name), "5\n")
    found = node.problems(**tables)
    assert problems(node, **tables) == found
    return found


@pytest.mark.parametrize("way", PROTECTS)
def test_a_sysctl_on_which_the_kubelet_would_exit_is_refused(node, way):
    PROTECTS[way](node)
    assert on_both(node, kernel={"sysctls": PROTECTED}) == ""
    others = {"kernel": {"sysctls": dict.fromkeys(PROTECTED, 30)}, "cpus": {"partition": False}}
    found = on_both(node, **others)
    assert all(f"{name} = 30" in found for name in PROTECTED)


@pytest.mark.parametrize("line", ["protect-kernel-defaults: true", "profile: cis"])
def test_rke2_has_its_own_words_for_protecting_the_sysctls(node, line):
    layouts.rke2(node)
    node.write("/etc/rancher/rke2/config.yaml", line)
    assert "kernel.panic = 30" in problems(node, **sysctls(kernel__panic=30))


def test_a_profile_that_turns_the_protection_on_needs_the_sysctls_at_each_boot(node):
    protect = {"kubelet": {"config": {"protectKernelDefaults": True}}}
    assert "kernel.panic = 10" in on_both(node, **protect)
    node.write("/etc/sysctl.d/90-site.conf", "kernel/panic=10\n-vm.overcommit_memory = 1\n")
    assert on_both(node, **protect, **sysctls(kernel__panic_on_oops=1)) == ""


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"maxPods": "many"}, "maxPods: many"),
        ({"serializeImagePulls": "no"}, "serializeImagePulls: no"),
        ({"evictionHard": {"memory.free": "1Gi"}}, "no eviction signal memory.free"),
        ({"evictionSoft": {"memory.available": "1Gi"}}, "evictionSoftGracePeriod"),
    ],
)
def test_a_kubelet_key_on_which_it_would_exit_is_refused(node, config, cause):
    assert cause in on_both(node, kubelet={"config": config})


# What each release's program holds, of the texts in its loader of configuration.
CONTAINERD_2 = "\0io.containerd.nri.v1\0github.com/containerd/containerd/v2\0"
CONTAINERD_2_2 = CONTAINERD_2 + "expected containerd config version equal to or less than `%d`\0"
CONTAINERD_WITH_VERSION_4 = CONTAINERD_2_2 + "io.containerd.server.v1\0"
CONTAINERD_2_3 = CONTAINERD_WITH_VERSION_4 + "%d higher than root config version %d"


@pytest.mark.parametrize(
    ("program", "main", "imported", "refused"),
    [
        (CONTAINERD_2_3, 2, 4, True),
        (CONTAINERD_2_3, 2, 3, True),
        (CONTAINERD_2_3, 2, 2, False),
        (CONTAINERD_2_3, 4, 4, False),
        (CONTAINERD_2_3, 4, 3, False),
        (CONTAINERD_2_2, 2, 3, False),
        (CONTAINERD_2_2, 3, 4, True),
        (CONTAINERD_WITH_VERSION_4, 2, 4, False),
        (CONTAINERD_2, 2, 4, True),
        (CONTAINERD_2, 4, 4, False),
    ],
    ids=range(10),
)
def test_an_import_of_a_version_that_containerd_refuses_is_named(
    node, program, main, imported, refused
):
    path = "/etc/containerd/conf.d/99-gpu.toml"
    node.write("/usr/bin/containerd", program)
    node.write("/etc/containerd/config.toml", f'version = {main}\nimports = ["conf.d/*.toml"]\n')
    node.write(path, f"version = {imported}\n")
    for tiers in (True, False):
        found = problems(node, tiers={"enabled": tiers})
        assert path in found if refused else found == ""


def test_a_node_whose_containerd_fails_on_an_import_is_told_which(node):
    node.write("/usr/bin/containerd", CONTAINERD_2_3)
    node.write("/etc/containerd/config.toml", 'version = 2\nimports = ["gpu.toml"]\n')
    node.write("/etc/containerd/gpu.toml", "version = 3\n")
    node.facts["nri"] = "on"
    assert node.problems() == ""
    node.facts["nri"] = "broken"
    assert "/etc/containerd/gpu.toml" in node.problems()


def choose_by_processor(node):
    """Two kernels, of which the processor's maker decides, as in AKS's images for Arm64."""
    entries = [
        boot_layouts.entry(title, "ro $grace_args", release=release)
        for title, release in (("Grace", "6.14.0"), ("Other", "6.12.0"))
    ]
    node.write("/boot/vmlinuz-6.14.0", "")
    choice = (
        "smbios --type 4 --get-string 7 --set maker\n"
        "if [ x$maker = xNVIDIA ]; then\n"
        '  set default=Grace; set grace_args="iommu.passthrough=1"\n'
        'else\n  set default=Other; set grace_args=""\nfi\n'
    )
    node.write(
        GRUB_CONFIG,
        boot_layouts.section("10_by_processor", choice)
        + boot_layouts.section("10_linux", "".join(entries))
        + "source custom.cfg\n",
    )


def test_both_entries_that_the_hardware_chooses_between_get_the_arguments(node):
    choose_by_processor(node)
    assert problems(node) == ""
    desired, before = node.desired(), read(node)
    baked = before.after(
        [change for step in image_tuning.steps(before, desired) for change in step.now]
    )
    assert baked.snapshot.files[GRUB_CONFIG].count("isolcpus=managed_irq,1-3,5-7") == 2
    assert list(kernel_faults(baked, desired.plan)) == []
    text = "".join(baked.snapshot.files[GRUB_CONFIG].rsplit("rcu_nocbs=1-3,5-7", 1))
    node.write(GRUB_CONFIG, text)
    with pytest.raises(InputError, match="can each start, and their arguments differ"):
        list(kernel_faults(read(node), desired.plan))


def test_each_kernel_and_entry_that_the_hardware_can_choose_is_judged(node):
    choose_by_processor(node)
    configure_kernel(node, "# CONFIG_CPUSETS is not set")
    assert "Linux 6.12.0 was built without CONFIG_CPUSETS" in problems(node)
    node.write(GRUB_CONFIG, node.read(GRUB_CONFIG).replace('grace_args=""', "grace_args=nohz=off"))
    assert "entry's nohz=off" in problems(node)


def test_a_node_whose_hardware_chooses_the_entry_gets_a_trial_boot(node):
    node.write("/etc/default/grub", "GRUB_CMDLINE_LINUX='$grace_args'\n")
    choose_by_processor(node)
    assert node.problems() == ""
    changes = boot_args.changes(node.platform(), node.desired())
    assert "write /boot/grub/custom.cfg" in map(str, changes)


def test_bake_and_verify_refuse_an_image_for_the_same_causes(node, nodetune, tmp_path):
    profile = tmp_path / "site.toml"
    profile.write_text('[kernel.sysctls]\n"kernel.panic" = 30')
    assert nodetune("bake", "--root", node.root, "--profile", profile).returncode == 0
    PROTECTS["file"](node)
    node.write("/usr/bin/containerd", CONTAINERD_2_3)
    node.write("/etc/containerd/config.toml", 'version = 2\nimports = ["gpu.toml"]\n')
    node.write("/etc/containerd/gpu.toml", "version = 4\n")
    # As an earlier release would have baked it.
    removed = '"kernel.sched_latency_ns": 1, "kernel.panic"'
    node.write(paths.PLAN, node.read(paths.PLAN).replace('"kernel.panic"', removed))
    for command in ("bake", "verify"):
        done = nodetune(command, "--root", node.root, "--json")
        said = done.stdout + done.stderr
        assert done.returncode
        assert [c for c in ("kernel.panic", "sched_latency_ns", "gpu.toml") if c not in said] == []
