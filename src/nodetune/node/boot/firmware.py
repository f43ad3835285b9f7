"""Follows the firmware to a boot loader, and adds that loader's files to a snapshot.

It is outside `boot` because a snapshot may import only the standard library.
"""

from __future__ import annotations

import contextlib
import posixpath
import re
import struct
from dataclasses import asdict, dataclass, field

from nodetune.model.errors import InputError
from nodetune.model.snapshot import Snapshot, to_text
from nodetune.node.boot import bls, grub_menu
from nodetune.node.boot.grub_menu import Start
from nodetune.node.linux.tree import ImageRoot, Tree

GRUB, SYSTEMD_BOOT = "GRUB", "systemd-boot"
UKI = "a unified kernel image, whose command line is sealed inside it"
_EFI = "/sys/firmware/efi"
_GLOBAL = "8be4df61-93ca-11d2-aa0d-00e098032b8c"
_LOADER = "4a67b082-0a4c-41cf-b6c7-440b29bb8c4f"
_LOADER_VARIABLES = (
    "LoaderInfo",
    "LoaderEntryDefault",
    "LoaderEntryOneShot",
    "LoaderEntryLastBooted",
)
_USUAL_ESPS = ("/boot/efi", "/efi", "/boot")
_GRUB_CONFIGS = ("/boot/grub/grub.cfg", "/boot/grub2/grub.cfg")
_BY_NAME = {
    r"/systemd-boot\w*\.efi": SYSTEMD_BOOT,
    r"/grub\w*\.efi": GRUB,
    r"/efi/linux/": UKI,
    r"/refind": "rEFInd",
    r"/limine": "Limine",
    r"/(vmlinu|bzimage)": "a kernel that the firmware starts itself",
}
_BY_CONTENT = {b"LoaderInfo: systemd-boot": SYSTEMD_BOOT, b"LoaderInfo: systemd-stub": UKI}
_OTHER_LOADERS = {
    "/boot/extlinux/extlinux.conf": "extlinux",
    "/boot/extlinux.conf": "extlinux",
    "/extlinux/extlinux.conf": "extlinux",
    "/extlinux.conf": "extlinux",
    "/boot/syslinux/syslinux.cfg": "syslinux",
    "/boot/syslinux.cfg": "syslinux",
    "/boot/boot.scr": "U-Boot",
    "/boot/firmware/cmdline.txt": "the Raspberry Pi's firmware",
    "/boot/limine.conf": "Limine",
    "/etc/lilo.conf": "LILO",
}


@dataclass
class BootPath:
    """What leads from the firmware to a boot loader's configuration."""

    # The loaders that can start. There is one, unless the files leave it open.
    loaders: list[str] = field(default_factory=list)
    uefi: bool | None = None
    esp: str = ""
    grub_configs: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)  # systemd-boot's, in the firmware
    fat: dict[str, str] = field(default_factory=dict)  # the device of each mounted FAT
    present: list[str] = field(default_factory=list)  # paths that exist, and were not read
    real: dict[str, str] = field(default_factory=dict)  # where symbolic links lead
    generator_reads_drop_ins: bool = False
    # In an image, the mount points of /boot and the ESP that /etc/fstab names and that are empty.
    unmounted: list[str] = field(default_factory=list)

    @property
    def partitions(self) -> list[str]:
        """Where systemd-boot finds entries: the ESP, and XBOOTLDR."""
        return list(dict.fromkeys(filter(None, [self.esp, "/boot"])))

    @property
    def grub_starts(self) -> list[Start]:
        on_esp = [config for config in self.grub_configs if config not in _GRUB_CONFIGS]
        known = {True: "efi", False: "pc", None: "pc" if on_esp else grub_menu.UNKNOWN}
        return [
            Start(config, "efi" if config in on_esp else known[self.uefi], self.esp)
            for config in self.grub_configs
        ]


