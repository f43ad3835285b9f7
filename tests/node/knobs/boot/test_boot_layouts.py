"""From the firmware to the kernel's command line. tests/lab holds the readers against the real."""

import errno
import os
import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest

from nodetune.model.changes import Reboot, Remove, Write
from nodetune.model.errors import InputError
from nodetune.node.apply.scheduling import schedule
from nodetune.node.knobs.boot import boot_args, trial_boot
from nodetune.node.knobs.boot.generated_grub import without_generator
from nodetune.node.knobs.boot.loaders import boot_loader
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.linux import cmdline, files
from tests.stand_ins import boot_layouts as layouts
from tests.stand_ins.boot_layouts import THEIRS, entry

OURS = ["isolcpus=managed_irq,1-3,5-7", "nohz_full=1-3,5-7", "rcu_nocbs=1-3,5-7", "irqaffinity=0,4"]
CONFIG = "/boot/grub/grub.cfg"
every_layout = pytest.mark.parametrize("layout", layouts.ALL, ids=lambda layout: layout.__name__)


def converge(node, desired):
    (step,) = schedule(node.platform(), desired, only=lambda knob: knob is boot_args.KNOB)
    assert step.error is None
    node.execute(step.now)
    return [str(change) for change in step.now], "".join(map(str, step.later))


def tune(node, **tables):
    desired = replace(node.desired(**tables), allow_no_fallback=True)
    assert boot_args.problems(node.platform(), desired) == []
    return converge(node, desired)


def roll_back(node):
    return converge(node, DesiredState(None))


def next_arguments(node):
    return boot_loader(node.platform()).next_arguments()


def refusal(node):
    return "\n".join(boot_args.problems(node.platform(), node.desired()))


def everything(node):
    esp = {path: path.is_file() and path.read_bytes() for path in node.path("/efi").rglob("*")}
    return node.persistent_files(), esp


@every_layout
def test_the_entry_that_starts_gets_the_arguments_once_and_rolls_back(node, layout):
    layout(node)
    before, theirs = everything(node), next_arguments(node)
    tune(node, kernel={"args": ["iommu=pt"]})
    tune(node)
    words = next_arguments(node)
    assert cmdline.owned(words) == OURS
    assert [w for w in words if w not in (*OURS, cmdline.MARKER)] == [
        w for w in theirs if not cmdline.owned([w])
    ]
    assert tune(node)[0] == []
    roll_back(node)
    assert everything(node) == before


@every_layout
def test_an_image_gets_them_with_no_firmware_to_ask(node, layout):
    layout(node)
    shutil.rmtree(node.path("/sys/firmware"), ignore_errors=True)
    node.path("/proc/mounts").unlink(missing_ok=True)
    node.facts.update(image=True, boot_mount=None)
    image, desired = node.platform(), node.desired()
    assert boot_args.problems(image, desired) == []
    changes = [without_generator(image, c) for c in boot_args.changes(image, desired)]
    node.execute([change for change in changes if not isinstance(change, Reboot)])
    assert cmdline.owned(next_arguments(node)) == OURS
    assert converge(node, desired)[0] == []


def test_a_whole_config_on_the_esp_is_edited_but_for_its_recovery_entry(node):
    layouts.whole_config_on_the_esp(node)
    tune(node)
    text = node.read("/efi/EFI/debian/grub.cfg")
    assert text.count(f" root=UUID=1 ro {' '.join(OURS)} nodetune.tuned\n") == 2
    assert "vmlinuz-6.12.0 single\n" in text
    # The unit that ends the trial must find GRUB's counter there.
    drop_in = node.read("/etc/systemd/system/nodetune-confirm.service.d/nodetune-trial.conf")
    assert node.path(drop_in.split("|")[1].strip()) == node.path("/efi/EFI/debian/nodetune.env")


def test_under_bios_the_esp_is_left_alone(node):
    layouts.whole_config_on_the_esp(node)
    node.path("/sys/firmware/efi").rename(node.path("/sys/firmware/acpi"))
    assert not [change for change in tune(node)[0] if "/efi/" in change]


