"""The one place where a node's CPU sets are recorded."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from nodetune.errors import InputError
from nodetune.model import documents, paths
from nodetune.model.cpuset import CpuSet
from nodetune.model.profile import Profile


@dataclass(frozen=True)
class Plan:
    profile: Profile
    fingerprint: str
    housekeeping: CpuSet
    isolated: CpuSet
    reasons: tuple[str, ...]

    @property
    def kernel_args(self) -> list[str]:
        return [*self.isolation_args, *self.extra_args]

    @property
    def extra_args(self) -> list[str]:
        kernel = self.profile.kernel
        pages = {"2M": kernel.hugepages_2m, "1G": kernel.hugepages_1g}
        pairs = [(f"hugepagesz={size}", f"hugepages={n}") for size, n in pages.items() if n]
        return [*(word for pair in pairs for word in pair), *kernel.args]

    @property
    def isolation_args(self) -> list[str]:
        cpus = self.profile.cpus
        if not cpus.partition:
            return []
        flags = {"managed_irq": "managed_irq", "domain": "domain,managed_irq"}.get(cpus.isolation)
        return [
            *([f"isolcpus={flags},{self.isolated}"] if flags else []),
            *([f"nohz_full={self.isolated}"] if cpus.nohz_full else []),
            f"rcu_nocbs={self.isolated}",
            f"irqaffinity={self.housekeeping}",
        ]

    def dump(self) -> str:
        return documents.dump(
            {
                "housekeeping": str(self.housekeeping),
                "isolated": str(self.isolated),
                "reasons": self.reasons,
                "fingerprint": self.fingerprint,
                "profile": asdict(self.profile),
            }
        )

    @classmethod
    def load(cls, text: str) -> Plan:
        stored = documents.load(text, paths.PLAN)
        try:
            return cls(
                Profile.from_stored(stored["profile"]),
                stored["fingerprint"],
                CpuSet.parse(stored["housekeeping"]),
                CpuSet.parse(stored["isolated"]),
                tuple(stored["reasons"]),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{paths.PLAN} is damaged ({error!r})", hint="remove it and apply again"
            ) from None
