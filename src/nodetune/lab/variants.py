"""Lab nodes that differ from the default one. guest/variants/NAME.sh sets each up."""

from dataclasses import dataclass

from nodetune.lab import qemu

KUBELET_ANSWERS = "busybox wget -q -O- http://127.0.0.1:10248/healthz", "the kubelet"
_SLURM = ("slurmd", "slurmctld")
_GPT_WITH_ESP = "label: gpt\nstart=1MiB, size=4095MiB, type=linux\ntype=uefi\n"


@dataclass(frozen=True)
class Variant:
    name: str
    board: qemu.Board
    partitions: str  # for sfdisk; the first is the root, where the default node has it
    packages: tuple[str, ...]
    from_sid: tuple[str, ...] = ()  # taken without their dependencies
    kubelet: str | None = None  # a conda-forge package, in place of the default node's
    ready: tuple[str, str] = KUBELET_ANSWERS  # a command that succeeds after boot, and its subject


VARIANTS = {
    variant.name: variant
    for variant in (
        Variant(
            "uefi",
            qemu.X86_SECURE_BOOT,
            _GPT_WITH_ESP,
            ("shim-signed", "grub-efi-amd64-signed", "dosfstools", "efibootmgr", *_SLURM),
            from_sid=("containerd",),
        ),
        Variant(
            "bls",
            qemu.X86_BIOS,
            "start=1MiB, size=4095MiB, type=linux\ntype=linux, bootable\n",
            ("xfsprogs",),
            from_sid=("grub2-common", "grub-pc-bin"),
            kubelet="kubernetes-node 1.30.*",
        ),
        Variant(
            "arm64",
            qemu.ARM64,
            _GPT_WITH_ESP,
            (
                *("?essential", "mawk", "systemd-sysv", "udev", "dbus", "kmod", "procps", "sudo"),
                *("linux-image-cloud-arm64", "systemd-boot", "dosfstools", "busybox-static"),
                *("openssh-server", "python3", "irqbalance", "iproute2", *_SLURM),
            ),
            ready=("sinfo --noheader --states=idle,mixed,allocated | grep lab-node", "Slurm"),
        ),
    )
}
