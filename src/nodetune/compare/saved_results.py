"""What the saved output of `verify` or `gpu test` adds to a comparison: failures, and figures."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from nodetune.compare.traits import Traits, of_gpu_test, of_jitter
from nodetune.files.saved_output import saved_json
from nodetune.fleet import captures, groups
from nodetune.fleet.gpus import selftest
from nodetune.model.errors import InputError
from nodetune.node.gpu.selftest.results import FAIL, UNKNOWN


class FailedCheck(TypedDict):
    id: str
    detail: str


@dataclass(frozen=True)
class SavedResults:
    path: Path
    failed_checks: dict[str, list[FailedCheck]]  # of the hosts that have any
    traits: dict[str, Traits]  # of every host

    @classmethod
    def of_verify(cls, path: Path) -> "SavedResults":
        found = cls(path, {}, {})
        with saved_json(path, "verify", "checks") as saved:
            for host, result in saved["hosts"].items():
                for check in result["checks"]:
                    if check["status"] == "fail":
                        failed = FailedCheck(id=str(check["id"]), detail=str(check["detail"]))
                        found.failed_checks.setdefault(host, []).append(failed)
                probed = result["measurements"].get("jitter")
                found.traits[host] = of_jitter(probed) if probed else {}
                tested = selftest.gpus_in(result["measurements"].get("gpus", {}))
                found.traits[host] |= of_gpu_test(tested)
        return found

    @classmethod
    def of_gpu_test(cls, path: Path) -> "SavedResults":
        found = cls(path, {}, {})
        for name, host in selftest.read_saved(path).items():
            failures = [host.error] if host.error else []
            for gpu in host.gpus:
                if gpu.verdict in (FAIL, UNKNOWN):
                    failures.append(f"GPU {gpu.measurements.pci}: {'; '.join(gpu.reasons)}")
            if failures:
                found.failed_checks[name] = [{"id": "gpu_test", "detail": f} for f in failures]
            found.traits[name] = of_gpu_test(host.gpus)
        return found

    def about(self, nodes: Collection[str]) -> "SavedResults":
        """Return it with its hosts named as these nodes are. It must be about one of them."""
        names = {host: _name_among(nodes, host) for host in self.traits}
        if not any(name in nodes for name in names.values()):
            there, here = groups.names(sorted(names)) or "none", groups.names(sorted(nodes))
            raise InputError(
                f"{self.path} is about none of these nodes: it has {there}, and they are {here}",
                hint="measure and compare the same inventory, and keep the captures' names",
            )
        return SavedResults(
            self.path,
            {names[host]: checks for host, checks in self.failed_checks.items()},
            {names[host]: traits for host, traits in self.traits.items()},
        )


def _name_among(nodes: Collection[str], host: str) -> str:
    of_its_capture = captures.file_name(host)
    return of_its_capture if host not in nodes and of_its_capture in nodes else host