def collect_boot(snapshot: Snapshot, tree: Tree) -> None:
    files = _Collector(snapshot, tree)
    path = files.path
    firmware = tree.glob("/sys/firmware/*")
    path.uefi = _EFI in firmware if firmware else None
    on_esp = _find_esp(tree, path) if path.uefi is not False else []
    for name in _LOADER_VARIABLES:
        if value := _variable(tree, name, _LOADER).decode("utf-16-le", "replace").strip("\0"):
            path.variables[name] = value
    _choose_loaders(files, on_esp)
    kernels = []
    for start in path.grub_starts:
        for one_shot in (True, False):
            with contextlib.suppress(InputError):  # the boot loader's object reports it
                kernels += [b.kernel for b in grub_menu.follow(files, start, one_shot=one_shot)]
        files.exists(f"{start.config}.sig")
        files.read(start.environment)
    for script in tree.glob("/etc/grub.d/*"):
        if re.match(rb"#!.*\nexec tail ", tree.read(script) or b""):
            files.read(script)
    for partition in path.partitions:
        files.read(f"{partition}/loader/loader.conf")
        path.present += tree.glob(f"{partition}/EFI/Linux/*.efi")
        for entry in files.matching(f"{partition}/loader/entries/*.conf"):
            for kernel in bls.as_systemd_reads(files.read(entry) or "").get("linux", []):
                files.exists(posixpath.join(partition, kernel.lstrip("/")))
    path.present = sorted(set(path.present) - set(snapshot.files))
    generators = (tree.read(f"/usr/sbin/{name}-mkconfig") or b"" for name in ("grub", "grub2"))
    path.generator_reads_drop_ins = any(b"default/grub.d" in text for text in generators)
    if isinstance(tree, ImageRoot):
        path.unmounted = _unmounted(tree)
        snapshot.facts["grub_kernels"] = kernels
    snapshot.facts["boot"] = asdict(path)


def _unmounted(tree: Tree) -> list[str]:
    table = to_text(tree.read("/etc/fstab") or b"")
    places = re.findall(r"(?m)^\s*[^#\s]+\s+(/\S*[^/\s])/?\s", table)
    # The ESP's mount point can stand in a /boot that is not mounted.
    filled = {p for p in _USUAL_ESPS if set(tree.glob(f"{p}/*")) - set(_USUAL_ESPS)}
    return [place for place in _USUAL_ESPS if place in places and place not in filled]


class _Collector:
    """Answers from the tree, and keeps each answer in the snapshot."""

    def __init__(self, snapshot: Snapshot, tree: Tree) -> None:
        self.snapshot, self.tree, self.path = snapshot, tree, BootPath()

    def read(self, path: str) -> str | None:
        if path not in self.snapshot.files and (content := self.tree.read(path)) is not None:
            self.snapshot.files[path] = to_text(content)
        if path in self.snapshot.files and (real := Tree.resolve(self.tree, path)) != path:
            self.path.real[path] = real
            self.snapshot.files[real] = self.snapshot.files[path]
        return self.snapshot.files.get(path)

    def exists(self, path: str) -> bool:
        found = path in self.tree.glob(posixpath.join(posixpath.dirname(path), "*"))
        if found:
            self.path.present.append(path)
        return found

    def matching(self, pattern: str) -> list[str]:
        return self.tree.glob(pattern)


def _find_esp(tree: Tree, path: BootPath) -> list[str]:
    """Note where the ESP is mounted, and return the files in its vendors' folders."""
    places = [*_USUAL_ESPS, *_fat_mounts(tree, "/etc/fstab"), *_fat_mounts(tree, "/proc/mounts")]
    found: list[str] = []
    for place in places:
        tops = [top for top in tree.glob(f"{place}/*") if top.lower() == f"{place.lower()}/efi"]
        files = [file for top in tops if top not in places for file in tree.glob(f"{top}/*/*")]
        # XBOOTLDR has EFI/Linux, too.
        starts = any("/efi/linux/" not in file.lower() for file in files)
        if starts or tree.read(f"{place}/loader/loader.conf") is not None:
            path.esp, found = place, files
            break
        if files and not found:
            path.esp, found = place, files
    # Read again, since looking has set off any automount.
    path.fat = _fat_mounts(tree, "/proc/mounts")
    return found


def _fat_mounts(tree: Tree, table: str) -> dict[str, str]:
    rows = re.findall(r"(?m)^\s*([^#\s]+)\s+(/\S+)\s+vfat\s", to_text(tree.read(table) or b""))
    return {place.replace("\\040", " ").rstrip("/"): device for device, place in rows}


