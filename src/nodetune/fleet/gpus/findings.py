"""What `nodetune gpu diagnose` found, whatever the samples came from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nodetune.model.gpu import Sample
from nodetune.node.gpu.diagnosis import advice
from nodetune.node.gpu.diagnosis.diagnosing import Diagnosis

# Gets each GPU's samples, and the time from which a trace of them counts.
TraceWriter = Callable[[Mapping[str, Iterable[Sample]], float], None]


@dataclass(frozen=True)
class GpuUsers:
    """Where a live GPU is, and who uses it. A recording does not say."""

    host: str
    culprits: Sequence[Mapping[str, Any]]  # who took its pods' CPU time, as `why` gives them
    pods: list[str]  # NAMESPACE/NAME
    may_be_held: bool
    processes: list[str]  # "PID (NAME)", where no pod holds it


@dataclass(frozen=True)
class GpuFinding:
    diagnosis: Diagnosis
    users: GpuUsers | None = None

    @property
    def was_read(self) -> bool:
        """Whether the GPU gave readings of its utilization, up to the end of the window."""
        found = self.diagnosis
        return found.mean_busy_percent is not None and found.advice != advice.STOPPED


@dataclass(frozen=True)
class GpuFindings:
    gpus: dict[str, GpuFinding]
    notes: dict[str, str] = field(default_factory=dict)  # by host, or by what else they concern
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def are_complete(self) -> bool:
        return not self.errors and all(gpu.was_read for gpu in self.gpus.values())
