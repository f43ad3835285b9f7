"""The results of `bench`, with a row for each case, as `--json` prints them."""

from __future__ import annotations

from typing import TypedDict, cast

from nodetune.node.bench.layout import Case


class CaseJson(TypedDict):
    workload: str
    pairing: str
    arm: str
    neighbours: int
    neighbour_tier: str
    scale: int
    request: float | None


class BenchRow(CaseJson):
    unit: str
    median: float
    runs: list[float]
    batch_cpus: float  # that the neighbours used
    protection: str | None  # as the tier policy predicts it


class PairedRow(BenchRow):
    """A row for the user's command, which is compared with running alone."""

    load: str | None
    ratio: float
    ci95: list[float]
    verdict: str
    lower_is_better: bool
    method: str
    cpus: int
    machine: str


def as_json(case: Case) -> CaseJson:
    return cast(CaseJson, case._asdict())