def _choose_loaders(files: _Collector, on_esp: list[str]) -> None:
    tree, path = files.tree, files.path
    configs = [file for file in on_esp if file.lower().endswith("/grub.cfg")]
    if path.esp and path.esp != "/boot":
        inner = [path.esp + name for config in _GRUB_CONFIGS for name in (config, config[5:])]
        configs += filter(files.read, inner)
    in_boot = list(filter(files.read, _GRUB_CONFIGS))
    removable = [file for file in on_esp if re.search(r"(?i)/boot/boot\w+\.efi$", file)]
    registered = _registered_program(tree, path.esp, on_esp)
    program = registered or "".join(removable[:1])
    kind = program and _identify(tree, program, on_esp)
    if registered or kind == GRUB:
        beside = [c for c in configs if posixpath.dirname(c) == posixpath.dirname(program)]
        # The removable path's GRUB is a vendor's, and may look in that vendor's folder.
        elsewhere = configs if program in removable else [c for c in configs if c not in on_esp]
        configs = (beside or elsewhere) if path.uefi else configs
    running = [
        name for name in (GRUB, SYSTEMD_BOOT) if name in path.variables.get("LoaderInfo", "")
    ]
    loaders = [kind] if kind else running or _installed_on_esp(files, on_esp, configs)
    if not loaders and registered:
        loaders = [f"the program {registered}"]
    if not (loaders and path.uefi):
        others = [name for file, name in _OTHER_LOADERS.items() if files.exists(file)]
        for_bios = any(files.exists(f"{posixpath.dirname(c)}/i386-pc") for c in in_boot)
        loaders += [GRUB] if for_bios or (in_boot and not loaders) else []
        loaders += others
    if tree.glob("/ostree/*") or tree.link("/ostree"):
        loaders = ["ostree or bootc, which writes the entries anew at each update"]
    path.loaders = list(dict.fromkeys(loaders))
    if GRUB in loaders:
        path.grub_configs = configs if configs and path.uefi else [*configs, *in_boot]


def _installed_on_esp(files: _Collector, on_esp: list[str], configs: list[str]) -> list[str]:
    named = {_by_name(file) for file in on_esp if file.lower().endswith(".efi")} - {""}
    if configs:
        named.add(GRUB)
    if files.path.esp and files.read(f"{files.path.esp}/loader/loader.conf") is not None:
        named.add(SYSTEMD_BOOT)
    return sorted(named - {UKI} or named)


def _by_name(program: str) -> str:
    return next((kind for name, kind in _BY_NAME.items() if re.search(name, program.lower())), "")


def _identify(tree: Tree, program: str, on_esp: list[str]) -> str:
    """Return the loader that an EFI program is, or that it starts if it is shim; or ""."""
    try:
        content = tree.read(program) or b""
    except InputError:  # no loader is that large
        return UKI
    if kind := next((kind for mark, kind in _BY_CONTENT.items() if mark in content), ""):
        return kind
    if kind := _by_name(program):
        return kind
    folder = posixpath.dirname(program)
    second = [file for file in on_esp if file.startswith(f"{folder}/") and _by_name(file) == GRUB]
    if second:
        return _identify(tree, second[0], on_esp)
    return GRUB if b"grub_" in content else ""


def _registered_program(tree: Tree, esp: str, on_esp: list[str]) -> str:
    """Return the first program on the ESP in the firmware's boot order.

    An option that comes before the present boot's and names no file, such as the network's, has
    been seen to fail.
    """
    by_name = {file[len(esp) :].lower(): file for file in on_esp}
    current = _variable(tree, "BootCurrent", _GLOBAL)
    order = _variable(tree, "BootOrder", _GLOBAL) + current
    for number in re.findall(b"(?s)..", order):
        option = _variable(tree, f"Boot{struct.unpack('<H', number)[0]:04X}", _GLOBAL)
        if not option or not option[0] & 1:  # it is not active
            continue
        # Shim takes the program to start from the option's data, which follows its own path.
        names = re.findall(rb"(?i)\\\0(?:[ -~]\0)+?\.\0e\0f\0i\0", option)
        for name in reversed(names):
            file: str = name.decode("utf-16-le").replace("\\", "/").lower()
            if file in by_name:
                return by_name[file]
            if esp and number == current and not file.startswith("/efi/"):
                return esp + file
        if number == current:
            break
    return ""


def _variable(tree: Tree, name: str, vendor: str) -> bytes:
    """Return an EFI variable's value, which follows four bytes of attributes."""
    return (tree.read(f"{_EFI}/efivars/{name}-{vendor}") or b"")[4:]
