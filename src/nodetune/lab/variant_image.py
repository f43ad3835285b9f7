"""Builds a variant's disk: from the default node's, or from packages for another architecture."""

import os
import shlex
import shutil
import tarfile
from pathlib import Path

from nodetune.lab import image, qemu
from nodetune.lab.tools import DEBIAN_KEYRING, Progress, install, run
from nodetune.lab.variants import Variant

_SCRIPTS = Path(__file__).parent / "guest/variants"
_RELEASE = image.RELEASES[0]
_ROOT_OFFSET = 1 << 20
_BOOT_PARTITION_MIB = 512


def variant_image(variant: Variant, progress: Progress) -> Path:
    """Return the folder that holds disk.raw, and the SSH keys that go with it."""
    base = image.base_image(_RELEASE, (), progress)
    scripts = [_SCRIPTS / "common.sh", _SCRIPTS / f"{variant.name}.sh"]
    name = f"lab-{variant.name}-{image.digest(f'{base.name} {variant}', scripts)}"
    return image.cached(name, lambda work: _build(work, base, variant, progress))


def _build(work: Path, base: Path, variant: Variant, progress: Progress) -> None:
    progress(f"Building the {variant.name} image (once; several minutes): fetching its packages")
    for key in base.glob("*_key*"):
        shutil.copy(key, work / "image")
    setup = _gather_setup_files(work, variant)

    progress(f"Building the {variant.name} image: booting it to install them")
    disk, script = work / "image/disk.raw", f"/lab-setup/{variant.name}.sh"
    if variant.board.architecture == qemu.HOST_ARCHITECTURE:
        _copy_root(base, disk, work / "root")
        with tarfile.open(work / "setup.tar", "w") as archive:
            archive.add(setup, setup.name)
        disks = [*qemu.virtio_disk(disk, "raw"), *qemu.virtio_disk(work / "setup.tar", "raw")]
        root, shell = "/dev/vda1", f'-c "tar --no-same-owner -xf /dev/vdb && exec sh {script}"'
    else:
        _unpack_root(setup, disk, work / "root")
        # There is no initrd yet, and NVMe is the one driver that the kernel has built in.
        disks, root, shell = qemu.nvme_disk(disk, "root"), "/dev/nvme0n1p1", script
    os.truncate(disk, (image.DISK_MIB + _BOOT_PARTITION_MIB) << 20)
    run("sfdisk", "--quiet", disk, stdin=variant.partitions)
    options = [*disks, *image.kernel_and_initrd(work / "root/boot")]
    image.run_in_guest(work, variant.board, options, root, shell)


def _gather_setup_files(work: Path, variant: Variant) -> Path:
    setup = work / "lab-setup"
    shutil.copytree(_SCRIPTS, setup)
    for key in ("user_key.pub", "host_key", "host_key.pub"):
        shutil.copy(work / "image" / key, setup)
    architecture = variant.board.architecture
    _download(setup / "debs", _RELEASE, architecture, "install", "-dy", *variant.packages)
    if variant.from_sid:
        _download(setup / "sid", "sid", architecture, "download", *variant.from_sid)
    if variant.kubelet:
        install(work / "kubernetes", variant.kubelet)
        shutil.copy(work / "kubernetes/bin/kubelet", setup)
    return setup


def _download(folder: Path, suite: str, architecture: str, *apt_arguments: str) -> None:
    """Run apt-get against an empty Debian of that suite, and keep the packages that it fetches."""
    fetch = (
        'export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" && apt-get update --error-on=any && '
        'mkdir -p "$1/debs/partial" && cd "$1/debs" && '
        f'apt-get -o Dir::Cache::archives="$PWD" {shlex.join(apt_arguments)}'
    )
    # sid's index expires within a week, so a host that uses a snapshot has its own policy on that.
    expiry = run("apt-config", "dump", "Acquire::Check-Valid-Until").splitlines()
    folder.mkdir()
    run(
        *("mmdebstrap", "--variant=extract", f"--arch={architecture}", "--skip=update"),
        *(f"--keyring={DEBIAN_KEYRING}", *(f"--aptopt={line}" for line in expiry)),
        *(f"--setup-hook={fetch}", "--setup-hook=sync-out /debs .", suite, "/dev/null"),
        cwd=folder,
    )


def _copy_root(base: Path, disk: Path, root: Path) -> None:
    """Copy the default node's disk, and its /boot into the folder `root`."""
    run("cp", "--sparse=always", base / "disk.raw", disk)
    root.mkdir()
    run("debugfs", "-R", "rdump /boot .", f"{disk}?offset={_ROOT_OFFSET}", cwd=root)


def _unpack_root(setup: Path, disk: Path, root: Path) -> None:
    """Write a disk on which the packages are unpacked, for the guest to install them properly."""
    for package in (setup / "debs").glob("*.deb"):
        run("dpkg-deb", "--extract", package, root)
    setup.rename(root / setup.name)
    disk.touch()
    os.truncate(disk, image.DISK_MIB << 20)
    run(
        *("fakeroot", "mke2fs", "-q", "-t", "ext4", "-L", "labroot", "-d", root),
        *("-E", f"offset={_ROOT_OFFSET}", disk, f"{image.DISK_MIB - 1}M"),
    )
