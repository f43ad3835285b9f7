"""Holds the reader of containerd's configuration, and our edits, against `config dump`.

That subcommand only prints. It runs on a temporary folder, and no VM is needed.
"""

import json
import os
import random
import subprocess
import tomllib

import pytest

from nodetune.lab import tools
from nodetune.model import paths
from nodetune.model.changes import Restart
from nodetune.model.errors import NodetuneError
from nodetune.model.plan import Plan
from nodetune.model.profile import Profile
from nodetune.model.snapshot import Snapshot
from nodetune.node.apply.executor import Executor
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.kubelet import flavours
from nodetune.node.linux.collecting import add_files
from nodetune.node.linux.tree import Folder
from nodetune.node.platform import Platform
from nodetune.node.runtime import runtimes
from nodetune.node.runtime.runtime import socket_path
from nodetune.node.tiers import nri_knob as knob
from tests.lab import debian

pytestmark = pytest.mark.lab

NRI = "io.containerd.nri.v1.nri"
SEEDS = int(os.environ.get("NODETUNE_TEST_SEEDS", "150"))
FILES = ["config.toml", "a.toml", "conf.d/10-b.toml", "conf.d/9-c.toml", "conf.d/deep/d.toml"]


def debian_containerd(suite):
    return debian.unpacked(suite, "containerd") / "usr/bin/containerd"


def generated_file(dice, name, version):
    lines = []
    if version := dice.choice([version] * 8 + [None, None, 1, 2]):
        lines.append(f"version = {version}")
    up = "../" * name.count("/")
    if dice.random() < (0.85 if name == FILES[0] else 0.3):
        choices = [*FILES, "conf.d/*.toml", "*/*/?.toml", "./conf.d/[^9]*.toml", "none/*.toml"]
        names = [up + choice for choice in dice.sample(choices, dice.randint(1, 3))]
        spellings = [json.dumps(names), str(names), "[ # a ]\n" + json.dumps(names, indent=1)[1:]]
        lines.append(f"imports = {dice.choice(spellings)}")
    plugins = [NRI] * 6 + ["nri"] * (6 if version in (None, 1) else 1)
    if dice.random() < 0.15:
        lines.append(f"disabled_plugins = {['io.containerd.a.v1.b', dice.choice(plugins)]}")
    if dice.random() < 0.1:
        lines.append(f"required_plugins = {[dice.choice(['io.containerd.grpc.v1.cri', 'cri'])]}")
    values = {
        dice.choice(["disable"] * 8 + ["Disable", "DISABLE"]): dice.choice(["true", "false"]),
        "disable_connections": dice.choice(["true", "false"] * 10 + ['"true"']),
        "socket_path": dice.choice(['"/run/other.sock"', "'/var/run/nri/nri.sock'", '""']),
        "plugin_path": '"/opt/nri"',
    }
    pairs = [f"{key} = {value}" for key, value in values.items() if dice.random() < 0.5]
    table = dice.choice(['"{}"', "'{}'"]).format(dice.choice(plugins))
    other = '[plugins."io.containerd.grpc.v1.cri"]\nstream_server_port = "0"'
    lines += dice.choice(
        [
            [],
            [other],
            [f"[plugins.{table}]", *pairs],
            ["[plugins]", other, f"  [plugins.{table}] # disable = false", *pairs],
            [f"[plugins.{table}]", *pairs, "[debug]", 'level = "info"', other],
            ["[plugins]", f"{table} = {{ {', '.join(pairs)} }}"],
            [f"plugins.{table}.{pair}" for pair in pairs],
        ]
    )
    return dice.choice(["\n"] * 5 + ["\r\n"]).join([*lines, dice.choice(["", "# the end"])])


