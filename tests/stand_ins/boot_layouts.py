"""Stand-ins for the boot files of distributions, each laid over a stand-in node."""

import shutil
import struct

THEIRS = "root=UUID=1 ro isolcpus=5"
EFIVARS = "/sys/firmware/efi/efivars"
GLOBAL, LOADER = "8be4df61-93ca-11d2-aa0d-00e098032b8c", "4a67b082-0a4c-41cf-b6c7-440b29bb8c4f"
SOURCES_CUSTOM = """\
if [ -f ${config_directory}/custom.cfg ]; then
  source ${config_directory}/custom.cfg
elif [ -z "${config_directory}" -a -f $prefix/custom.cfg ]; then
  source $prefix/custom.cfg
fi
"""
COPIES_ITSELF = "#!/bin/sh\nexec tail -n +3 $0\n"


def header(default="0"):
    return f"""\
if [ -s $prefix/grubenv ]; then load_env; fi
if [ "${{next_entry}}" ]; then
  set default="${{next_entry}}"
  set next_entry=
  set boot_once=true
else
  set default="{default}"
fi
"""


def grubenv(**variables):
    lines = "".join(f"{name}={value}\n" for name, value in variables.items())
    return f"# GRUB Environment Block\n{lines}".ljust(1024, "#")


def section(script, text):
    return f"### BEGIN /etc/grub.d/{script} ###\n{text}### END /etc/grub.d/{script} ###\n"


def entry(title, arguments, command="linux", release="6.12.0"):
    body = f"\t{command} /vmlinuz-{release} {arguments}\n\tinitrd /initrd-{release}\n"
    return f"menuentry '{title}' --id {title.lower()} {{\n{body}}}\n"


def generated(arguments=THEIRS, command="linux", default="0"):
    older = entry("Old", arguments, command, "6.11.0") + entry("Repair", "single", command)
    entries = f"{entry('Linux', arguments, command)}submenu Advanced {{\n{older}}}\n"
    return header(default) + section("10_linux", entries) + SOURCES_CUSTOM


def set_variable(node, name, vendor, value):
    node.path(EFIVARS).mkdir(parents=True, exist_ok=True)
    value = f"{value}\0".encode("utf-16-le") if isinstance(value, str) else value
    node.path(f"{EFIVARS}/{name}-{vendor}").write_bytes(b"\7\0\0\0" + value)


def uefi(node, *programs, esp="/boot/efi", current=0):
    """Registers the programs in this order. None is the network."""
    node.write("/proc/mounts", f"/dev/vda2 / ext4 rw 0 0\n/dev/vda1 {esp} vfat rw 0 0\n")
    for number, program in enumerate(programs):
        device_path = b"\x7f\xff\4\0"
        if program:
            node.write(esp + program, "MZ")
            name = (program.upper().replace("/", "\\") + "\0").encode("utf-16-le")
            device_path = struct.pack("<BBH", 4, 4, len(name) + 4) + name + device_path
        option = struct.pack("<IH", 1, len(device_path)) + "OS\0".encode("utf-16-le") + device_path
        set_variable(node, f"Boot{number:04X}", GLOBAL, option)
    order = struct.pack(f"<{len(programs)}H", *range(len(programs)))
    set_variable(node, "BootOrder", GLOBAL, order)
    set_variable(node, "BootCurrent", GLOBAL, struct.pack("<H", current))


def without_debians_grub(node):
    shutil.rmtree(node.path("/boot/grub"))
    node.path("/usr/sbin/grub-mkconfig").unlink()
    node.write("/etc/default/grub", f'GRUB_CMDLINE_LINUX="{THEIRS}"\n')


def stub(folder, command="configfile"):
    search = "search --no-floppy --fs-uuid --set=dev 1\n"
    return f"{search}set prefix=($dev){folder}\n{command} $prefix/grub.cfg\n"


def debian_with_a_stub(node):
    uefi(node, None, "/EFI/debian/shimx64.efi", current=1)
    node.write("/boot/efi/EFI/debian/grubx64.efi", "MZ")
    text = "search.fs_uuid 1 root\nset prefix=($root)'/boot/grub'\nconfigfile $prefix/grub.cfg\n"
    node.write("/boot/efi/EFI/debian/grub.cfg", text)


def whole_config_on_the_esp(node):
    uefi(node, "/EFI/debian/grubx64.efi", esp="/efi")
    node.write("/efi/EFI/debian/grub.cfg", generated())


def default_from_40_custom(node):
    """The stand-in's generator gains 00_header and 40_custom."""
    plain = node.update_grub

    def update_grub(target=None):
        plain(target := target or node.path("/boot/grub/grub.cfg"))
        custom = node.read("/etc/grub.d/40_custom").removeprefix(COPIES_ITSELF)
        with open(target, "r+") as file:
            own = file.read().replace("source custom.cfg\n", "")
            file.seek(0)
            file.write(header("site") + own + section("40_custom", custom) + SOURCES_CUSTOM)

    node.write("/etc/default/grub", "GRUB_DEFAULT=site\n")
    site = entry("Site", "root=UUID=1 \\\n\t\tisolcpus=5 \\\n\t\tro -- 3")
    node.write("/etc/grub.d/40_custom", COPIES_ITSELF + entry("Other", THEIRS) + site)
    node.update_grub = update_grub
    update_grub()


