"""Everything that the suite learns about one host. Each measurement is taken at most once."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from nodetune.checking import probe_calls
from nodetune.checking.calls import CheckCall, HostConnection, snapshot_call
from nodetune.checking.results import Measurements, NodeSetup
from nodetune.model.errors import InputError, NodetuneError, Unreachable, failing_as
from nodetune.model.plan import Plan
from nodetune.model.profile import Profile
from nodetune.node.function import NodeFunction, P, R
from nodetune.node.kubelet.config import Kubelet
from nodetune.node.platform import Platform
from nodetune.node.probes import audit
from nodetune.node.probes.audit import Audit
from nodetune.node.probes.results import Jitter, ProbePods
from nodetune.planning.planner import make_plan
from nodetune.profiles import loading


class NoPlan(NodetuneError):
    """There is no plan to judge the node by: its own is damaged, or none can be made."""


class VerifyContext:
    def __init__(self, connection: HostConnection, profile: Profile | None) -> None:
        self._connection = connection
        self.profile = profile  # the one that was asked for, if any
        self._results: dict[NodeFunction[..., Any], Any] = {}  # or errors
        self._unreachable: Unreachable | None = None
        self.measurements: Measurements = {}
        self.node = Platform(self._send(snapshot_call(profile)))
        if not self.node.snapshot.facts["root"]:
            raise NodetuneError("verify needs root", hint="connect as root, or use sudo")
        self.measurements["node"] = self._describe()

    @cached_property
    def stored_plan(self) -> Plan | None:
        try:
            return self.node.plan
        except InputError as error:
            raise NoPlan(str(error)) from None

    @cached_property
    def plan(self) -> Plan:
        """What the node should hold. Made on first use, since not every node can be planned for.

        A tuned node is judged by the CPUs of its own plan even where its hardware has changed
        since, so that a CPU that goes offline is one failure and does not fail every check.
        """
        stored, machine = self.stored_plan, self.node.machine
        profile = self.profile or (stored.profile if stored else Profile())
        # Limits are only for judging, so other limits than the node's own are no drift.
        profile = replace(profile, limits=stored.profile.limits) if stored else profile
        other_hardware = stored and stored.fingerprint not in ("", machine.fingerprint)
        if stored and other_hardware and profile.cpus == stored.profile.cpus:
            plan = replace(stored, profile=profile)
        else:
            with failing_as("no plan can be made for this node", NoPlan):
                plan = make_plan(machine, profile, stored)
        self.measurements["cpus"] = {
            "housekeeping": str(plan.housekeeping),
            "isolated": str(plan.isolated),
        }
        return plan

    def read(self, path: str) -> str:
        """Return the value in one of the snapshot's files. A missing or empty one is an error."""
        if value := self.node.snapshot.value(path):
            return value
        raise NodetuneError(f"cannot read {path}")

    @property
    def kubelet(self) -> Kubelet:
        if self.node.kubelet is None:
            raise NodetuneError("there is no kubelet.service")
        return self.node.kubelet

    @cached_property
    def audit(self) -> Audit:
        checkpoint = self.node.kubelet.checkpoint_path if self.node.kubelet else ""
        call = audit.audit.bind(str(self.plan.isolated), self._healthz(), checkpoint)
        return self.call_once(CheckCall(call), "cannot read the node's processes and cgroups: ")

    @property
    def kubelet_error(self) -> str | None:
        """Why the kubelet is not healthy. It is the gate after a rollback, so it needs no plan."""
        try:
            error = self.audit["kubelet_error"]
        except NodetuneError:
            error = self.call_once(CheckCall(audit.ask_kubelet.bind(*self._healthz())))
        return str(error) if error else None

    def measure_jitter(self) -> Jitter:
        """Run the jitter probe. A probe that could not run is not tried again."""
        self.measurements["jitter"] = self.call_once(probe_calls.jitter(self.node, self.plan))
        return self.measurements["jitter"]

    def measure_pods(self) -> ProbePods:
        if self.kubelet_error:
            raise NodetuneError("it needs a healthy kubelet")
        call = probe_calls.pods(self.node, self.kubelet, self.plan)
        self.measurements["pods"] = self.call_once(call)
        return self.measurements["pods"]

    def call(self, function: NodeFunction[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call a function on the node, and return its result."""
        return self._send(CheckCall(function.bind(*args, **kwargs)))

    def call_once(self, asked: CheckCall[R], error_prefix: str = "") -> R:
        """Make a call, unless its function's result or error is already known."""
        function = asked.call.function
        if function not in self._results:
            try:
                self._results[function] = self._send(asked)
            except NodetuneError as error:
                self._results[function] = error
        result: R | NodetuneError = self._results[function]
        if isinstance(result, NodetuneError):
            raise NodetuneError(f"{error_prefix}{result}")
        return result

    def _send(self, asked: CheckCall[R]) -> R:
        # A host that has stopped answering costs one timeout, not one for each check.
        if self._unreachable is None:
            try:
                return self._connection(asked)
            except Unreachable as error:
                self._unreachable = error
        raise self._unreachable.with_traceback(None)

    def _describe(self) -> NodeSetup:
        """The profile and versions that reports show."""
        try:
            stored = self.stored_plan
            profile = loading.name_of(stored.profile) if stored else "none (untuned)"
        except NoPlan:
            profile = "unknown"
        if self.profile and (asked := loading.name_of(self.profile)) != profile:
            profile += f", judged as {asked}"
        kubelet = re.search(r"v\d\S*", self.node.snapshot.facts.get("kubelet_version", ""))
        return {
            "profile": profile,
            "kernel": self.node.kernel_release or "unknown",
            "kubelet": kubelet[0] if kubelet else "unknown",
        }

    def _healthz(self) -> tuple[str, str, int]:
        address, port = self.node.kubelet.healthz if self.node.kubelet else ("", 0)
        return self.node.flavour.unit, address, port
