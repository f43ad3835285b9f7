"""Adds what NVML and the PCI bus showed around a test to each GPU's verdict."""

from __future__ import annotations

import os
from dataclasses import dataclass

from nodetune.model.gpu import HARDWARE_REASONS
from nodetune.node.gpu.health import examination, faults, xids
from nodetune.node.gpu.health.readings import GpuHealth, HealthReport, Xid
from nodetune.node.gpu.selftest.results import BUSY, FAIL, PASS, UNKNOWN, GpuMeasurements, GpuResult
from nodetune.node.gpu.selftest.subject import GpuState
from nodetune.node.linux.tree import Folder
from nodetune.node.pods import gpu_locality


@dataclass
class GpuRecord:
    result: GpuResult
    before: GpuState | None = None
    after: GpuState | None = None


def judged(records: list[GpuRecord], root: str) -> list[GpuResult]:
    """Return the results, with one more for each GPU of the driver's that NVML does not list."""
    latest = [record.after or record.before for record in records]
    healths = {s.health["uuid"]: examination.with_slot(s.health, root) for s in latest if s}
    # Busy GPUs count here too, since a link is judged against those of its peers.
    report = HealthReport([*healths.values()], None, [], None, examination.has_nvswitch(root))
    node_faults = faults.faults([], report)
    for record in records:
        result = record.result
        if result.verdict == BUSY or not (health := healths.get(result.measurements.uuid)):
            continue
        result.measurements.nvlinks_up = len(health.nvlinks_up)
        for fault in [*(f for f in node_faults if str(health) in f), *_during_the_test(record)]:
            result.add(FAIL, fault)
        for reading in _unread(health) if result.verdict == PASS else ():
            result.add(UNKNOWN, f"NVML cannot read its {reading}")
    results = [record.result for record in records]
    return results + _unlisted(results, root)


def _unread(health: GpuHealth) -> list[str]:
    """Name what the test must know and does not. Other readings may need root."""
    needed = {"nvlinks": "NVLinks", "uncorrected_errors": "ECC errors"}
    unread = [f"{needed[name]}: {error}" for name, error in health.errors.items() if name in needed]
    return unread + ["clock reasons"] * (health.clock_reasons is None)


def _during_the_test(record: GpuRecord) -> list[str]:
    found, measured = [], record.result.measurements
    if slowed := [reason for reason in measured.clock_reasons if reason in HARDWARE_REASONS]:
        found.append(f"its hardware slowed it under load: {', '.join(slowed)}")
    if not (record.before and record.after):
        return found
    measured.xids = record.after.xids
    for code in measured.xids or []:
        if fault := xids.fault(Xid("", code, "")):
            found.append(f"it logged Xid {code} during the test: {fault}")
    states = zip(record.before.health.get("nvlinks", []), record.after.health.get("nvlinks", []))
    for link, (was_up, is_up) in enumerate(states):
        if was_up and not is_up:
            found.append(f"its NVLink {link} went down during the test")
    return found


def _unlisted(results: list[GpuResult], root: str) -> list[GpuResult]:
    """Find GPUs that are lost. A container or a job may not open those that it was not given."""
    listed = {result.measurements.pci for result in results}
    lost = {
        address
        for name, address in gpu_locality.pci_addresses(Folder(root or "/")).items()
        if name.startswith("/dev/nvidia") and os.access(root + name, os.R_OK | os.W_OK)
    }
    reason = "NVML does not list it; look for Xid errors in `dmesg`, and reboot the node"
    return [
        GpuResult(GpuMeasurements(pci, pci=pci), FAIL, [reason]) for pci in sorted(lost - listed)
    ]