def default_from_custom_cfg(node):
    node.write("/boot/grub/custom.cfg", entry("Site", THEIRS, "linux16") + "set default=Site\n")


def bls_entries(node, options, folder="/boot/loader/entries"):
    for release in ("6.12.0", "6.9.0", "0-rescue"):
        text = f"title Linux {release}\nlinux /vmlinuz-{release}\ninitrd /initramfs-{release}.img\n"
        node.write(f"{folder}/1d-{release}.conf", f"{text}options {options}\ngrub_class os\n")


def _reads_bls(variables=""):
    body = section("10_linux", f"{variables}insmod blscfg\nblscfg\n")
    return header("${saved_entry}") + body + SOURCES_CUSTOM


def rhel_8(node):
    without_debians_grub(node)
    uefi(node, "/EFI/redhat/grubx64.efi")
    otherwise = f'if [ -z "${{kernelopts}}" ]; then\n  set kernelopts="{THEIRS} "\nfi\n'
    node.write("/boot/efi/EFI/redhat/grub.cfg", _reads_bls(otherwise))
    block = grubenv(saved_entry="1d-6.9.0", kernelopts=THEIRS, tuned_params="skew_tick=1")
    node.write("/boot/efi/EFI/redhat/grubenv", block)
    node.path("/boot/grub2").mkdir()
    node.path("/boot/grub2/grubenv").symlink_to("../efi/EFI/redhat/grubenv")
    bls_entries(node, "$kernelopts $tuned_params")


def rhel_9(node):
    without_debians_grub(node)
    uefi(node, "/EFI/redhat/grubx64.efi")
    node.facts["boot_mount"] = ["/dev/vda3", "xfs"]
    node.write("/boot/efi/EFI/redhat/grub.cfg", stub("/grub2"))
    node.write("/boot/grub2/grub.cfg", _reads_bls('set tuned_params="nohz_full=5"\n'))
    node.write("/boot/grub2/grubenv", grubenv(saved_entry="1d-6.12.0"))
    node.write("/etc/kernel/cmdline", f"{THEIRS}\n")
    bls_entries(node, f"{THEIRS} $tuned_params -- 3")


def suse(node):
    without_debians_grub(node)
    uefi(node, "/EFI/sles/grubx64.efi")
    node.write("/boot/efi/EFI/sles/grub.cfg", stub("/@/boot/grub2", "source"))
    node.write("/boot/grub2/grub.cfg", generated(command="linuxefi", default="Advanced>0"))


def azure_linux_2(node):
    without_debians_grub(node)
    uefi(node, "/EFI/BOOT/bootx64.efi")
    node.write("/boot/efi/EFI/BOOT/grubx64.efi", "MZ")
    text = 'search -n -u 1 -s\nset bootprefix=/boot\nconfigfile "$bootprefix/grub2/grub.cfg"\n'
    node.write("/boot/efi/boot/grub2/grub.cfg", text)
    node.write("/boot/mariner.cfg", grubenv(kernel="vmlinuz-6.12.0", mariner_cmdline=THEIRS))
    text = "set bootprefix=/boot\nload_env -f $bootprefix/mariner.cfg\n"
    text += 'menuentry "CBL-Mariner" {\n\tlinux $bootprefix/$kernel $mariner_cmdline\n}\n'
    node.write("/boot/grub2/grub.cfg", text)


def systemd_boot(node, entries="/efi"):
    without_debians_grub(node)
    uefi(node, "/EFI/systemd/systemd-bootx64.efi", esp="/efi")
    node.write("/efi/loader/loader.conf", "timeout 0\ndefault debian-*\n")
    node.write("/proc/cmdline", "initrd=\\debian\\6.12.0\\initrd root=UUID=1 ro\n")
    for release in ("6.12.0", "6.9.0"):
        node.write(f"{entries}/debian/{release}/linux", "")
        node.write(
            f"{entries}/loader/entries/debian-{release}.conf",
            f"version {release}\nsort-key debian\noptions    {THEIRS}\noptions v={release}\n"
            f"linux /debian/{release}/linux\ninitrd /debian/{release}/initrd\n",
        )


def systemd_boot_with_xbootldr(node):
    systemd_boot(node, "/boot")
    node.write("/proc/mounts", node.read("/proc/mounts") + "/dev/vda3 /boot vfat rw 0 0\n")
    node.write("/etc/kernel/cmdline", "root=UUID=1\nro isolcpus=5\n")


def count_down(node):
    """What systemd-boot does before it starts the trial's entry."""
    (trial,) = node.root.glob("*/loader/entries/*+1.conf")
    trial.rename(str(trial).replace("+1.conf", "+0-1.conf"))


WITH_GRUB = (
    debian_with_a_stub,
    whole_config_on_the_esp,
    default_from_40_custom,
    default_from_custom_cfg,
    rhel_8,
    rhel_9,
    suse,
    azure_linux_2,
)
ALL = (*WITH_GRUB, systemd_boot, systemd_boot_with_xbootldr)
