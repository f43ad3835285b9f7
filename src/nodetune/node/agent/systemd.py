"""What the agent tells systemd."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading

from jeepney import DBusAddress, new_method_call
from jeepney.io.blocking import open_dbus_connection

from nodetune.node.cgroups import Cgroups
from nodetune.tiers import Setting

_MANAGER = DBusAddress(
    "/org/freedesktop/systemd1", "org.freedesktop.systemd1", "org.freedesktop.systemd1.Manager"
)
# Before 252 systemd refuses this weight; it then knows nothing of cpu.idle, and leaves it be.
_IDLE_WEIGHT = 0
_RETRY_S = 5

log = logging.getLogger(__name__)


def notify(state: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if address:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(
                state.encode(), address.replace("@", "\0", 1) if address[0] == "@" else address
            )


class UnitWeights:
    """Repeats cgroup writes as unit properties, which a daemon-reload would otherwise undo.

    systemd can be slow to answer, so this happens on a thread of its own, after the reply.
    """

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self._due: dict[str, Setting] = {}
        self._changed = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def set(self, cgroup: str, setting: Setting) -> None:
        if cgroup.endswith(".slice"):  # under the cgroupfs driver systemd has no part in it
            with self._changed:
                self._due[cgroup] = setting
                self._changed.notify_all()

    def finish(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._due, timeout_s)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._due)
            try:
                self._send_all()
            except Exception as error:  # jeepney's errors share no base class
                log.warning("cannot reach systemd over D-Bus: %s", error)
                threading.Event().wait(_RETRY_S)

    def _send_all(self) -> None:
        with contextlib.closing(open_dbus_connection("SYSTEM", auth_timeout=30)) as bus:
            while True:
                with self._changed:
                    if not self._changed.wait_for(lambda: self._due, 60):
                        return
                    cgroup, setting = next(iter(self._due.items()))
                # For a slice that has gone, systemd would keep the property until the next boot.
                if self._cgroups.exists(cgroup):
                    weight = ("CPUWeight", ("t", _IDLE_WEIGHT if setting.idle else setting.weight))
                    body = (os.path.basename(cgroup), True, [weight])
                    call = new_method_call(_MANAGER, "SetUnitProperties", "sba(sv)", body)
                    bus.send_and_get_reply(call, timeout=30)
                with self._changed:
                    if self._due.get(cgroup) == setting:
                        del self._due[cgroup]
                    self._changed.notify_all()