def test_the_firmwares_order_picks_among_vendors_folders(node):
    layouts.uefi(node, "/EFI/b/grubx64.efi", "/EFI/a/grubx64.efi", current=1)
    for vendor in "ab":
        node.write(f"/boot/efi/EFI/{vendor}/grub.cfg", entry("Linux", vendor))
    assert next_arguments(node) == ["b"]


def test_a_default_from_40_custom_keeps_them_when_regenerated(node):
    layouts.default_from_40_custom(node)
    tune(node)
    node.update_grub()
    assert f"root=UUID=1 ro {' '.join(OURS)} nodetune.tuned -- 3" in " ".join(
        node.read(CONFIG).split()
    )
    assert entry("Other", THEIRS) in node.read(CONFIG)


def test_an_images_copy_of_the_configured_default_gets_them_before_it_is_the_default(node):
    layouts.default_from_40_custom(node)
    node.write(CONFIG, node.read(CONFIG).replace('default="site"', 'default="0"'))
    node.facts.update(image=True)
    image = node.platform()
    changes = [without_generator(image, c) for c in boot_args.changes(image, node.desired())]
    node.execute([change for change in changes if not isinstance(change, Reboot)])
    node.write("/boot/grub/grubenv", layouts.grubenv(next_entry="site"))
    assert cmdline.owned(next_arguments(node)) == OURS


def test_kernelopts_has_them_once_for_every_kernel_and_survives_grubs_own_writes(node):
    layouts.rhel_8(node)
    tune(node)
    path = "/boot/grub2/grubenv"
    assert f"kernelopts=root=UUID=1 ro {' '.join(OURS)} nodetune.tuned\n" in node.read(path)
    assert "options $kernelopts $tuned_params\n" in node.read("/boot/loader/entries/1d-6.9.0.conf")
    node.write(path, node.read(path).replace("\n" + "#" * 15, "\nboot_success=1\n"))
    roll_back(node)
    assert node.read(path) == layouts.grubenv(
        saved_entry="1d-6.9.0", kernelopts=THEIRS, tuned_params="skew_tick=1", boot_success=1
    )


def test_kernelopts_loses_its_own_isolation_even_before_grubenv_is_loaded(node):
    layouts.rhel_8(node)
    node.write("/boot/efi/EFI/redhat/grub.cfg", "blscfg\n")
    tune(node)
    node.write("/boot/efi/EFI/redhat/grub.cfg", "load_env\nblscfg\n")
    assert cmdline.owned(next_arguments(node)) == OURS


def test_an_image_whose_grubenv_is_on_an_unmounted_esp_is_refused(node):
    layouts.rhel_8(node)
    node.write("/boot/grub2/grub.cfg", "load_env\nblscfg\n")
    for folder in ("/boot/efi/EFI", "/sys/firmware"):
        shutil.rmtree(node.path(folder))
    assert "grubenv is a link to nothing; mount the EFI partition" in refusal(node)


def test_another_vendors_config_is_not_taken_for_that_of_a_grub_without_one(node):
    layouts.uefi(node, "/EFI/debian/grubx64.efi")
    node.write("/boot/efi/EFI/old/grub.cfg", entry("Old", "old"))
    assert next_arguments(node) == ["ro", "quiet"]


@pytest.mark.parametrize("variable", ["GRUB_CMDLINE_LINUX", "GRUB_CMDLINE_LINUX_DEFAULT"])
def test_generated_entries_get_them_before_inits_arguments(node, variable):
    node.write("/etc/default/grub", f'{variable}="quiet -- 3"\n')
    node.update_grub()
    tune(node)
    line = node.read(CONFIG).split("quiet")[1].splitlines()[0]
    assert line.split() == [*OURS, cmdline.MARKER, cmdline.TRIAL_VARIABLE, "--", "3"]


def test_a_one_shot_entry_and_the_default_after_it_both_get_them(node):
    layouts.suse(node)
    node.write("/boot/grub2/custom.cfg", entry("Once", "once"))
    node.write("/boot/grub2/grubenv", layouts.grubenv(next_entry="once"))
    tune(node)
    assert next_arguments(node) == ["once", *OURS, cmdline.MARKER]
    node.write("/boot/grub2/grubenv", layouts.grubenv())
    assert next_arguments(node) == ["root=UUID=1", "ro", *OURS, cmdline.MARKER]


