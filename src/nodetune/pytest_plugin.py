"""pytest fixtures for checks of tuned nodes, beside testinfra's `host`.

pytest loads this into every run. So it does nothing until a test uses one of its fixtures, and
imports the rest of nodetune only then.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote

import pytest

from nodetune.model.errors import InputError, NodetuneError
from nodetune.node.probes.results import Jitter as Jitter
from nodetune.node.probes.results import JitterRun as JitterRun
from nodetune.node.probes.results import ProbePod as ProbePod

if TYPE_CHECKING:
    from nodetune.checking.calls import CheckCall, HostConnection
    from nodetune.checking.context import VerifyContext
    from nodetune.checking.gpu_probe import GpuProbe
    from nodetune.model.machine import Machine
    from nodetune.model.plan import Plan
    from nodetune.node.function import R


@dataclass(frozen=True)
class TunedNode:
    plan: Plan
    topology: Machine


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("nodetune").addoption
    add("--nodetune-profile", type=Path, help="judge by this profile, not the node's own plan")
    add("--nodetune-quick", action="store_true", help="leave out the tests that use a probe")
    add(
        "--nodetune-allow-skip",
        action="append",
        default=[],
        choices=["jitter", "pods"],
        help="do not fail when this probe cannot run",
    )


def pytest_configure(config: Any) -> None:
    config.addinivalue_line("markers", "workload: a nodetune check of tenants' pods, not the node")
    config.addinivalue_line(
        "markers",
        "needs_applied(*knobs): a rollout leaves the check out while these have pending changes",
    )
    config.nodetune_contexts, config.nodetune_profile, config.nodetune_pending = {}, None, ()
    _accept_kubernetes_hosts(config)
    if path := config.option.nodetune_profile:
        from nodetune.profiles import loading

        try:
            config.nodetune_profile = loading.load(path)
        except InputError as error:
            raise pytest.UsageError(str(error)) from None


def _accept_kubernetes_hosts(config: Any) -> None:
    """Let testinfra take `@kubernetes/NODE`, as the URL `kubernetes://NODE`."""
    if backends := sys.modules.get("testinfra.backend"):
        backends.BACKENDS["kubernetes"] = "nodetune.fleet.connectors.testinfra_backend.Backend"
    if hosts := getattr(config.option, "hosts", None):
        from nodetune.fleet.connectors import host_list

        try:
            config.option.hosts = ",".join(map(_as_url, host_list.split(hosts)))
        except InputError as error:
            raise pytest.UsageError(str(error)) from None


def _as_url(host: str) -> str:
    from nodetune.fleet.connectors.addressing import PREFIX

    if not host.startswith(PREFIX):
        return host
    return f"kubernetes://{quote(host.removeprefix(PREFIX), safe='')}"


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Remove the connector's pods, and fail the run where one may remain."""
    if backend := sys.modules.get("nodetune.fleet.connectors.testinfra_backend"):
        for error in backend.close_all():
            print(f"\nError: {error}", file=sys.stderr)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Run probes last, so that no other check reads the probes' own pods."""
    if backend := sys.modules.get("nodetune.fleet.connectors.testinfra_backend"):
        backend.require_a_host(items)
    for item in items:
        for marker in item.iter_markers("needs_applied"):
            _require_knobs(item, marker.args)
    probing = [item for item in items if "_nodetune_probe" in getattr(item, "fixturenames", ())]
    items[:] = [item for item in items if item not in probing]
    if config.option.nodetune_quick:
        config.hook.pytest_deselected(items=probing)
    else:
        items += probing


def _require_knobs(item: pytest.Item, names: tuple[object, ...]) -> None:
    from nodetune.node.apply.scheduling import TUNING_ORDER

    known = [knob.name for knob in TUNING_ORDER]
    if unknown := [str(name) for name in names if name not in known]:
        raise pytest.UsageError(
            f"{item.nodeid}: needs_applied names {', '.join(unknown)}; "
            f"the knobs are {', '.join(sorted(known))}"
        )


