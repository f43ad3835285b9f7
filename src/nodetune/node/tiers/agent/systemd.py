"""Sends the agent's readiness and the pods' weights and CPUs to systemd."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, TypeVar

from jeepney import DBusAddress, DBusErrorResponse, new_method_call
from jeepney.io.blocking import DBusConnection, open_dbus_connection
from jeepney.wrappers import unwrap_msg

from nodetune.model.cpuset import CpuSet
from nodetune.model.tiers import Setting
from nodetune.node.pods.cgroups import Cgroups

_MANAGER = DBusAddress(
    "/org/freedesktop/systemd1", "org.freedesktop.systemd1", "org.freedesktop.systemd1.Manager"
)
# Before 252 systemd refuses this weight; it then knows nothing of cpu.idle, and leaves it be.
_IDLE_WEIGHT = 0
_INVALID_ARGS = "org.freedesktop.DBus.Error.InvalidArgs"
_NO_SUCH_UNIT = "org.freedesktop.systemd1.NoSuchUnit"
_ATTEMPTS = 4
_RETRY_S = 5.0
_DISCONNECT_AFTER_S = 60.0

Value = TypeVar("Value")

log = logging.getLogger(__name__)


def notify(state: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if address:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(
                state.encode(), address.replace("@", "\0", 1) if address[0] == "@" else address
            )


class _Update(NamedTuple):
    setting: Any
    attempt: int = 1
    not_before: float = 0.0


class _UnitProperty(ABC, Generic[Value]):
    """Repeats cgroup writes as unit properties, which a daemon-reload would otherwise undo.

    systemd can be slow to answer, so this happens on a thread of its own, after the reply.
    """

    NAME: str  # in messages

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self._due: dict[str, _Update] = {}
        self._refused: dict[str, str] = {}  # systemd's reason, once the attempts are used up
        self._changed = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def set(self, cgroup: str, setting: Value) -> None:
        if cgroup.endswith(".slice"):  # under the cgroupfs driver systemd has no part in it
            with self._changed:
                self._due[cgroup] = _Update(setting)
                self._refused.pop(cgroup, None)
                self._changed.notify_all()

    def is_current(self, cgroup: str) -> bool:
        """Whether no update of this unit is waiting or was refused."""
        with self._changed:
            return cgroup not in self._due and cgroup not in self._refused

    @property
    def warnings(self) -> list[str]:
        with self._changed:
            self._refused = {k: why for k, why in self._refused.items() if self._cgroups.exists(k)}
            reasons = sorted({*self._refused.values()})
            summary = f"systemd refused the {self.NAME} of {len(self._refused)} pods"
        return [f"{summary}, so a daemon-reload undoes it: {reasons[0]}"] if reasons else []

    def finish(self, timeout_s: float) -> bool:
        """Wait for the updates, and return whether systemd took them all."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._due, timeout_s) and not self._refused

    @abstractmethod
    def _property(self, setting: Value) -> tuple[str, tuple[str, object]]: ...

    def _may_be_invalid(self, setting: Value) -> bool:
        return False

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._due)
            try:
                with contextlib.closing(open_dbus_connection("SYSTEM", auth_timeout=30)) as bus:
                    while due := self._next():
                        self._record(*due, self._send(bus, due[0], due[1].setting))
            except Exception as error:  # jeepney's errors share no base class
                log.warning("cannot reach systemd over D-Bus: %s", error)
                time.sleep(_RETRY_S)

    def _next(self) -> tuple[str, _Update] | None:
        with self._changed:
            while self._changed.wait_for(lambda: self._due, _DISCONNECT_AFTER_S):
                cgroup, update = min(self._due.items(), key=lambda item: item[1].not_before)
                if (wait_s := update.not_before - time.monotonic()) <= 0:
                    return cgroup, update
                self._changed.wait(wait_s)
        return None

    def _send(self, bus: DBusConnection, cgroup: str, setting: Value) -> str | None:
        """Return systemd's reason for refusing, unless the refusal is an expected one."""
        # For a slice that has gone, systemd would keep the property until the next boot.
        if not self._cgroups.exists(cgroup):
            return None
        body = (os.path.basename(cgroup), True, [self._property(setting)])
        call = new_method_call(_MANAGER, "SetUnitProperties", "sba(sv)", body)
        try:
            unwrap_msg(bus.send_and_get_reply(call, timeout=30))
        except DBusErrorResponse as error:
            expected = error.name == _NO_SUCH_UNIT or (
                error.name == _INVALID_ARGS and self._may_be_invalid(setting)
            )
            return None if expected else " ".join(map(str, (error.name, *error.data)))
        return None

    def _record(self, cgroup: str, update: _Update, refusal: str | None) -> None:
        if refusal:
            log.warning("systemd refused %s for %s: %s", update.setting, cgroup, refusal)
        with self._changed:
            if self._due.get(cgroup) is not update:
                return
            del self._due[cgroup]
            if refusal and update.attempt < _ATTEMPTS:
                retry_at = time.monotonic() + _RETRY_S
                self._due[cgroup] = _Update(update.setting, update.attempt + 1, retry_at)
            elif refusal:
                self._refused[cgroup] = refusal
            self._changed.notify_all()


class UnitWeights(_UnitProperty[Setting]):
    NAME = "weight"

    def _property(self, setting: Setting) -> tuple[str, tuple[str, object]]:
        return "CPUWeight", ("t", _IDLE_WEIGHT if setting.idle else setting.weight)

    def _may_be_invalid(self, setting: Setting) -> bool:
        return setting.idle


class UnitCpus(_UnitProperty[CpuSet]):
    NAME = "CPUs"

    def _property(self, setting: CpuSet) -> tuple[str, tuple[str, object]]:
        return "AllowedCPUs", ("ay", setting.bits.to_bytes(setting.last // 8 + 1, "little"))
