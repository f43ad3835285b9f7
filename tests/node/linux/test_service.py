"""Our reader of units. tests/lab/test_readers.py also starts them under a real systemd."""

import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from nodetune.model.snapshot import Snapshot
from nodetune.node.linux import envfile
from nodetune.node.linux.service import Service, parse_flags
from nodetune.node.linux.tree import ImageRoot
from tests.stand_ins import unit_generator

ETC, USR = "/etc/systemd/system", "/usr/lib/systemd/system"
GENERATOR = Path("/usr/lib/systemd/user-environment-generators/30-systemd-environment-d-generator")


def read(root, files, links=None, unit="kubelet.service"):
    unit_generator.write(root, files, links or {})
    snapshot = Snapshot()
    Service.collect(snapshot, ImageRoot(str(root)), unit)
    return Service.read(snapshot, unit)


def kubelet(root, *lines, **files):
    unit = {f"{USR}/kubelet.service": "\n".join(["[Service]", *lines])}
    return read(root, unit | {f"/opt/{name}": text for name, text in files.items()})


def through_a_shell(script):
    return subprocess.check_output(["bash", "-c", script]).decode().split("\0")[:-1]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("seed", range(25))
def test_generated_units_load_as_in_systemd(tmp_path, seed):
    unit, files, links = unit_generator.generate(seed, "/bin/true", type_wide=True, variables=False)
    service = read(tmp_path, files, links, unit)
    dump = subprocess.run(
        [shutil.which("systemd-analyze"), "verify", "--man=no", f"--root={tmp_path}", unit],
        env={"SYSTEMD_LOG_LEVEL": "debug"}, capture_output=True, text=True,
    ).stdout.replace(str(tmp_path), "")  # fmt: skip
    dump = dump.partition(f"-> Unit {unit}:")[2].partition("-> Unit ")[0]

    def dumped(name):
        return re.findall(rf"(?m)^\t+(?:{name}): (.*)$", dump)

    assert service.unit_paths == [p for p in dumped("Fragment Path|DropIn Path") if p not in links]
    assert service.argv == through_a_shell(
        rf"printf '%s\0' {dumped('Command Line')[0]}".replace(" #", r" \#")
    )
    assert service._environment_patterns == [path[1:] for path in dumped("EnvironmentFile")]
    if not (dumped("EnvironmentFile") or dumped("UnsetEnvironment")):
        assert service.environment == dict(line.split("=", 1) for line in dumped("Environment"))


@pytest.mark.skipif(not GENERATOR.exists(), reason="needs systemd's reader of environment.d")
@pytest.mark.parametrize("seed", range(25))
def test_generated_environment_files_read_as_in_systemd(tmp_path, seed):
    text = unit_generator.environment_file(random.Random(seed))
    # That reader is the one of EnvironmentFile=, but passes over empty values.
    text = re.sub(r"(?m)^(.*= ?)$", r"\1x", text)
    (tmp_path / "environment.d").mkdir()
    (tmp_path / "environment.d/a.conf").write_text(text)
    printed = subprocess.run(
        [GENERATOR], env={"XDG_CONFIG_HOME": tmp_path}, capture_output=True, text=True
    ).stdout
    pairs = re.findall(r'(?m)^(V_\w)="?(.*?)"?$', printed)
    unescaped = {name: value.encode().decode("unicode_escape") for name, value in pairs}
    assert envfile.parse(text) == unescaped


@pytest.mark.parametrize("mask", [{"links": {f"{ETC}/kubelet.service": "/dev/null"}}, {}])
def test_a_masked_unit_is_absent(tmp_path, mask):
    empty = {} if mask else {f"{ETC}/kubelet.service": ""}
    files = {f"{USR}/kubelet.service": "[Service]\nExecStart=/bin/kubelet", **empty}
    assert read(tmp_path, files, **mask) is None


def test_an_alias_has_the_real_units_name_and_the_drop_ins_of_both(tmp_path):
    files = {
        f"{USR}/acme-kubelet.service": "[Service]\nExecStart=/bin/kubelet %N $A $B",
        f"{ETC}/acme-kubelet.service.d/a.conf": "[Service]\nEnvironment=A=1",
        f"{ETC}/kubelet.service.d/b.conf": "[Service]\nEnvironment=B=2",
    }
    service = read(tmp_path, files, {f"{ETC}/kubelet.service": f"{USR}/acme-kubelet.service"})
    assert service.command == ["/bin/kubelet", "acme-kubelet", "1", "2"]


def test_a_bare_variable_splits_and_a_braced_one_does_not(tmp_path):
    command = "ExecStart=-@/bin/kubelet name $A ${A} x$A $$A $UNSET ${UNSET}"
    service = kubelet(
        tmp_path, "EnvironmentFile=/opt/env", "Environment=A=lost", command, env="A=1 '2 3'"
    )
    assert service.command == ["/bin/kubelet", "1", "2 3", "1 '2 3'", "x$A", "$A", ""]


def test_the_managers_default_environment_comes_first(tmp_path):
    files = {
        "/etc/systemd/system.conf.d/a.conf": "[Manager]\nDefaultEnvironment=A=1 B=2",
        f"{USR}/kubelet.service": "[Service]\nEnvironment=B=3\nExecStart=/bin/kubelet $A $B",
    }
    assert read(tmp_path, files).command == ["/bin/kubelet", "1", "3"]


SCRIPT = """#!/bin/sh
# exec kubelet --commented-out
set -eu; mkdir -p /var/lib/kubelet
BIN=/bin
export FLAGS="--a=1 ${UNSET:---b=2}"
exec nice -n 5 $BIN/kubelet $FLAGS \\
    "$@" >> /var/log/kubelet 2>&1
"""


@pytest.mark.parametrize(
    "command",
    [
        "/bin/sh -c 'exec /bin/kubelet --a=1 \"--b=2\" $ARGS'",
        "/bin/bash -ec 'sleep 1 && /bin/kubelet --a=1 --b=2 $${ARGS} | tee /var/log/kubelet'",
        "/usr/bin/env PATH=/bin /bin/kubelet --a=1 --b=2 $ARGS",
        "/opt/start $ARGS",
        "/bin/bash /opt/start $ARGS",
    ],
)
def test_the_command_is_found_behind_a_wrapper(tmp_path, command):
    service = kubelet(tmp_path, "Environment='ARGS=--c --d'", f"ExecStart={command}", start=SCRIPT)
    assert service.command == ["/bin/kubelet", "--a=1", "--b=2", "--c", "--d"]
    assert service.expands("ARGS")


@pytest.mark.parametrize(
    "command",
    [
        "/bin/kubelet ${ARGS}",
        ":/bin/kubelet $ARGS",
        "/bin/sh -c '/bin/kubelet \"$ARGS\"'",
        "/opt/s $ARGS",
    ],
)
def test_a_variable_that_does_not_become_arguments_is_known(tmp_path, command):
    service = kubelet(tmp_path, f"ExecStart={command}", s="#!/bin/sh\nexec /bin/kubelet --v=2\n")
    assert not service.expands("ARGS")


def test_flags_read_as_in_go():
    command = ["kubelet", "--a_b", "x", "--on", "--adjust", "-999", "-v=1", "--v", "2", "--", "--z"]
    assert parse_flags(command) == {"a-b": "x", "on": "", "adjust": "-999", "v": "2"}
