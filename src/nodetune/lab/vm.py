"""One lab node: an overlay disk, a QEMU process, and the files that reach it over SSH."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from nodetune.errors import InputError, NodetuneError
from nodetune.lab import qemu, tools
from nodetune.lab.image import RELEASES, base_image
from nodetune.lab.tools import Progress

HOST = "lab-node"
_BOOT_DEADLINE_S = 600
_PROGRESS_EVERY_S = 20
_KUBELET_ANSWERS = "busybox wget -q -O- http://127.0.0.1:10248/healthz"


class Lab:
    def __init__(
        self, folder: Path, *, release: str = RELEASES[0], sockets: int = 2, syncs: bool = False
    ) -> None:
        """With `syncs`, the disk keeps what the guest has synced through a power cut."""
        self.release, self.sockets, self._syncs = release, sockets, syncs
        self.folder = folder.resolve()
        self.inventory = self.folder / "inventory.py"
        self.ssh_config = self.folder / "ssh_config"
        self.console = self.folder / "console.log"
        self._disk = self.folder / "disk.qcow2"
        self._pid_file = self.folder / "qemu.pid"
        self._key = self.folder / "user_key"
        self._known_hosts = self.folder / "known_hosts"

    def up(self, progress: Progress, *, may_install: bool = False) -> None:
        if self._pid() is not None:
            progress(f"The lab node in {self.folder} is already running")
            return
        if self.inventory.exists() and not self._disk.exists():
            raise InputError(f"{self.inventory} is not the lab's", hint="choose another --dir")
        tools.ensure_installed(progress, may_install=may_install)
        self._image = base_image(self.release, progress)
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        tools.run(
            *("qemu-img", "create", "-f", "qcow2", "-F", "raw"),
            *("-b", self._image / "disk.raw", self._disk),
        )
        self.power_on(progress)

    def power_on(self, progress: Progress) -> None:
        port = _free_port()
        self._write_access_files(self._image, port)
        progress(f"Booting the lab node ({'KVM' if qemu.kvm_works() else 'emulated'})")
        tools.run(
            *qemu.machine(
                self._disk, "qcow2", self.console, "writeback" if self._syncs else "unsafe"
            ),
            *qemu.topology(self.sockets),
            *qemu.devices(port),
            *("-daemonize", "-pidfile", self._pid_file),
        )
        try:
            self.wait_until(_KUBELET_ANSWERS, "the kubelet", progress)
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
        if not self._disk.exists():
            return
        ours = [self._pid_file, self._key, self._known_hosts, self.inventory, self.ssh_config]
        for path in [*ours, self._disk] + ([] if keep_console else [self.console]):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    @contextlib.contextmanager
    def running(self, progress: Progress, *, may_install: bool = False) -> Iterator[None]:
        self.up(progress, may_install=may_install)
        try:
            yield
        except BaseException:
            self.down(keep_console=True)
            progress(f"The console log is kept in {self.console}")
            raise
        self.down()

    def ssh_command(self) -> list[str]:
        if self._pid() is None:
            raise InputError(f"no lab node runs in {self.folder}", hint="run `nodetune lab up`")
        return ["ssh", "-F", str(self.ssh_config), HOST]

    def run(self, script: str, stdin: str = "") -> str:
        """Runs a shell script as root on the node, and returns what it printed."""
        return tools.run(*self.ssh_command(), script, stdin=stdin)

    def wait_until(
        self, script: str, what: str, progress: Progress, deadline_s: float = _BOOT_DEADLINE_S
    ) -> None:
        started = reported = time.monotonic()
        while subprocess.run([*self.ssh_command(), script], capture_output=True).returncode:
            now = time.monotonic()
            if now - started > deadline_s or self._pid() is None:
                raise NodetuneError(f"gave up waiting for {what}", hint=f"see {self.console}")
            if now - reported > _PROGRESS_EVERY_S:
                progress(f"  waiting for {what} ({now - started:.0f} s)")
                reported = now
            time.sleep(3)

    def _pid(self) -> int | None:
        try:
            pid = int(self._pid_file.read_text())
            arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
        except (OSError, ValueError):
            return None
        # A stale file can name a process id that something else now has.
        return pid if bytes(self._pid_file) in arguments else None

    def _write_access_files(self, image: Path, port: int) -> None:
        shutil.copy(image / "user_key", self._key)
        self._known_hosts.write_text(f"[127.0.0.1]:{port} {(image / 'host_key.pub').read_text()}")
        self.ssh_config.write_text(
            f"Host {HOST}\n  HostName 127.0.0.1\n  Port {port}\n  User root\n"
            f'  IdentityFile "{self._key}"\n  UserKnownHostsFile "{self._known_hosts}"\n'
            "  IdentitiesOnly yes\n  StrictHostKeyChecking yes\n  BatchMode yes\n"
            "  ConnectTimeout 20\n  ServerAliveInterval 30\n"
        )
        data = {
            "ssh_hostname": "127.0.0.1",
            "ssh_port": port,
            "ssh_user": "lab",
            "ssh_key": str(self._key),
            "ssh_known_hosts_file": str(self._known_hosts),
            "ssh_strict_host_key_checking": "yes",
            "_sudo": True,
        }
        self.inventory.write_text(f"lab = [({HOST!r}, {data!r})]\n")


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
