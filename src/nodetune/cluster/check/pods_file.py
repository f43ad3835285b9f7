"""Checks every pod of a file against the node groups of others."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nodetune.cluster.check import node_groups, schedulability, workloads
from nodetune.cluster.check.schedulability import FITS, Finding


@dataclass(frozen=True)
class PodFindings:
    pods: dict[str, Finding]
    warnings: list[str]  # about the groups

    @property
    def all_fit(self) -> bool:
        return all(finding.verdict == FITS for finding in self.pods.values())


def check(pods_file: Path, groups_files: Sequence[Path]) -> PodFindings:
    groups = node_groups.read(*groups_files)
    pods = workloads.read_pods(pods_file)
    findings = {name: schedulability.check(pod, groups) for name, pod in pods.items()}
    return PodFindings(findings, schedulability.warnings(groups))