def test_azure_linux_3_takes_the_drop_in_for_future_kernels(node):
    layouts.suse(node)
    node.write("/etc/default/grub", "for x in /etc/default/grub.d/*.cfg; do . $x; done\n")
    tune(node)
    assert OURS[0] in node.read("/etc/default/grub.d/zzz-nodetune.cfg")
    assert cmdline.owned(next_arguments(node)) == OURS


def test_a_trial_under_bls_has_panic_in_an_entry_of_its_own(node):
    layouts.rhel_9(node)
    assert tune(node)[1] == "reboot to load the kernel arguments"
    script = node.read("/boot/grub2/custom.cfg")
    trial, fallback = script.split("menuentry")[1:]
    assert "set default=nodetune-trial" in script
    assert f"{' '.join(OURS)} nodetune.tuned panic=10 nodetune.trial -- 3\n" in trial
    assert "($root)/vmlinuz-6.12.0 'nodetune.fallback' 'ro' 'quiet'\n" in fallback


def test_no_trial_is_promised_where_a_later_line_picks_the_default(node):
    layouts.suse(node)
    node.write("/boot/grub2/grub.cfg", layouts.generated() + "set default=0\n")
    assert "no trial boot, since /boot/grub2/custom.cfg does not decide" in tune(node)[1]


@pytest.mark.parametrize("layout", [layouts.systemd_boot, layouts.systemd_boot_with_xbootldr])
def test_systemd_boot_counts_a_trial_and_a_boot_that_completes_ends_it(node, layout):
    layout(node)
    tune(node)
    future = node.read("/etc/kernel/cmdline").split()
    assert (future[:2], cmdline.owned(future)) == (["root=UUID=1", "ro"], OURS)
    (trial,) = node.root.glob("*/loader/entries/*+1.conf")
    options = trial.read_text().split("options ")[1]
    assert options.endswith("nodetune.tuned panic=10 nodetune.trial\n")
    assert not trial_boot.is_open(node.platform())
    layouts.count_down(node)
    node.write("/proc/cmdline", options)
    assert trial_boot.is_open(node.platform())
    node.execute(trial_boot.uninstall(node.platform()))
    assert not list(node.root.glob("*/loader/entries/nodetune*"))
    assert node.read("/efi/loader/loader.conf") == "timeout 0\ndefault debian-*\n"
    assert tune(node) == ([], "")


def test_after_systemd_boot_falls_back_another_run_gives_another_try(node):
    layouts.systemd_boot(node)
    tune(node)
    layouts.count_down(node)
    node.write("/proc/cmdline", "initrd=\\debian\\6.12.0\\initrd nodetune.fallback root=UUID=1 ro")
    assert not trial_boot.is_open(node.platform())
    name = "/efi/loader/entries/nodetune.trial-new"
    assert tune(node)[0] == [f"remove {name}+0-1.conf", f"write {name}+1.conf"]


@pytest.mark.parametrize("variable", ["LoaderEntryDefault", "LoaderEntryOneShot"])
def test_the_firmwares_variables_outrank_loader_conf(node, variable):
    layouts.systemd_boot(node)
    assert "v=6.12.0" in next_arguments(node)
    layouts.set_variable(node, variable, layouts.LOADER, "Debian-6.9.0.conf")
    assert "v=6.9.0" in next_arguments(node)


def replace_config(text):
    return {CONFIG: layouts.header("site") + text}


