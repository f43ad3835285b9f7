"""Puts rollouts together with their gates: the checks that a changed node must pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nodetune.checking import runner
from nodetune.fleet.connectors.own_node import OwnNode
from nodetune.fleet.host_config import HostConfig
from nodetune.fleet.outcome import Outcome
from nodetune.fleet.remote import Remote
from nodetune.fleet.rollout import tuner
from nodetune.fleet.rollout.batches import Rollout
from nodetune.fleet.rollout.cluster import Cluster
from nodetune.fleet.rollout.host import Gate, Host
from nodetune.fleet.rollout.options import Options
from nodetune.model.check_result import CheckResult
from nodetune.model.profile import Profile
from nodetune.node.apply.scheduling import Step
from nodetune.node.platform import Platform

Progress = Callable[[str], None]
_StepsFor = Callable[[HostConfig, Platform], list[Step]]

# pytest's options for each gate. A node may be tuned before it has a GPU driver, and no apply fixes
# a narrow link.
_QUICK_CHECKS = ["--nodetune-quick", "-m", "not workload and not gpu"]
_WITH_HARDWARE = ["--nodetune-quick", "-m", "not workload"]
_SITE_CHECKS = ["--nodetune-quick", "-m", "not workload"]
_KUBELET_CHECK = ["--nodetune-quick", "-k", "kubelet_is_healthy"]


def tuning(
    remotes: Sequence[Remote],
    options: Options,
    progress: Progress,
    *,
    allow_local: bool,
    profile: Path | None,
    site_folder: Path | None,
    gate_hardware: bool,
    allow_no_fallback: bool,
) -> Rollout:
    """Return the rollout of `apply`. It has yet to survey its hosts."""

    def steps_for(config: HostConfig, node: Platform) -> list[Step]:
        if not allow_local:
            config.require_remote(node)
        if allow_no_fallback:
            config = replace(config, allow_no_fallback=True)
        return config.tuning(node)

    site = runner.SiteChecks(site_folder, _SITE_CHECKS) if site_folder else None
    gate = _gate(_WITH_HARDWARE if gate_hardware else _QUICK_CHECKS, site)
    return _rollout(remotes, profile, steps_for, gate, options, progress)


def rollback(
    remotes: Sequence[Remote], options: Options, progress: Progress, *, allow_local: bool
) -> Rollout:
    """Return the rollout of `rollback`. It has yet to survey its hosts."""

    def steps_for(config: HostConfig, node: Platform) -> list[Step]:
        if not allow_local:
            config.require_remote(node)
        return config.rollback(node)

    return _rollout(remotes, None, steps_for, _gate(_KUBELET_CHECK), options, progress)


def own_tuner(remote: Remote, name: str, folder: Path, progress: Progress) -> tuner.Tuner:
    """Return the tuner of the Node `name`, which this pod runs on."""
    remote.host.connector.route = OwnNode()  # type: ignore[attr-defined]
    return tuner_of(remote, Cluster(None, None), name, folder, progress)


def tuner_of(
    remote: Remote, cluster: Cluster, name: str, folder: Path, progress: Progress
) -> tuner.Tuner:
    """Return the tuner of the Node `name`, whose host `remote` reaches."""
    options = Options(drain=False)

    def converge(profile: Profile | None) -> Outcome:
        config = HostConfig(profile, allow_restarts=False, allow_local=True, defers_arguments=True)
        steps_for = HostConfig.tuning if profile else HostConfig.rollback
        gate = _gate(_QUICK_CHECKS if profile else _KUBELET_CHECK)
        host = Host(remote, config, steps_for, gate, options, progress)
        rollout = Rollout([host], options, progress)
        rollout.survey()
        rollout.run()
        return host.outcome

    def read_node() -> Platform:
        try:
            return remote.snapshot()
        finally:
            remote.close()

    return tuner.Tuner(
        cluster,
        name,
        folder,
        converge,
        lambda: read_node().work,
        lambda: tuner.has_attached_agent(read_node()),
        progress,
    )


def _gate(pytest_options: list[str], site: runner.SiteChecks | None = None) -> Gate:
    def check(remote: Remote, **scope: Any) -> list[CheckResult]:
        return runner.verify(remote, None, pytest_options, site, **scope)["checks"]

    return check


def _rollout(
    remotes: Sequence[Remote],
    profile: Path | None,
    steps_for: _StepsFor,
    gate: Gate,
    options: Options,
    progress: Progress,
) -> Rollout:
    hosts = [
        Host(remote, HostConfig.of(remote.host, profile), steps_for, gate, options, progress)
        for remote in remotes
    ]
    return Rollout(hosts, options, progress)
