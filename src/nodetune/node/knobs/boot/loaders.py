"""Boot loaders. To add one, subclass `BootLoader` in a file here and list it in `LOADERS`."""

from nodetune.node.knobs.boot import generated_grub, grub, systemd_boot, unsupported
from nodetune.node.knobs.boot.loader import BootLoader
from nodetune.node.linux.reads import Reads
from nodetune.node.platform import Platform

LOADERS = (
    generated_grub.GeneratedGrub,
    grub.Grub,
    systemd_boot.SystemdBoot,
    unsupported.Unsupported,
)
READS = Reads.union(loader.reads for loader in LOADERS)


def boot_loader(node: Platform) -> BootLoader:
    return next(loader for loader in (kind(node) for kind in LOADERS) if loader.detect())