REFUSED = {
    "extlinux": {CONFIG: None, "/boot/extlinux/extlinux.conf": ""},
    "which of GRUB and syslinux": {"/boot/syslinux/syslinux.cfg": ""},
    "ostree or bootc": {"/ostree/repo/config": ""},
    "unified kernel image": {"/boot/efi/EFI/BOOT/BOOTX64.EFI": "LoaderInfo: systemd-stub"},
    "a.efi, is a unified": {"/efi/loader/loader.conf": "", "/efi/EFI/Linux/a.efi": ""},
    "no grub.cfg is there": {CONFIG: None, "/boot/efi/EFI/suse/grubx64.efi": ""},
    "rEFInd": {"/boot/efi/EFI/refind/refind_x64.efi": ""},
    "`chainloader /a.efi`": replace_config("menuentry site { chainloader /a.efi; }"),
    "loads no Linux": replace_config("menuentry site { fwsetup; }"),
    "is for recovery": replace_config(entry("Site", "single")),
    "by /etc/grub.d/30_os-prober": replace_config(layouts.section("30_os-prober", entry("A", ""))),
    "depends on `cpuid -l`": replace_config(
        f"{entry('A', 'a')}{entry('Site', 'b')}if cpuid -l; then default=0; fi"
    ),
    "from the hardware": replace_config(f"{entry('A', 'a')}smbios -t 1 --set default"),
    "which is not there": replace_config("configfile $prefix/gone.cfg"),
    "line 9: a quote is not closed": replace_config("echo 'a"),
    "runs in a loop": replace_config("source $prefix/grub.cfg"),
    "nested over": replace_config("if " * 10_000),
    "signatures": {f"{CONFIG}.sig": ""},
    "also gets isolcpus=5": replace_config("a=isol\n" + entry("Site", "${a}cpus=5")),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_changed_is_refused_by_name(node, cause):
    for path, text in REFUSED[cause].items():
        node.path(path).unlink() if text is None else node.write(path, text)
    assert cause in refusal(node)


def test_an_entry_that_would_lose_its_default_options_is_refused(node):
    layouts.rhel_9(node)
    node.write("/boot/grub2/grubenv", layouts.grubenv(default_kernelopts="root=UUID=1"))
    node.write("/boot/loader/entries/1d-6.13.0.conf", "linux /vmlinuz-6.13.0\n")
    assert "would change arguments that are not nodetune's" in refusal(node)


def test_arguments_that_overflow_grubenv_are_refused(node):
    layouts.rhel_8(node)
    node.write("/boot/grub2/grubenv", layouts.grubenv(kernelopts="a" * 950))
    assert "do not fit in the 1024 bytes of grubenv" in refusal(node)


def test_unknown_arguments_are_an_error(node):
    node.path(CONFIG).unlink()
    with pytest.raises(InputError, match="no configuration of GRUB or systemd-boot"):
        next_arguments(node)


def test_a_rollback_regenerates_a_config_that_no_longer_starts(node):
    before = node.read(CONFIG)
    tune(node)
    node.write("/boot/extlinux/extlinux.conf", "")
    roll_back(node)
    assert node.read(CONFIG) == before


@pytest.mark.parametrize("running", [True, False])
def test_xfs_is_flushed_after_each_change_but_never_an_images_builder(node, monkeypatch, running):
    flushed, path = [], "/boot/grub/grubenv"
    monkeypatch.setattr(files, "mount_of", lambda folder: ["/dev/vda3", "xfs"])
    monkeypatch.setattr(
        files, "freeze_and_thaw", lambda _: flushed.append(node.path(path).exists())
    )
    executor = node.executor()
    executor._is_running_system = running
    executor.execute([Write(path, "", None, None), Write("/etc/a", "", None, None), Remove(path)])
    assert flushed == ([True, False] if running else [])


@pytest.mark.parametrize(("answer", "requests"), [(0, 2), (errno.EBUSY, 1), (errno.EPERM, 1)])
def test_only_our_own_freeze_is_thawed(tmp_path, monkeypatch, answer, requests):
    def ioctl(descriptor, request, argument):
        (tmp_path / f"{request:x}").touch()
        if answer:
            raise OSError(answer, "")

    monkeypatch.setattr(files.fcntl, "ioctl", ioctl)
    with pytest.raises(OSError, match="XFS") if answer == errno.EPERM else nullcontext():
        files.freeze_and_thaw(str(tmp_path))
    assert sorted(os.listdir(tmp_path)) == ["c0045877", "c0045878"][:requests]


def test_a_file_system_without_modes_or_owners_takes_a_write(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(errno.EPERM, "as FAT answers")

    (path := tmp_path / "entry.conf").write_text("old")
    for name in ("chmod", "chown"):
        monkeypatch.setattr(os, name, refuse)
    files.write(str(path), b"new")
    assert path.read_text() == "new"
