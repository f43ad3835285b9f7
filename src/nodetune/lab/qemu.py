"""QEMU command lines."""

import os
import re
from pathlib import Path

from nodetune.errors import InputError, failing_as

_MEMORY_MIB = 2048


def kvm_works() -> bool:
    if os.environ.get("NODETUNE_LAB_EMULATE"):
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


def machine(disk: Path, disk_format: str, console: Path, cache: str = "unsafe") -> list[str]:
    processor = "kvm -cpu host" if kvm_works() else "tcg,thread=multi -cpu Nehalem"
    return [
        *f"qemu-system-x86_64 -machine q35 -accel {processor} -m {_MEMORY_MIB}".split(),
        *("-nodefaults", "-display", "none", "-device", "virtio-rng-pci"),
        *("-chardev", f"file,id=console,path={option_value(console)}"),
        *("-serial", "chardev:console"),
        *("-drive", f"file={option_value(disk)},format={disk_format},if=virtio,cache={cache}"),
    ]


def topology(sockets: int) -> list[str]:
    """Return the options for the CPUs. Each socket is a NUMA node of two two-thread cores."""
    options = ["-smp", f"{4 * sockets},sockets={sockets},cores=2,threads=2"]
    for node in range(sockets):
        options += ["-object", f"memory-backend-ram,id=ram{node},size={_MEMORY_MIB // sockets}M"]
        options += ["-numa", f"node,nodeid={node},cpus={4 * node}-{4 * node + 3},memdev=ram{node}"]
    return options


def devices(ssh_port: int) -> list[str]:
    """Return the options for an isolated network, and an NVMe drive with kernel-managed IRQs."""
    return [
        *("-netdev", f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{ssh_port}-:22"),
        *("-device", "virtio-net-pci,netdev=net,romfile="),
        *("-blockdev", "null-co,node-name=scratch,size=67108864,read-zeroes=on"),
        *("-device", "nvme,drive=scratch,serial=lab"),
    ]
