"""What the saved output of `verify` adds to a comparison: failed checks, and measured jitter."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from nodetune.compare.traits import Traits, of_jitter
from nodetune.files.saved_output import saved_json
from nodetune.fleet import captures, groups
from nodetune.model.errors import InputError


class FailedCheck(TypedDict):
    id: str
    detail: str


@dataclass(frozen=True)
class SavedVerify:
    path: Path
    failed_checks: dict[str, list[FailedCheck]]  # of the hosts that have any
    traits: dict[str, Traits]  # of every host

    @classmethod
    def read(cls, path: Path) -> "SavedVerify":
        found = cls(path, {}, {})
        with saved_json(path, "verify", "checks") as saved:
            for host, result in saved["hosts"].items():
                for check in result["checks"]:
                    if check["status"] == "fail":
                        failed = FailedCheck(id=str(check["id"]), detail=str(check["detail"]))
                        found.failed_checks.setdefault(host, []).append(failed)
                probed = result["measurements"].get("jitter")
                found.traits[host] = of_jitter(probed) if probed else {}
        return found

    def about(self, nodes: Collection[str]) -> "SavedVerify":
        """Return it with its hosts named as these nodes are. It must be about one of them."""
        names = {host: _name_among(nodes, host) for host in self.traits}
        if not any(name in nodes for name in names.values()):
            there, here = groups.names(sorted(names)) or "none", groups.names(sorted(nodes))
            raise InputError(
                f"{self.path} is about none of these nodes: it has {there}, and they are {here}",
                hint="verify and compare the same inventory, and keep the captures' names",
            )
        return SavedVerify(
            self.path,
            {names[host]: checks for host, checks in self.failed_checks.items()},
            {names[host]: traits for host, traits in self.traits.items()},
        )


def _name_among(nodes: Collection[str], host: str) -> str:
    of_its_capture = captures.file_name(host)
    return of_its_capture if host not in nodes and of_its_capture in nodes else host
