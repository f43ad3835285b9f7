"""Unit properties, sent over a real D-Bus daemon to a stand-in for systemd."""

import contextlib
import shutil
import subprocess
import tempfile
import threading

import pytest
from jeepney import MessageType, new_error, new_method_return
from jeepney.bus_messages import message_bus
from jeepney.io.blocking import open_dbus_connection

from nodetune.model.tiers import Setting
from nodetune.node.pods.cgroups import Cgroups
from nodetune.node.tiers.agent import systemd

SLICE = "kubepods-pod1.slice"
DENIED = "org.freedesktop.DBus.Error.AccessDenied"
INVALID = "org.freedesktop.DBus.Error.InvalidArgs"


class StandInSystemd:
    """Answers each call with the next of `errors`, and with success once they run out."""

    def __init__(self, address):
        self.errors, self.calls = [], []
        self.bus = open_dbus_connection(address)
        self.bus.send_and_get_reply(message_bus.RequestName("org.freedesktop.systemd1"))

    def serve(self):
        with contextlib.closing(self.bus), contextlib.suppress(OSError):
            while message := self.bus.receive():
                if message.header.message_type != MessageType.method_call:
                    continue
                self.calls.append(message.body)
                if self.errors:
                    self.bus.send(new_error(message, self.errors.pop(0), "s", ("refused",)))
                else:
                    self.bus.send(new_method_return(message))


@pytest.fixture
def manager(monkeypatch):
    if not shutil.which("dbus-daemon"):
        pytest.skip("dbus-daemon is not installed")
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:path={folder}/bus"
        command = ["dbus-daemon", "--session", "--print-address", f"--address={address}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as daemon:
            try:
                daemon.stdout.readline()
                monkeypatch.setenv("DBUS_SYSTEM_BUS_ADDRESS", address)
                monkeypatch.setattr(systemd, "_RETRY_S", 0.01)
                manager = StandInSystemd(address)
                threading.Thread(target=manager.serve, daemon=True).start()
                yield manager
            finally:
                daemon.terminate()


@pytest.fixture
def units(tmp_path):
    (tmp_path / SLICE).mkdir()
    return systemd.UnitWeights(Cgroups(str(tmp_path)))


def test_a_refused_weight_is_sent_again(manager, units):
    manager.errors = [DENIED, INVALID]
    units.set(SLICE, Setting(500))
    assert (units.finish(30), units.warnings) == (True, [])
    assert manager.calls == [(SLICE, True, [("CPUWeight", ("t", 500))])] * 3


def test_a_lasting_refusal_is_given_up_and_reported(manager, units):
    manager.errors = [DENIED] * 100
    units.set(SLICE, Setting(500))
    assert (units.finish(30), units.is_current(SLICE), len(manager.calls)) == (False, False, 4)
    assert f"a daemon-reload undoes it: {DENIED} refused" in units.warnings[0]


@pytest.mark.parametrize(
    ("setting", "error"),
    [(Setting(500), "org.freedesktop.systemd1.NoSuchUnit"), (Setting(1, idle=True), INVALID)],
    ids=["the unit has gone", "idle before systemd 252"],
)
def test_an_expected_refusal_is_not_retried(manager, units, setting, error):
    manager.errors = [error]
    units.set(SLICE, setting)
    assert (units.finish(30), len(manager.calls)) == (True, 1)
