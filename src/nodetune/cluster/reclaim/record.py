"""The reclaimer's cooldown and reservations, stored on a Lease that all replicas share."""

from dataclasses import asdict, dataclass, field

from nodetune.cluster.reclaim.idleness import LONGEST_WINDOW_S
from nodetune.cluster.reclaim.victims import Choice
from nodetune.kube.resources import Raw
from nodetune.model import documents

LEASE, ANNOTATION = "nodetune-reclaim", "nodetune.io/reclaim"
_BINDING_S = 60


@dataclass(frozen=True)
class Reservation:
    """Keeps other pods off the GPUs that were freed for a pod."""

    uid: str
    node: str
    until_s: float


@dataclass(frozen=True)
class Record:
    evicted_s: float = 0
    holds: list[Reservation] = field(default_factory=list)
    # Until when each workload may claim nothing: its new pod would only idle in another's place.
    reclaimed: dict[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, lease: Raw) -> "Record":
        text = (lease["metadata"].get("annotations") or {}).get(ANNOTATION)
        if text is None:
            return cls()
        stored = documents.load(text, f"{ANNOTATION} on the Lease {LEASE}")
        holds = [Reservation(**hold) for hold in stored["holds"]]
        return cls(stored["evicted_s"], holds, stored["reclaimed"])

    def dump(self) -> str:
        return documents.dump(asdict(self))

    def holding(self, now_s: float) -> list[Reservation]:
        return [hold for hold in self.holds if hold.until_s > now_s]

    def after(self, choice: Choice, now_s: float, barred_s: float) -> "Record":
        leaving_s = min(max(pod.grace_s for pod in choice.victims), LONGEST_WINDOW_S)
        hold = Reservation(choice.preemptor.uid, choice.node, now_s + leaving_s + _BINDING_S)
        barred = {workload: until for workload, until in self.reclaimed.items() if until > now_s}
        barred |= {pod.workload: now_s + barred_s for pod in choice.victims if pod.owner}
        return Record(now_s, [*self.holding(now_s), hold], barred)
