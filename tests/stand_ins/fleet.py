"""Stand-in hosts behind real SSH on loopback: their answers, their server and their inventory."""

import json
import subprocess
import sys
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from nodetune.fleet import bundle
from nodetune.model.snapshot import digest
from nodetune.node import wire
from nodetune.node.apply import lock
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.snapshots import live
from nodetune.node.tiers.observation import observe_window
from tests.stand_ins.observations import observed


def tune(node, **tables):
    """Tunes a stand-in node with the real nodetune-node, so that it has no drift."""
    node.converge(DesiredState(node.desired(**tables).plan, bundle.zipapp()))
    node.reboot()
    assert node.platform().snapshot.facts["program_digest"] == digest(bundle.zipapp())


class StandInFleet:
    def __init__(self, folder):
        self.folder = folder
        key = Ed25519PrivateKey.generate()
        private = (serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH)
        (folder / "key").write_bytes(key.private_bytes(*private, serialization.NoEncryption()))
        public = (serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
        self.public_key = key.public_key().public_bytes(*public).decode()
        (folder / "ssh_config").touch()

    def __enter__(self):
        command = [sys.executable, "-P", Path(__file__).with_name("ssh_server.py"), self.folder]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.ports = json.loads(self._server.stdout.readline())
        known = f"[127.0.0.1]:{self.ports['']} {self.public_key}\n"
        (self.folder / "known_hosts").write_text(known)
        return self

    def __exit__(self, *_):
        with self._server:
            self._server.kill()

    def add_node(self, name, node, pods=(), results=None, errors=None):
        """Stores what a StandInNode would answer now. `results` and `errors` are by function."""
        found = {
            live.snapshot: node.platform().snapshot,
            observe_window: observed(pods=list(pods)),
            lock.acquire: None,
            **(results or {}),
        }
        answers = {function: {"result": result} for function, result in found.items()}
        answers |= {function: {"error": error} for function, error in (errors or {}).items()}
        # The server imports nothing of ours, so it knows a function by its module and name.
        by_name = {f"{f.module}:{f.name}": answer for f, answer in answers.items()}
        (self.folder / f"{name}.json").write_text(wire.dumps(by_name))

    def inventory(self, path, users, **data):
        """Writes an inventory from {host: `NODE` or `NODE+FAULT`}."""
        common = {
            "ssh_hostname": "127.0.0.1",
            "ssh_key": str(self.folder / "key"),
            "ssh_config_file": str(self.folder / "ssh_config"),
            "ssh_known_hosts_file": str(self.folder / "known_hosts"),
            **data,
        }
        hosts = []
        for host, user in users.items():
            port = self.ports.get(user.partition("+")[2], self.ports[""])
            hosts.append((host, {"ssh_user": user, "ssh_port": port}))
        path.write_text(f"gpus = ({hosts!r}, {common!r})\n")
        return path
