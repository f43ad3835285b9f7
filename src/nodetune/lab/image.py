"""Builds the lab's base disk once, and caches it by a hash of its recipe."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import tarfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from nodetune.lab import qemu
from nodetune.lab.tools import DEBIAN_KEYRING, Progress, install, run
from nodetune.model.errors import NodetuneError
from nodetune.node.linux.files import sync

_GUEST_FILES = Path(__file__).parent / "guest"
RELEASES = ("trixie", "bookworm")
_KUBERNETES = "kubernetes-node 1.34.*"
_KERNEL = "linux-image-cloud-amd64"
_PACKAGES = (
    "systemd-sysv,udev,dbus,{kernel},grub-pc-bin,grub2-common,openssh-server,"
    "python3,containerd,runc,irqbalance,iproute2,iptables,kmod,procps,sudo,busybox-static"
)
DISK_MIB = 4096
_INSTALL_DEADLINE_S = 1800


def base_image(release: str, extra_packages: Sequence[str], progress: Progress) -> Path:
    """Return the folder that holds disk.raw, and the SSH keys that go with it.

    A kernel among the extra packages replaces the default one.
    """
    kernel = next((name for name in extra_packages if name.startswith("linux-image-")), _KERNEL)
    packages = ",".join([_PACKAGES.format(kernel=kernel), *extra_packages])
    name = f"lab-{_recipe_hash(release, packages)}"
    return cached(name, lambda work: _build(work, release, packages, progress))


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """Return the cache's folder `name`. If it is new, `build(work)` first fills work/image."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nodetune"
    cache.mkdir(parents=True, exist_ok=True, mode=0o700)
    image = cache / name
    with (cache / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not image.exists():
            work = cache / f"{name}.building"
            shutil.rmtree(work, ignore_errors=True)
            (work / "image").mkdir(parents=True)
            build(work)
            # After a power cut, the name could otherwise be there without the content.
            for path in [*(work / "image").iterdir(), work / "image"]:
                sync(str(path))
            (work / "image").rename(image)
            shutil.rmtree(work)
    return image


def digest(settings: str, files: Iterable[Path]) -> str:
    recipe = hashlib.sha256(settings.encode())
    for path in files:
        recipe.update(path.name.encode() + path.read_bytes())
    return recipe.hexdigest()[:12]


def _recipe_hash(release: str, packages: str) -> str:
    # pip leaves a __pycache__ among them.
    files = sorted(filter(Path.is_file, _GUEST_FILES.iterdir()))
    return digest(f"{release} {_KUBERNETES} {packages} {DISK_MIB}", files)


def _build(work: Path, release: str, packages: str, progress: Progress) -> None:
    progress("Building the lab image (once; a few minutes): fetching the kubelet")
    install(work / "kubernetes", _KUBERNETES)
    for key in ("user_key", "host_key"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", work / "image" / key)
    with tarfile.open(work / "setup.tar", "w") as setup:
        setup.add(_GUEST_FILES, "lab-setup")
        setup.add(work / "kubernetes/bin/kubelet", "lab-setup/kubelet")
        for key in ("user_key.pub", "host_key", "host_key.pub"):
            setup.add(work / "image" / key, f"lab-setup/{key}")

    progress(f"Building the lab image: installing Debian {release}")
    run(
        *("mmdebstrap", "--variant=minbase", f"--keyring={DEBIAN_KEYRING}"),
        *(f"--include={packages}", "--dpkgopt=force-unsafe-io", release, work / "root.tar"),
    )

    progress("Building the lab image: writing the disk")
    disk = work / "image/disk.raw"
    with disk.open("wb") as sparse:
        sparse.truncate(DISK_MIB << 20)
    run("sfdisk", "--quiet", disk, stdin="start=1MiB, type=83, bootable\n")
    run("fakeroot", "sh", _GUEST_FILES / "write-disk.sh", f"{DISK_MIB - 1}M", cwd=work)

    progress("Building the lab image: booting it to install GRUB")
    options = [*qemu.virtio_disk(disk, "raw"), *kernel_and_initrd(work / "root/boot")]
    run_in_guest(work, qemu.X86_BIOS, options, "/dev/vda1", "/lab-setup/setup.sh")


def kernel_and_initrd(boot: Path) -> list[str]:
    options = ["-kernel", str(next(boot.glob("vmlinuz-*")))]
    for initrd in boot.glob("initrd*"):
        options += ["-initrd", str(initrd)]
    return options


def run_in_guest(work: Path, board: qemu.Board, options: list[str], root: str, shell: str) -> None:
    """Boot a kernel directly, with sh as PID 1. `shell` is its arguments."""
    console = work / "console.log"
    arguments = f"root={root} rootwait rw console={board.console} mitigations=off quiet panic=-1"
    command = [
        *qemu.machine(board, console),
        *("-smp", "1", "-no-reboot", *options),
        *("-append", f"{arguments} init=/bin/sh -- {shell}"),
    ]
    try:
        subprocess.run(command, timeout=_INSTALL_DEADLINE_S, check=True, stdin=subprocess.DEVNULL)
    except subprocess.SubprocessError as error:
        raise NodetuneError(f"QEMU failed: {error}", hint=f"see {console}") from None
    if "LAB-SETUP-DONE" not in console.read_text(errors="replace"):
        raise NodetuneError("the lab image could not set itself up", hint=f"see {console}")
