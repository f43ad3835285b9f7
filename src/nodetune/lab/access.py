"""Writes the keys, the SSH configuration and the inventory for a lab node."""

import base64
import json
import shutil
import uuid
from pathlib import Path

from nodetune.lab import qemu, tools
from nodetune.model.errors import failing_as

HOST = "lab-node"


class Access:
    def __init__(self, folder: Path) -> None:
        self.inventory = folder / "inventory.py"
        self.ssh_config = folder / "ssh_config"
        self._key = folder / "user_key"
        self._public_key = folder / "user_key.pub"
        self._known_hosts = folder / "known_hosts"
        self._seed = folder / "cidata"

    def set_up_for_base_image(self, image: Path, port: int) -> None:
        shutil.copy(image / "user_key", self._key)
        self._known_hosts.write_text(f"[127.0.0.1]:{port} {(image / 'host_key.pub').read_text()}")
        self._write(port, "yes", {"ssh_user": "lab", "_sudo": True})

    def set_up_for_custom_image(self, port: int, user_data: Path | None) -> list[str]:
        """Return QEMU's options that offer root's key, to systemd (252+) and to cloud-init."""
        if not self._key.exists():
            tools.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", self._key)
        key = self._public_key.read_text()
        # It may make its host key as it boots, so the first one to answer on our port is taken.
        self._known_hosts.write_text("")
        self._write(port, "accept-new", {"ssh_user": "root"})
        if not self._seed.exists():
            self._write_seed(key, user_data)
        rules = f"d /root/.ssh 0700\nf+~ /root/.ssh/authorized_keys 0600 - - - {_base64(key)}\n"
        credential = f"io.systemd.credential.binary:tmpfiles.extra={_base64(rules)}"
        seed = f"driver=vvfat,dir={qemu.option_value(self._seed)},label=CIDATA,read-only=on"
        return [
            *("-smbios", f"type=11,value={credential}"),
            *("-drive", f"{seed},if=none,id=seed"),
            *("-device", "virtio-blk-pci,drive=seed,addr=0x1e"),
        ]

    def remove(self) -> None:
        for path in (self.inventory, self.ssh_config, self._key, self._public_key):
            path.unlink(missing_ok=True)
        self._known_hosts.unlink(missing_ok=True)
        shutil.rmtree(self._seed, ignore_errors=True)

    def _write_seed(self, key: str, user_data: Path | None) -> None:
        with failing_as(f"cannot read {user_data}"):
            content = user_data.read_bytes() if user_data else b""
        vendor_data = {"disable_root": False, "ssh_authorized_keys": [key.strip()]}
        self._seed.mkdir()
        (self._seed / "user-data").write_bytes(content)
        (self._seed / "vendor-data").write_text(f"#cloud-config\n{json.dumps(vendor_data)}\n")
        (self._seed / "meta-data").write_text(f"instance-id: lab-{uuid.uuid4()}\n")

    def _write(self, port: int, host_key_checking: str, login: dict[str, object]) -> None:
        self.ssh_config.write_text(
            f"Host {HOST}\n  HostName 127.0.0.1\n  Port {port}\n  User root\n"
            f'  IdentityFile "{self._key}"\n  UserKnownHostsFile "{self._known_hosts}"\n'
            f"  IdentitiesOnly yes\n  StrictHostKeyChecking {host_key_checking}\n  BatchMode yes\n"
            "  ConnectTimeout 20\n  ServerAliveInterval 30\n"
        )
        data = {
            "ssh_hostname": "127.0.0.1",
            "ssh_port": port,
            "ssh_key": str(self._key),
            "ssh_known_hosts_file": str(self._known_hosts),
            "ssh_strict_host_key_checking": "yes",
            **login,
        }
        self.inventory.write_text(f"lab = [({HOST!r}, {data!r})]\n")


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
