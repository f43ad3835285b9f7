"""The start hook's script and the real nodetune-node, in a chroot."""

import fcntl
import subprocess

import pytest

from nodetune.fleet import bundle
from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.apply import lock
from nodetune.node.knobs import start_hook
from tests.release.conftest import tuned as tuned
from tests.stand_ins.node import CHECKPOINT, KUBELET_CONFIG, StandInNode

UNIT = "kubelet.service"
DROP_IN = "/etc/kubernetes/kubelet.conf.d/90-nodetune.conf"
EXITS = f"{paths.STARTS}/{UNIT}.exits"
CRASH = "echo Traceback >&2; echo KeyError >&2; exit 1"


@pytest.fixture
def hooked(tuned, tmp_path):
    node = StandInNode(tmp_path / "other")
    files = start_hook.files(node.platform(), node.desired().plan)
    tuned.write(paths.START_HOOK, files[paths.START_HOOK])
    tuned.write("/proc/uptime", "20.50 1.00\n")
    for name in ("flock", "mkdir", "tail", "tee", "true"):
        tuned.path(f"/usr/bin/{name}").symlink_to(f"/host/usr/bin/{name}")
    return tuned


def hook(node, verb="start", variables=""):
    command = node.command(f"{variables} /bin/sh {paths.START_HOOK} {verb} {UNIT}")
    done = subprocess.run(command, capture_output=True, text=True, timeout=80)
    assert done.returncode == 0, done.stderr


def kubelet_exits(node):
    hook(node, "stop", "SERVICE_RESULT=exit-code EXIT_CODE=exited INVOCATION_ID=abc")


def program(node, script):
    node.write(paths.PROGRAM, f"#!/bin/sh\n{script}\n", 0o755)


def test_the_program_leaves_out_what_would_stop_the_kubelet(hooked):
    hooked.write(paths.PROGRAM, "", 0o755)
    hooked.path(paths.PROGRAM).write_bytes(bundle.zipapp())
    hooked.write(KUBELET_CONFIG, "kubeReservedCgroup: /a\nenforceNodeAllocatable: [kube-reserved]")
    hook(hooked)
    assert list(hooked.path(paths.STARTS).glob("*.error")) == []
    assert "enforceNodeAllocatable" in hooked.read(paths.left_out(UNIT))
    assert (hooked.path(DROP_IN).exists(), hooked.path(CHECKPOINT).exists()) == (False, False)


@pytest.mark.parametrize(("fault", "said"), [("crashes", "KeyError"), ("is missing", "No such")])
def test_without_the_program_our_settings_go_once_the_kubelet_has_exited(hooked, fault, said):
    program(hooked, CRASH)
    if fault == "is missing":
        hooked.path(paths.PROGRAM).unlink()
    hook(hooked)
    assert (said in hooked.read(paths.start_error(UNIT)), hooked.path(DROP_IN).exists()) == (
        True,
        True,
    )
    before = set(hooked.persistent_files())
    kubelet_exits(hooked)
    hook(hooked)
    assert before - set(hooked.persistent_files()) == {DROP_IN[1:]}
    assert DROP_IN in hooked.read(paths.left_out(UNIT))
    assert not hooked.path(CHECKPOINT).exists()


def test_a_program_that_hangs_is_ended(hooked):
    hooked.write(paths.START_HOOK, hooked.read(paths.START_HOOK).replace(" 75 ", " 0.2 "))
    program(hooked, "sleep 999")
    hook(hooked)
    assert "ran out of time" in hooked.read(paths.start_error(UNIT))


def test_on_a_read_only_disk_an_empty_drop_in_is_mounted_over_ours(hooked):
    hooked.path("/usr/bin/mount").symlink_to("/host/usr/bin/mount")
    program(hooked, CRASH)
    hooked.write(EXITS, "abc\n")
    script = f"mount --bind -o ro /etc /etc; sh {paths.START_HOOK} start {UNIT} >&2; cat {DROP_IN}"
    seen = subprocess.run(hooked.command(script), capture_output=True, text=True)
    assert seen.stdout.splitlines()[1:] == ["kind: KubeletConfiguration"], seen.stderr
    assert "static" in hooked.read(DROP_IN)


def test_under_pods_the_script_alone_changes_nothing(hooked):
    program(hooked, CRASH)
    hooked.write("/sys/fs/cgroup/kubepods.slice/cgroup.events", "populated 1\n")
    hooked.write(EXITS, "abc\n")
    hook(hooked)
    assert (hooked.path(DROP_IN).exists(), hooked.path(CHECKPOINT).exists()) == (True, True)


def test_only_early_exits_in_a_row_are_counted(hooked):
    program(hooked, "")
    hook(hooked)
    kubelet_exits(hooked)
    kubelet_exits(hooked)
    assert hooked.read(EXITS) == "abc\nabc\n"
    hook(hooked, "stop", "SERVICE_RESULT=success EXIT_CODE=exited")
    hooked.write("/proc/uptime", "900.00 1.00\n")
    kubelet_exits(hooked)
    assert not hooked.path(EXITS).exists()


def test_a_restart_by_apply_waits_for_no_lock_unless_that_run_has_died(hooked):
    program(hooked, CRASH)
    hooked.write(f"{paths.STALE_UNITS}/{UNIT}", "stopped")
    hooked.write(paths.left_out(UNIT), "earlier\n")
    with hooked.path(paths.LOCK).open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        hook(hooked)
        with pytest.raises(NodetuneError, match="another run holds"):
            lock.wait_until_free(held.name, 0.1)
    assert [path.name for path in hooked.path(paths.STARTS).iterdir()] == [f"{UNIT}.started"]
    hook(hooked)
    assert hooked.path(paths.start_error(UNIT)).exists()
