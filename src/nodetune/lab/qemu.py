"""QEMU command lines."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from nodetune.model.errors import InputError, failing_as

_MEMORY_MIB = 2048


@dataclass(frozen=True)
class Firmware:
    package: str
    code: Path
    variables: Path  # each node writes to a copy


@dataclass(frozen=True)
class Board:
    architecture: str  # as Debian names it
    program: str
    package: str
    machine: str
    emulated_cpu: str
    console: str
    threads_per_core: int
    uefi: Firmware | None = None


_OVMF = Firmware(
    "ovmf",
    Path("/usr/share/OVMF/OVMF_CODE_4M.secboot.fd"),
    Path("/usr/share/OVMF/OVMF_VARS_4M.ms.fd"),
)
_AAVMF = Firmware(
    "qemu-efi-aarch64",
    Path("/usr/share/AAVMF/AAVMF_CODE.fd"),
    Path("/usr/share/AAVMF/AAVMF_VARS.fd"),
)
HOST_ARCHITECTURE = "amd64"
X86_BIOS = Board(
    architecture=HOST_ARCHITECTURE,
    program="qemu-system-x86_64",
    package="qemu-system-x86",
    machine="q35,sata=off,smbus=off",
    emulated_cpu="Nehalem",
    console="ttyS0",
    threads_per_core=2,
)
X86_SECURE_BOOT = replace(X86_BIOS, machine=f"{X86_BIOS.machine},smm=on", uefi=_OVMF)
ARM64 = Board(
    architecture="arm64",
    program="qemu-system-aarch64",
    package="qemu-system-arm",
    machine="virt,gic-version=3",
    emulated_cpu="neoverse-n1",
    console="ttyAMA0",
    threads_per_core=1,
    uefi=_AAVMF,
)


def kvm_works(board: Board) -> bool:
    if os.environ.get("NODETUNE_LAB_EMULATE") or board.architecture != HOST_ARCHITECTURE:
        return False
    # A guest can have /dev/kvm without the processor support that makes it usable.
    in_hardware = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    return bool(in_hardware) and os.access("/dev/kvm", os.R_OK | os.W_OK)


def option_value(path: Path) -> str:
    return str(path).replace(",", ",,")


def disk_format(disk: Path) -> str:
    with failing_as(f"cannot read the image {disk}"), disk.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"QFI\xfb"):
        return "qcow2"
    if start[510:] != b"\x55\xaa":
        raise InputError(
            f"{disk} is neither a qcow2 image nor a raw disk with a boot sector",
            hint="convert it with qemu-img",
        )
    return "raw"


def machine(board: Board, console: Path) -> list[str]:
    processor = (
        "kvm -cpu host" if kvm_works(board) else f"tcg,thread=multi -cpu {board.emulated_cpu}"
    )
    return [
        *f"{board.program} -machine {board.machine} -accel {processor} -m {_MEMORY_MIB}".split(),
        *("-nodefaults", "-display", "none", "-device", "virtio-rng-pci"),
        *("-chardev", f"file,id=console,path={option_value(console)}"),
        *("-serial", "chardev:console"),
    ]


def virtio_disk(disk: Path, disk_format: str, cache: str = "unsafe") -> list[str]:
    return ["-drive", f"file={option_value(disk)},format={disk_format},if=virtio,cache={cache}"]


def nvme_disk(disk: Path, name: str) -> list[str]:
    return [
        *("-drive", f"file={option_value(disk)},format=raw,if=none,id={name},cache=unsafe"),
        *("-device", f"nvme,drive={name},serial={name}"),
    ]


def flash(code: Path, variables: Path) -> list[str]:
    return [
        *("-drive", f"file={option_value(code)},format=raw,if=pflash,readonly=on"),
        *("-drive", f"file={option_value(variables)},format=raw,if=pflash"),
    ]


def topology(board: Board, sockets: int) -> list[str]:
    """Return the options for the CPUs. Each socket is a NUMA node of four."""
    threads = board.threads_per_core
    options = ["-smp", f"{4 * sockets},sockets={sockets},cores={4 // threads},threads={threads}"]
    for node in range(sockets):
        options += ["-object", f"memory-backend-ram,id=ram{node},size={_MEMORY_MIB // sockets}M"]
        options += ["-numa", f"node,nodeid={node},cpus={4 * node}-{4 * node + 3},memdev=ram{node}"]
    return options


def isolated_network(ssh_port: int, forwards: tuple[str, ...] = ()) -> list[str]:
    network = ["user,id=net,restrict=on", f"hostfwd=tcp:127.0.0.1:{ssh_port}-:22", *forwards]
    return ["-netdev", ",".join(network), "-device", "virtio-net-pci,netdev=net,romfile="]


def empty_nvme_drive() -> list[str]:
    """Return the options for a drive whose IRQs the kernel manages."""
    return [
        *("-blockdev", "null-co,node-name=scratch,size=67108864,read-zeroes=on"),
        *("-device", "nvme,drive=scratch,serial=lab"),
    ]