@pytest.fixture
def tuned_node(_nodetune_context: VerifyContext) -> TunedNode:
    """The host's `plan` and `topology`, as in `tuned_node.plan.isolated.isdisjoint("0-3")`."""
    return TunedNode(_nodetune_context.plan, _nodetune_context.node.machine)


@pytest.fixture
def jitter_probe(_nodetune_probe: VerifyContext, pytestconfig: pytest.Config) -> Jitter:
    """What interrupted a busy thread on each CPU. It is measured once for each host."""
    if not _nodetune_probe.plan.profile.cpus.partition:
        pytest.skip("the profile leaves the CPUs unpartitioned")
    return _measure(_nodetune_probe.measure_jitter, "jitter", pytestconfig)


@pytest.fixture
def pod_probe(_nodetune_probe: VerifyContext, pytestconfig: pytest.Config) -> dict[str, ProbePod]:
    """The test pods "guaranteed", "critical", "batch" and "control", run once for each host."""
    _ = _nodetune_probe.plan  # --nodetune-allow-skip does not excuse a damaged plan
    return _measure(_nodetune_probe.measure_pods, "pods", pytestconfig)["pods"]


@pytest.fixture
def gpu_probe(_nodetune_probe: VerifyContext) -> GpuProbe:
    """The host's free GPUs at work, as in `gpu_probe.gpus[0].to_gpu_gb_s`."""
    from nodetune.checking.gpu_probe import GpuProbe
    from nodetune.node.gpu.health.faults import nvidia_addresses

    node = _nodetune_probe.node
    if not nvidia_addresses(node.machine, node.snapshot):
        pytest.skip("it has no NVIDIA GPU")
    return GpuProbe(_nodetune_probe)


@pytest.fixture
def _nodetune_probe(_nodetune_context: VerifyContext) -> VerifyContext:
    """The context, for a fixture that puts load on the node."""
    return _nodetune_context


@pytest.fixture
def _nodetune_context(host: Any, request: Any) -> VerifyContext:
    """One for each host: testinfra's own fixture lasts only for a module."""
    from nodetune.checking.already_failed import AlreadyFailed
    from nodetune.checking.context import VerifyContext

    config, known = request.config, request.config.nodetune_contexts
    named = config.option.hosts or hasattr(request.module, "testinfra_hosts")
    if host.backend.NAME == "local" and not named:
        pytest.fail("name the nodes to check, as in --hosts=ssh://root@node", pytrace=False)
    if host.backend.NAME == "paramiko":
        pytest.fail("this backend checks no host key; write --hosts=ssh://HOST", pytrace=False)
    if host not in known:
        known[host] = None
        try:
            known[host] = VerifyContext(_connection(host), config.nodetune_profile)
        except NodetuneError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
    if known[host] is None:
        raise AlreadyFailed("the node could not be examined", pytrace=False)
    return cast(VerifyContext, known[host])


def _connection(host: Any) -> HostConnection:
    """Return the connection to a host, which cordons its Node for a call that needs that."""
    from nodetune.checking.calls import connection_through

    direct = connection_through(host)

    def connection(call: CheckCall[R]) -> R:
        if not call.needs_cordon:
            return direct(call)
        from nodetune.checking.probe_cordon import ProbeCordons

        return ProbeCordons().run(
            direct, call, say=print, on_left=lambda why: pytest.fail(why, pytrace=False)
        )

    # Under `nodetune verify`, the controller cordons.
    return direct if host.backend.NAME == "nodetune" else connection


def _measure(measure: Callable[[], R], probe: str, config: pytest.Config) -> R:
    try:
        return measure()
    except NodetuneError as error:
        reason = f"the {probe} probe could not run: {error}"
    if probe in config.option.nodetune_allow_skip:
        pytest.skip(reason)
    is_our_command = config.pluginmanager.has_plugin("nodetune.checking.relay")
    option = "--allow-skip" if is_our_command else "--nodetune-allow-skip"
    pytest.fail(f"{reason} ({option} {probe} accepts that)", pytrace=False)