class Node:
    """A root whose /etc/containerd imports only by relative names, so the program can read it."""

    def __init__(self, root, program, seed, versions):
        self.root, self.program = root, program
        dice = random.Random(seed)
        version = dice.choice(versions)
        texts = {f"etc/containerd/{name}": generated_file(dice, name, version) for name in FILES}
        texts["etc/systemd/system/containerd.service"] = "[Service]\nExecStart=/bin/containerd"
        for name, text in texts.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(text.encode())
        (root / "bin").mkdir()
        (root / "bin/containerd").write_text("#!/bin/sh")

    def texts(self):
        return {name: (self.root / "etc/containerd" / name).read_bytes() for name in FILES}

    def platform(self, release):
        snapshot, tree = Snapshot(), Folder(str(self.root))
        add_files(snapshot, tree, paths.LEDGER)
        runtimes.collect(snapshot, tree, flavours.detect(snapshot))
        snapshot.facts["runtime_releases"] = {"containerd": release}
        return Platform(snapshot)

    def converge(self, release, plan):
        changes = knob.changes(self.platform(release), DesiredState(plan))
        edits = [change for change in changes if not isinstance(change, Restart)]
        Executor(str(self.root), self._check).execute(edits)
        return edits

    def _check(self, command):
        # The new main file is checked under another name, so a cycle would read the old one too.
        if not any(b"config.toml" in text for text in self.texts().values()):
            tools.run(self.program, *command[1:])

    def dumped_socket(self):
        """NRI's socket by the real program: "" if NRI is closed, and None if it refuses."""
        config = self.root / "etc/containerd/config.toml"
        command = [self.program, "--config", config, "config", "dump"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            return None
        dump = tomllib.loads(done.stdout)
        table = dump["plugins"].get(NRI)
        # Release 1.7 leaves out a disabled plugin's table, and 2 prints it as it was written.
        if not table or "plugin_config_path" not in table:
            return ""
        closed = table["disable"] or table["disable_connections"]
        return "" if closed else socket_path(table["socket_path"] or paths.NRI_SOCKET)


def release_of(program):
    snapshot = Snapshot(
        {"/etc/systemd/system/containerd.service": f"[Service]\nExecStart=/{program.name}"}
    )
    runtimes.collect(snapshot, Folder(str(program.parent)), flavours.detect(snapshot))
    return snapshot.facts["runtime_releases"]["containerd"]


def test_1_6_is_known_to_have_no_nri():
    program = debian_containerd("bookworm")
    assert NRI not in tools.run(program, "config", "default")
    assert release_of(program) == "before NRI"


@pytest.mark.parametrize(
    ("suite", "release", "versions"),
    [("trixie", "1.7", [None, 1, 2, 2, 2, 2, 2, 3]), ("sid", "2", [None, 1, 2, 2, 3, 3])],
)
def test_generated_configurations_are_read_opened_and_restored(suite, release, versions, tmp_path):
    program, outcomes = debian_containerd(suite), []
    assert release_of(program) == release
    plan = Plan.for_any_shape(Profile())
    for seed in range(SEEDS):
        node = Node(tmp_path / str(seed), program, seed, versions)
        before, socket, where = node.texts(), node.dumped_socket(), f"see {node.root}"
        outcomes.append(socket)
        if socket is None:
            with pytest.raises(NodetuneError):
                node.converge(release, plan)
            assert node.texts() == before, where
            continue
        verdict = node.platform(release).runtime.nri_verdict()
        assert verdict.accepts == (socket == paths.NRI_SOCKET), where
        if not socket and "has a type" in verdict.reason:  # a disabled plugin's table is not read
            continue
        # With no release known, the edit must still suit this one.
        told = release if seed % 3 else None
        node.converge(told, plan)
        after = node.platform(told).runtime
        assert after.nri_verdict().accepts or not told, where
        assert node.dumped_socket() == after.nri_socket or not after.nri_verdict().accepts, where
        assert node.dumped_socket(), where
        assert not (socket and told) or node.texts() == before, where
        assert node.converge(told, plan) == [], where
        node.converge(told, None)
        assert node.texts() == before, where
    assert set(outcomes) == {None, "", paths.NRI_SOCKET, "/run/other.sock"}
