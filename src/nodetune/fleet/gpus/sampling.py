"""Collects the samples of hosts' GPUs, once or again and again."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from nodetune.fleet.host_config import require_root
from nodetune.model.errors import NodetuneError
from nodetune.model.gpu import Gpu, read_gpus
from nodetune.node.gpu import on_demand
from nodetune.node.gpu.health.faults import invisible, nvidia_addresses
from nodetune.node.gpu.sampler import NO_GPU_PODS, WAITING

if TYPE_CHECKING:
    from nodetune.fleet.hosts import Fleet
    from nodetune.fleet.remote import Remote

_LONGEST_SKIP_S = 300
_NO_GPU = "it has no NVIDIA GPU"


@dataclass(frozen=True)
class SampleRequest:
    history_s: int  # of a node's sampler
    visit_s: int  # for which a node with no sampler is sampled
    without_pods: bool  # also where no pod holds a GPU


@dataclass
class FleetSamples:
    """Each is by host. A host can have both GPUs and an error, as for one that is missing."""

    gpus: dict[str, list[Gpu]] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


class _HostSamples(NamedTuple):
    gpus: list[Gpu] | None  # None: the host failed
    note: str | None = None
    error: str | None = None


class _Outage(NamedTuple):
    message: str
    since_s: float
    retry_at_s: float


class FleetSampler:
    def __init__(self, fleet: "Fleet", request: SampleRequest) -> None:
        self._fleet = fleet
        self._request = request
        self._addresses: dict[str, list[str]] = {}
        self._outages: dict[str, _Outage] = {}

    def sample(self) -> FleetSamples:
        """Sample every host, and close the connections."""
        return _joined(self._fleet.each(self._sample_host, quiet=True))

    def refresh(self) -> FleetSamples:
        """Sample every host, and keep each connector's pod. Close the fleet after the last."""
        return _joined(self._fleet.each(self._refresh_host, quiet=True, keep_open=True))

    def _sample_host(self, remote: "Remote") -> _HostSamples:
        if remote.name not in self._addresses:
            node = remote.snapshot()
            require_root(node)
            self._addresses[remote.name] = nvidia_addresses(node.machine, node.snapshot)
        asked = self._request
        report = remote.call(on_demand.samples, asked.history_s, asked.visit_s, asked.without_pods)
        return _explained(read_gpus(report), self._addresses[remote.name], report["problem"])

    def _refresh_host(self, remote: "Remote") -> _HostSamples:
        found = self._attempt(remote)
        if found.gpus is None or not self._fleet.fits_one_pool:
            remote.suspend()
        return found

    def _attempt(self, remote: "Remote") -> _HostSamples:
        """Leave a host alone for as long as it has been failing: each try may take a new pod.

        A failure is returned and not raised, since `each` would remove a failed host's pod.
        """
        outage = self._outages.get(remote.name)
        if outage and time.monotonic() < outage.retry_at_s:
            return _HostSamples(None, error=outage.message)
        try:
            found = self._sample_host(remote)
        except NodetuneError as error:
            now = time.monotonic()
            since_s = outage.since_s if outage else now
            retry_at_s = now + min(now - since_s, _LONGEST_SKIP_S)
            self._outages[remote.name] = _Outage(str(error), since_s, retry_at_s)
            return _HostSamples(None, error=str(error))
        self._outages.pop(remote.name, None)
        return found


def _explained(gpus: list[Gpu], addresses: list[str], problem: str | None) -> _HostSamples:
    """Say why samples are missing. `addresses` are those of the GPUs on the host's PCI bus."""
    if not (gpus or addresses):
        return _HostSamples(gpus, note=_NO_GPU)
    if problem == NO_GPU_PODS or (problem == WAITING and gpus):
        return _HostSamples(gpus, note=problem)
    return _HostSamples(gpus, error=next(iter(invisible(addresses, gpus, problem)), problem))


def _joined(hosts: dict[str, _HostSamples | NodetuneError]) -> FleetSamples:
    samples = FleetSamples()
    for name, found in hosts.items():
        if isinstance(found, NodetuneError):
            found = _HostSamples(None, error=str(found))
        if found.gpus is not None:
            samples.gpus[name] = found.gpus
        if found.note:
            samples.notes[name] = found.note
        if found.error:
            samples.errors[name] = found.error
    return samples
