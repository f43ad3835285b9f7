"""What `verify` finds on each host, as its JSON has it."""

from typing import Any, NotRequired, TypedDict

from nodetune.model.check_result import CheckResult
from nodetune.node.probes.results import Jitter, ProbePods


class NodeSetup(TypedDict):
    profile: str
    kernel: str
    kubelet: str


class PlannedCpus(TypedDict):
    housekeeping: str
    isolated: str


class Measurements(TypedDict, total=False):
    """Each is there only if a check asked for it, and it could be taken."""

    node: NodeSetup
    cpus: PlannedCpus
    jitter: Jitter
    pods: ProbePods
    gpus: dict[str, Any]  # as in `gpu test --json`
    launches: dict[str, Any]  # a LaunchProbe


class HostChecks(TypedDict):
    checks: list[CheckResult]
    measurements: Measurements
    interrupted: NotRequired[bool]


Results = dict[str, HostChecks]  # by host
