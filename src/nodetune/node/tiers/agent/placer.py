"""Keeps pods' cpusets as the placement policy wants them, and widens them again."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable

from nodetune.model import paths
from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import NodetuneError
from nodetune.model.plan import Plan
from nodetune.model.pod import uid_of_cgroup
from nodetune.node.linux import files
from nodetune.node.pods.cgroups import ROOT, Cgroups
from nodetune.node.tiers.agent.enforcer import Enforcer
from nodetune.node.tiers.agent.systemd import UnitCpus
from nodetune.node.tiers.locality import Locality, can_be_placed

_SYSTEMD_TIMEOUT_S = 60.0

log = logging.getLogger(__name__)


class Placer:
    def __init__(self, enforcer: Enforcer, reserved: CpuSet, root: str = "") -> None:
        self._enforcer, self._root = enforcer, root
        self._cgroups, self._locality = Cgroups(root + ROOT), Locality(reserved, root)
        self._units = UnitCpus(self._cgroups)
        self._live: dict[str, CpuSet] = {}
        self._told_systemd: dict[str, CpuSet] = {}
        self._revision = -1

    @property
    def warnings(self) -> list[str]:
        return self._units.warnings

    def pod_changed(self, cgroup: str) -> None:
        """Place this pod alone, since the runtime waits, unless the shared pool has changed."""
        pod = self._enforcer.pods.get(cgroup)
        if self._locality.read_pool():
            self._place(self._enforcer.pods)
        elif pod and can_be_placed(pod, self._enforcer.tiers[cgroup]):
            # systemd clears the file as it makes a container's scope, until it has the property.
            self._live.pop(cgroup, None)
            self._place([cgroup])

    def settle(self) -> None:
        if self._locality.read_pool() or self._revision != self._enforcer.revision:
            self._revision = self._enforcer.revision
            self._place(self._enforcer.pods)

    def reconcile(self) -> None:
        self._locality.forget()
        self._live = {}
        pods = self._enforcer.pods
        self._told_systemd = {key: cpus for key, cpus in self._told_systemd.items() if key in pods}
        self._place(pods)

    def _place(self, cgroups: Iterable[str]) -> None:
        enforcer, locality = self._enforcer, self._locality
        wanted = locality.placements(
            (pod, enforcer.tiers[cgroup], enforcer.kubelet_weight(cgroup))
            for cgroup, pod in enforcer.pods.items()
        )
        for cgroup in cgroups:
            if cgroup not in self._live:
                self._live[cgroup] = self._cgroups.cpus(cgroup)
            cpus = wanted[cgroup].cpus if cgroup in wanted else None
            # The kernel and systemd cannot go back to no cpuset at all.
            if not cpus and (self._live[cgroup] or cgroup in self._told_systemd):
                cpus = _widest(locality, cgroup)
            if cpus and not cpus == self._live[cgroup] == self._told_systemd.get(cgroup):
                self._write(cgroup, cpus)

    def _write(self, cgroup: str, cpus: CpuSet) -> None:
        try:
            # First, so that no pod is ever narrowed without `release` knowing of it.
            open(self._root + paths.AGENT_PLACED, "a").close()
            self._cgroups.write_cpus(cgroup, cpus)
        except OSError as error:
            if self._cgroups.exists(cgroup):
                log.warning("cannot place %s: %s", cgroup, error)
            return
        if self._told_systemd.get(cgroup) != cpus:
            self._units.set(cgroup, cpus)
        self._live[cgroup] = self._told_systemd[cgroup] = cpus


def follow_pool(root: str = "") -> None:
    """Give each placed pod the whole shared pool, which has changed while the agent is down."""
    try:
        reserved = Plan.load(files.read(root + paths.PLAN)).reserved
    except NodetuneError:
        reserved = CpuSet()
    locality = Locality(reserved, root)
    # systemd does not run this again for a change that comes while it runs.
    while True:
        _widen(locality, root)
        if not locality.read_pool():
            return


def release(root: str = "") -> None:
    """Give each placed pod every CPU for good. If this fails, it can be run again."""
    if os.path.exists(root + paths.AGENT_PLACED):
        _widen(None, root)
        files.remove(root + paths.AGENT_PLACED)


def _widen(locality: Locality | None, root: str) -> None:
    cgroups, errors = Cgroups(root + ROOT), []
    units = UnitCpus(cgroups)
    for cgroup in filter(cgroups.cpus, cgroups.of_pods()):
        cpus = _widest(locality, cgroup) if locality else _every_cpu(root)
        units.set(cgroup, cpus)
        try:
            cgroups.write_cpus(cgroup, cpus)
        except OSError as error:
            if cgroups.exists(cgroup):
                errors.append(f"cannot widen {cgroup}: {error.strerror}")
    if not units.finish(_SYSTEMD_TIMEOUT_S):
        errors += units.warnings or ["systemd did not take back the pods' CPUs; check D-Bus"]
    if errors:
        raise NodetuneError("; ".join(errors))


def _widest(locality: Locality, cgroup: str) -> CpuSet:
    """The shared pool where that is safe, since the kubelet takes 10 s to move containers."""
    pool = locality.pool
    if pool and pool.is_safe and not locality.is_exclusive(uid_of_cgroup(cgroup) or ""):
        return pool.cpus
    return locality.online


def _every_cpu(root: str) -> CpuSet:
    return CpuSet.parse(files.read(f"{root}/sys/devices/system/cpu/possible"))
