"""The programs that the lab needs on this machine."""

import asyncio
import os
import platform
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import tenacity

from nodetune.lab.qemu import Board
from nodetune.model.errors import NodetuneError

Progress = Callable[[str], None]

DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
_SUDO = () if os.geteuid() == 0 else ("sudo",)
_APT_RETRY_S, _APT_TIMEOUT_S = 10, 900
_PACKAGE_OF_PROGRAM = {
    "qemu-system-x86_64": "qemu-system-x86",
    "qemu-img": "qemu-utils",
    "mmdebstrap": "mmdebstrap",
    "fakeroot": "fakeroot",
    "newuidmap": "uidmap",
    "mke2fs": "e2fsprogs",
    "sfdisk": "fdisk",
    "ssh": "openssh-client",
}


def ensure_installed(board: Board, progress: Progress, *, may_install: bool) -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise NodetuneError("the lab runs only on x86-64 Linux")
    needed = {**_PACKAGE_OF_PROGRAM, board.program: board.package}
    missing = [
        package
        for program, package in needed.items()
        if not shutil.which(program, path=_SEARCH_PATH)
    ]
    if not DEBIAN_KEYRING.exists():
        missing.append("debian-archive-keyring")
    if board.uefi and not board.uefi.code.exists():
        missing.append(board.uefi.package)
    if not missing:
        return
    if not (may_install and shutil.which("apt-get")):
        raise NodetuneError(
            f"the lab needs these system packages: {' '.join(missing)}",
            hint="install them, or on Debian and Ubuntu pass --install-packages",
        )
    progress(f"Installing system packages with apt-get: {' '.join(missing)}")
    apt_get(progress, "update")
    apt_get(progress, "install", "--yes", "--no-install-recommends", *missing)


def apt_get(progress: Progress, *arguments: str) -> None:
    """Run apt-get, and wait for its locks, which a new machine's own updates often hold."""
    command = [*_SUDO, "env", "DEBIAN_FRONTEND=noninteractive", "LC_ALL=C", "apt-get", "-qq"]

    def say_waiting(state: tenacity.RetryCallState) -> None:
        waited_s = state.seconds_since_start
        progress(f"  waiting for another program to release apt's lock ({waited_s:.0f} s)")

    # DPkg::Lock::Timeout would cover neither the package lists' lock nor the archives'.
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: "Could not get lock" in str(error)),
        wait=tenacity.wait_fixed(_APT_RETRY_S),
        stop=tenacity.stop_after_delay(_APT_TIMEOUT_S),
        before_sleep=say_waiting,
        reraise=True,
    )
    retrying(run, *command, *arguments)


def install(prefix: Path, *packages: str) -> None:
    """Install conda-forge packages into the folder `prefix`."""
    try:
        import rattler
    except ImportError:
        raise NodetuneError(
            "the lab needs py-rattler to fetch a kubelet", hint="install nodetune's `lab` extra"
        ) from None

    async def fetch() -> None:
        records = await rattler.solve(
            ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, show_progress=False)

    try:
        asyncio.run(fetch())
    except Exception as error:  # rattler's errors share no base class
        names = ", ".join(packages)
        raise NodetuneError(f"cannot fetch {names} from conda-forge: {error}") from None


def run(*command: str | Path, stdin: str = "", cwd: Path | None = None) -> str:
    done = subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, "PATH": _SEARCH_PATH},
    )
    if done.returncode:
        raise NodetuneError(f"{command[0]} failed: {done.stderr.strip()[-2000:]}")
    return done.stdout
