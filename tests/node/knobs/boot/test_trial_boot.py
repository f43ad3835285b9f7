"""What is written for a trial. tests/lab has a real GRUB act on it."""

from dataclasses import replace

import pytest

from nodetune.model.errors import NodetuneError
from nodetune.model.plan import Plan
from nodetune.node.apply.preflight import preflight
from nodetune.node.boot.grub_files import CONFIG as GRUB_CONFIG
from nodetune.node.knobs import first_boot
from nodetune.node.knobs.boot import trial_boot
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.linux import cmdline
from tests.stand_ins import boot_layouts as layouts

ON_LVM = ["/dev/mapper/vg-root", "ext4"]
CUSTOM, COUNTER = "/boot/grub/custom.cfg", "/boot/grub/nodetune.env"
UBUNTU_CLOUD = """set partuuid=1
### BEGIN /etc/grub.d/10_linux ###
menuentry 'Ubuntu' --class os {
\tsearch --no-floppy --fs-uuid --set=root 1
\tif [ "${initrdfail}" = 1 ]; then
\t\tlinux /vmlinuz-6.12.0 ro
\t\tinitrd /initrd.img-6.12.0
\telse
\t\tlinux /vmlinuz-6.12.0 ro panic=-1
\tfi
\tinitrdfail
}
### END
source custom.cfg
"""


def fall_back(node):
    node.write(COUNTER, node.read(COUNTER).replace("tries=1", "tries=0"))
    node.write("/proc/cmdline", f"{cmdline.FALLBACK_MARKER} ro quiet")


def test_the_fallback_entry_is_written_before_the_entries_change(node):
    done = node.apply()[0]
    assert done.index(f"write {CUSTOM}") < done.index("regenerate GRUB's configuration")
    assert len(node.read(COUNTER)) == 1024
    assert not trial_boot.is_open(node.platform())


def test_a_boot_that_completes_ends_the_trial_and_keeps_their_entries(node):
    node.write(CUSTOM, "menuentry 'Theirs' {\n\ttrue\n}\n")
    node.apply()
    assert node.read(CUSTOM).startswith("menuentry 'Theirs'")
    node.reboot()
    assert (node.read(CUSTOM), node.path(COUNTER).exists()) == (
        "menuentry 'Theirs' {\n\ttrue\n}\n",
        False,
    )


def test_after_a_failed_trial_the_fallback_stays_until_the_entries_are_safe(node):
    node.apply()
    fall_back(node)
    assert not trial_boot.is_open(node.platform())
    done = node.rollback()[0]
    assert done.index("regenerate GRUB's configuration") < done.index(f"remove {CUSTOM}")


def test_another_run_gives_another_try_with_the_same_fallback(node):
    node.apply()
    script = node.read(CUSTOM)
    fall_back(node)
    assert node.apply()[0] == [f"write {COUNTER}"]
    assert node.read(CUSTOM) == script


def test_the_running_arguments_stay_text(node):
    node.write("/proc/cmdline", r"""ro "a=b c" x=$y;halt q=it\'s""")
    node.apply()
    assert r"""'ro' 'a=b c' 'x=$y;halt' 'q=it'\''s'""" in node.read(CUSTOM)


def test_ubuntus_cloud_images_get_a_second_try_and_a_fallback_with_an_initrd(node):
    node.write(GRUB_CONFIG, UBUNTU_CLOUD)
    node.execute(trial_boot.install(node.platform(), ["a"]))
    assert "nodetune_tries=2" in node.read(COUNTER)
    assert node.read(CUSTOM).count("'quiet'\n\tinitrd /initrd.img-6.12.0\n") == 2
    assert "\tinitrdfail\n" not in node.read(CUSTOM)


@pytest.mark.parametrize("mount", [ON_LVM, ["/dev/md0", "xfs"], ["/dev/sda", "btrfs"]])
def test_where_grub_cannot_count_the_entries_change_only_with_consent(node, mount):
    node.facts["boot_mount"] = mount
    assert "no fallback, since GRUB cannot write" in node.problems()
    assert "--allow-no-fallback" in node.problems()
    consenting = replace(node.desired(), allow_no_fallback=True)
    assert preflight.problems(node.platform(), consenting) == []
    assert "with no trial boot, since GRUB cannot write" in node.converge(consenting)[1][0]
    assert not node.path(CUSTOM).exists()


def test_arguments_that_are_staged_or_running_need_no_new_consent_but_others_do(node):
    node.facts["boot_mount"] = ON_LVM
    node.converge(replace(node.desired(), allow_no_fallback=True))
    assert node.problems() == ""
    node.reboot()
    assert node.problems() == ""
    assert "no fallback" in node.problems(kernel={"args": ["iommu=pt"]})


def test_a_node_can_do_without_a_trial_by_its_own_setting(node):
    node.facts["boot_mount"] = ON_LVM
    node.write("/etc/default/grub", node.read("/etc/default/grub") + "NODETUNE_TRIAL_BOOTS=0\n")
    assert node.problems() == ""
    assert "with no trial boot, since NODETUNE_TRIAL_BOOTS is 0" in node.apply()[1][0]


def test_a_first_boot_does_not_reboot_into_arguments_that_have_no_fallback(node):
    node.facts["boot_mount"] = ON_LVM
    desired = node.desired(first_boot="reboot")
    node.converge(DesiredState(Plan.for_any_shape(desired.plan.profile), b"program"))
    with pytest.raises(NodetuneError, match="no fallback"):
        first_boot.before_reboot(node.platform(), desired)


def test_systemd_boot_keeps_the_proven_fallback_on_an_unproven_boot(node):
    layouts.systemd_boot(node)
    node.apply()
    fallback = node.read(entry := "/efi/loader/entries/nodetune.trial-fallback.conf")
    layouts.count_down(node)
    node.write("/proc/cmdline", f"root=UUID=1 unproven {cmdline.TRIAL_WORDS}")
    node.apply(kernel={"args": ["iommu=pt"]})
    assert node.read(entry) == fallback


def test_a_node_can_ask_for_more_tries(node):
    node.write("/etc/default/grub", "NODETUNE_TRIAL_BOOTS=many\n")
    assert "should be from 1 to 9" in node.problems()
    node.write("/etc/default/grub", "NODETUNE_TRIAL_BOOTS=3\n")
    node.update_grub()
    node.apply()
    assert "nodetune_tries=3" in node.read(COUNTER)


def test_a_trial_that_passed_does_not_vouch_for_the_next(node):
    node.apply()
    node.reboot()
    node.apply(kernel={"args": ["iommu=pt"]})
    assert node.path(COUNTER).exists()
    assert not trial_boot.is_open(node.platform())
