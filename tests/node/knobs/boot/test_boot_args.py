import pytest

from nodetune.model.errors import NodetuneError
from nodetune.node.boot.grub_files import CONFIG as GRUB_CONFIG
from nodetune.node.linux import cmdline

OURS = ["isolcpus=managed_irq,1-3,5-7", "nohz_full=1-3,5-7", "rcu_nocbs=1-3,5-7", "irqaffinity=0,4"]


def booted_with(node):
    node.reboot()
    ours = [cmdline.MARKER, *cmdline.TRIAL_WORDS.split()]
    return [word for word in node.platform().kernel_args if word not in ours]


def test_a_vendor_drop_in_that_assigns_afresh_does_not_lose_ours(node):
    node.write("/etc/default/grub.d/vendor.cfg", 'GRUB_CMDLINE_LINUX_DEFAULT="console=ttyS0"\n')
    node.update_grub()
    node.apply()
    assert booted_with(node) == ["ro", "console=ttyS0", *OURS]


def test_a_drop_in_after_ours_is_named_and_the_boot_configuration_is_kept(node):
    node.write("/etc/default/grub.d/zzzz.cfg", 'GRUB_CMDLINE_LINUX_DEFAULT="quiet"\n')
    before = node.read(GRUB_CONFIG)
    assert "/etc/default/grub.d/zzzz.cfg assigns" in node.problems()
    with pytest.raises(NodetuneError, match="wrong kernel arguments"):
        node.apply()
    assert node.read(GRUB_CONFIG) == before
    assert not list(node.path("/boot/grub").glob(".*"))


@pytest.mark.parametrize(
    ("defaults", "existing"),
    [
        ("GRUB_TIMEOUT=0\n", []),
        ("GRUB_CMDLINE_LINUX_DEFAULT='quiet a=\"b c\" d=*'\n", ["quiet", 'a="b c"', "d=*"]),
        ('GRUB_CMDLINE_LINUX_DEFAULT="old"\nGRUB_CMDLINE_LINUX_DEFAULT="new"\n', ["new"]),
    ],
    ids=["missing", "single-quoted", "twice"],
)
def test_any_form_of_the_variable_works_and_a_second_run_changes_no_byte(node, defaults, existing):
    node.write("/etc/default/grub", defaults)
    node.update_grub()
    node.apply()
    assert booted_with(node) == ["ro", *existing, *OURS]
    before = node.persistent_files()
    assert node.apply() == ([], [])
    assert node.persistent_files() == before


def test_our_keys_are_replaced_and_rollback_restores_them(node):
    line = "console=tty0 isolcpus=3 nohz-full=3 rcu_nocbs console=ttyS0 not.isolcpus=1"
    node.write("/etc/default/grub", f'GRUB_CMDLINE_LINUX="{line}"\n')
    node.update_grub()
    before = booted_with(node)
    node.apply()
    assert booted_with(node) == ["ro", "console=tty0", "console=ttyS0", "not.isolcpus=1", *OURS]
    assert node.rollback()[1] == ["reboot to drop the kernel arguments"]
    assert booted_with(node) == before
    assert node.rollback() == ([], [])


def test_a_kernel_without_nohz_full_is_refused_only_where_the_profile_asks(node):
    node.path("/sys/devices/system/cpu/nohz_full").unlink()
    assert "nohz_full is unsupported" in node.problems(cpus={"nohz_full": True})
    assert node.problems() == node.problems(cpus={"nohz_full": False}) == ""
    node.apply(cpus={"nohz_full": False})
    node.reboot()
    assert node.apply(cpus={"nohz_full": False}) == ([], [])


def test_a_reboot_stays_pending_until_it_is_made(node):
    node.apply()
    assert node.apply() == ([], ["reboot to load the kernel arguments"])
