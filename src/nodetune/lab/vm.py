"""One lab node: an overlay disk, a QEMU process, and the files that reach it over SSH."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nodetune.lab import qemu, tools
from nodetune.lab.access import HOST, Access
from nodetune.lab.image import RELEASES, base_image
from nodetune.lab.tools import Progress
from nodetune.lab.variant_image import variant_image
from nodetune.lab.variants import KUBELET_ANSWERS, VARIANTS
from nodetune.model.errors import InputError, NodetuneError

_BOOT_DEADLINE_S = 600
_PROGRESS_EVERY_S = 20
# Its kubelet may be waiting to join a cluster.
_HAS_STARTED = (
    "timeout 20 systemctl is-system-running --wait | grep -E 'running|degraded'",
    "the image to start and take root's SSH key",
)


@dataclass(frozen=True)
class Spec:
    release: str = RELEASES[0]
    packages: tuple[str, ...] = ()  # beside the usual ones
    variant: str | None = None  # a name in VARIANTS, in place of the two above
    image: Path | None = None  # a disk to boot in place of the lab's own; it is never written to
    user_data: Path | None = None  # for that disk's cloud-init
    sockets: int = 2
    syncs: bool = False  # the disk keeps what the guest has synced through a power cut
    nvme: bool = True  # QEMU cannot save the state of a machine that has such a drive
    forwards: tuple[str, ...] = ()  # QEMU's hostfwd and guestfwd options, beside that for SSH
    devices: tuple[str, ...] = ()  # QEMU's further options


class Lab:
    def __init__(self, folder: Path, spec: Spec | None = None) -> None:
        self.spec = spec or Spec()
        self.folder = folder.resolve()
        self._access = Access(self.folder)
        self.inventory, self.ssh_config = self._access.inventory, self._access.ssh_config
        self.console = self.folder / "console.log"
        self.disk = self.folder / "disk.qcow2"
        self._pid_file = self.folder / "qemu.pid"
        self._uefi_variables = self.folder / "uefi-variables.fd"
        self._variant = VARIANTS[self.spec.variant] if self.spec.variant else None
        self._board = self._variant.board if self._variant else qemu.X86_BIOS

    @property
    def is_running(self) -> bool:
        return self._pid() is not None

    def up(self, progress: Progress, *, may_install: bool = False) -> None:
        if self.is_running:
            progress(f"The lab node in {self.folder} is already running")
            return
        if self.inventory.exists() and not self.disk.exists():
            raise InputError(f"{self.inventory} is not the lab's", hint="choose another --dir")
        tools.ensure_installed(self._board, progress, may_install=may_install)
        backing = self._backing_disk(progress)
        if backing.resolve() == self.disk:
            raise InputError(f"{backing} would be overwritten", hint="choose another --dir")
        kind = qemu.disk_format(backing)
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if self.disk.exists():  # a node that was cut off, whose key and seed may be half written
            self._access.remove()
        tools.run(
            "qemu-img", "create", "-f", "qcow2", "-F", kind, "-b", backing.resolve(), self.disk
        )
        if uefi := self._board.uefi:
            shutil.copyfile(uefi.variables, self._uefi_variables)
        self.power_on(progress)

    def power_on(self, progress: Progress) -> None:
        spec, board, port, key_options = self.spec, self._board, _free_port(), []
        try:
            if spec.image:
                key_options = self._access.set_up_for_custom_image(port, spec.user_data)
            else:
                self._access.set_up_for_base_image(self._base_image(progress), port)
            progress(f"Booting the lab node ({'KVM' if qemu.kvm_works(board) else 'emulated'})")
            cache = "writeback" if spec.syncs else "unsafe"
            tools.run(
                *(*qemu.machine(board, self.console), *qemu.virtio_disk(self.disk, "qcow2", cache)),
                *(qemu.flash(board.uefi.code, self._uefi_variables) if board.uefi else []),
                *(*qemu.topology(board, spec.sockets), *qemu.isolated_network(port, spec.forwards)),
                *(qemu.empty_nvme_drive() if spec.nvme else []),
                *(*key_options, *spec.devices),
                *("-daemonize", "-pidfile", self._pid_file),
            )
            self._await_start(progress)
        except BaseException:
            self.down(keep_console=True)
            raise

    def cut_power(self) -> None:
        if (pid := self._pid()) is not None:
            os.kill(pid, signal.SIGKILL)
        # Its hold on the disk outlasts its command line.
        while pid and _has_threads(pid):
            time.sleep(0.1)

    def down(self, *, keep_console: bool = False) -> None:
        self.cut_power()
        if not self.disk.exists():
            return
        self._access.remove()
        files = [self._pid_file, self.disk, self._uefi_variables]
        for path in files if keep_console else [*files, self.console]:
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    @contextlib.contextmanager
    def running(
        self, progress: Progress, *, may_install: bool = False, keep: bool = False
    ) -> Iterator[None]:
        """Run the node during the block. With `keep`, it stays up unless the block fails."""
        self.up(progress, may_install=may_install)
        try:
            yield
        except BaseException:
            self.down(keep_console=True)
            progress(f"The console log is kept in {self.console}")
            raise
        if not keep:
            self.down()

    def ssh_command(self) -> list[str]:
        if not self.is_running:
            raise InputError(f"no lab node runs in {self.folder}", hint="run `nodetune lab up`")
        return ["ssh", "-F", str(self.ssh_config), HOST]

    def run(self, script: str, stdin: str = "") -> str:
        """Run a shell script as root on the node, and return what it printed."""
        return tools.run(*self.ssh_command(), script, stdin=stdin)

    def succeeds(self, script: str) -> bool:
        done = subprocess.run(
            [*self.ssh_command(), script], stdin=subprocess.DEVNULL, capture_output=True
        )
        return done.returncode == 0

    def wait_until(
        self, script: str, what: str, progress: Progress, deadline_s: float = _BOOT_DEADLINE_S
    ) -> None:
        started = reported = time.monotonic()
        while not self.succeeds(script):
            now = time.monotonic()
            if now - started > deadline_s or not self.is_running:
                raise NodetuneError(f"gave up waiting for {what}", hint=f"see {self.console}")
            if now - reported > _PROGRESS_EVERY_S:
                progress(f"  waiting for {what} ({now - started:.0f} s)")
                reported = now
            time.sleep(1)

    def _await_start(self, progress: Progress) -> None:
        ready = self._variant.ready if self._variant else KUBELET_ANSWERS
        self.wait_until(*(_HAS_STARTED if self.spec.image else ready), progress)

    def _backing_disk(self, progress: Progress) -> Path:
        return self.spec.image or self._base_image(progress) / "disk.raw"

    def _pid(self) -> int | None:
        try:
            pid = int(self._pid_file.read_text())
            arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
        except (OSError, ValueError):
            return None
        # A stale file can name a process id that something else now has.
        return pid if bytes(self._pid_file) in arguments else None

    def _base_image(self, progress: Progress) -> Path:
        if self._variant:
            return variant_image(self._variant, progress)
        return base_image(self.spec.release, self.spec.packages, progress)


def _has_threads(pid: int) -> bool:
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
    return not ("State:\tZ" in status and "Threads:\t1\n" in status)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
