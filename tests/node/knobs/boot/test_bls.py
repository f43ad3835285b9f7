"""Boot entries as RHEL, Rocky and Amazon Linux 2023 have them, on files."""

import shutil

import pytest

from nodetune.node.linux import cmdline

ENTRIES = "/boot/loader/entries"
OURS = "isolcpus=managed_irq,1-3,5-7 nohz_full=1-3,5-7 rcu_nocbs=1-3,5-7 irqaffinity=0,4"
THEIRS = "root=UUID=1 ro console=tty0 isolcpus=3 console=ttyS0"


def install_kernel(node, release, options):
    entry = (
        f"title Linux\nlinux /vmlinuz-{release}\ninitrd /initramfs-{release}.img $tuned_initrd\n"
        f"options {options}\ngrub_class rocky\n"
    )
    node.write(f"{ENTRIES}/id-{release}.conf", entry)


def options(node, release):
    return node.read(f"{ENTRIES}/id-{release}.conf").split("options ")[1].splitlines()[0]


@pytest.fixture(params=["GRUB_CMDLINE_LINUX", "GRUB_CMDLINE_LINUX_DEFAULT"], ids=["RHEL", "Amazon"])
def node(node, request):
    shutil.rmtree(node.path("/boot/grub"))
    node.write("/boot/grub2/grub.cfg", "insmod blscfg\nblscfg\nsource custom.cfg\n")
    node.write("/etc/default/grub", f'{request.param}="{THEIRS}"\nGRUB_ENABLE_BLSCFG=true\n')
    node.write("/etc/kernel/cmdline", f"{THEIRS}\n")
    node.write("/proc/cmdline", f"BOOT_IMAGE=(hd0,gpt2)/vmlinuz-6.12.0 {THEIRS}\n")
    for release in ("6.12.0", "6.11.0", "0-rescue"):
        install_kernel(node, release, f"{THEIRS} $tuned_params")
    return node


def test_present_entries_and_future_kernels_get_the_arguments(node):
    assert node.problems() == ""
    node.apply()
    tuned = [f"console=tty0 console=ttyS0 $tuned_params {OURS}"] * 2
    assert [
        options(node, r).split(" ro ")[1].split(" nodetune")[0] for r in ("6.12.0", "6.11.0")
    ] == tuned
    assert options(node, "0-rescue") == f"{THEIRS} $tuned_params"
    for source in ("/etc/default/grub", "/etc/kernel/cmdline"):
        assert f"console=tty0 console=ttyS0 {OURS} nodetune.tuned" in node.read(source)
        assert "$" not in node.read(source)
    assert not [command for command in node.commands if "mkconfig" in command]
    assert node.apply()[0] == []


def test_rollback_restores_every_byte(node):
    before = node.persistent_files()
    node.apply(kernel={"args": ["iommu=pt"]})
    node.rollback()
    assert node.persistent_files() == before


def test_a_kernel_installed_since_is_no_drift_and_follows_later_changes(node):
    node.apply(kernel={"args": ["iommu=pt"]})
    install_kernel(node, "6.13.0", node.read("/etc/kernel/cmdline").strip())
    # The pending trial moves to the new default.
    assert node.apply(kernel={"args": ["iommu=pt"]})[0] == ["write /boot/grub2/custom.cfg"]
    node.apply(kernel={"args": ["audit=0"]})
    assert ("iommu" in options(node, "6.13.0"), "audit=0" in options(node, "6.13.0")) == (
        False,
        True,
    )
    install_kernel(node, "6.14.0", node.read("/etc/kernel/cmdline").strip())
    node.rollback()
    for release in ("6.13.0", "6.14.0"):
        assert sorted(options(node, release).split()) == sorted(THEIRS.split())


def test_rollback_keeps_what_grubby_added_since(node):
    node.apply()
    install_kernel(node, "6.12.0", f"{options(node, '6.12.0')} audit=1")
    node.rollback()
    assert sorted(options(node, "6.12.0").split()) == sorted(
        f"{THEIRS} $tuned_params audit=1".split()
    )


def test_extra_arguments_alone_leave_their_isolation(node):
    node.apply(cpus={"partition": False}, kernel={"args": ["iommu=pt"]})
    assert cmdline.owned(options(node, "6.12.0").split()) == ["isolcpus=3"]
    assert node.apply(cpus={"partition": False}, kernel={"args": ["iommu=pt"]})[0] == []


def test_the_fallback_boots_the_running_kernel_as_it_runs(node):
    node.apply()
    script = node.read("/boot/grub2/custom.cfg").replace("'", "")
    assert f"linux ($root)/vmlinuz-6.12.0 nodetune.fallback {THEIRS}\n" in script
    assert "initrd ($root)/initramfs-6.12.0.img\n" in script


def test_entries_that_are_not_booted_from_or_not_ours_to_keep_are_refused(node):
    install_kernel(node, "6.12.0", "ostree=/ostree/boot.1")
    assert "ostree" in node.problems()
    node.write("/boot/grub2/grub.cfg", "menuentry 'Linux' {}")
    assert "the boot loader is unsupported" in node.problems()
