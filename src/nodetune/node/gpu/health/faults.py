"""Finds hardware and driver faults of a node's GPUs."""

from __future__ import annotations

from collections.abc import Iterable

from nodetune.model.cpuset import CpuSet
from nodetune.model.gpu import HARDWARE_REASONS, Gpu
from nodetune.model.gpu_rule import NVIDIA
from nodetune.model.machine import Machine
from nodetune.model.snapshot import Snapshot
from nodetune.node.gpu.health import xids
from nodetune.node.gpu.health.readings import GpuHealth, HealthReport

_NARROWEST_BY_DESIGN = 8  # clouds give a T4, an A10G or an L4 half of its 16 lanes
_TOO_MANY_RETIRED_PAGES = 60  # NVIDIA replaces a GPU that has this many


def nvidia_addresses(machine: Machine, snapshot: Snapshot) -> list[str]:
    """Return the PCI addresses of NVIDIA GPUs, except those passed through to VMs."""
    folders = {gpu.pci: f"/sys/bus/pci/devices/{gpu.pci}" for gpu in machine.gpus}
    return [
        address
        for address, folder in folders.items()
        if snapshot.value(f"{folder}/vendor") == NVIDIA
        and "vfio" not in snapshot.links.get(f"{folder}/driver", "")
    ]


def faults(addresses: list[str], report: HealthReport) -> list[str]:
    """Return every fault that was seen. Readings that are missing are left to `verify`."""
    judges = (narrow_links, slowdowns, ecc_errors, unrepaired_memory)
    found = [fault for judge in judges for fault in judge(report.gpus)]
    return [*unreachable(addresses, report), *found, *lost_nvlinks(report), *hardware_xids(report)]


def invisible(
    addresses: list[str], gpus: Iterable[Gpu | GpuHealth], problem: str | None
) -> list[str]:
    unseen = sorted(set(addresses) - {gpu.pci for gpu in gpus})
    why = f": {problem}" if problem else ""
    return [f"NVML does not see the GPUs at {', '.join(unseen)}{why}"] if unseen else []


def unreachable(addresses: list[str], report: HealthReport) -> list[str]:
    found = invisible(addresses, report.gpus, report.problem)
    for gpu in report.gpus:
        if gpu.lost:
            found.append(f"{gpu} is lost: it has fallen off the bus, or needs a reset")
        elif gpu.needs_recovery:
            found.append(f"the driver asks for a reset or a reboot for {gpu}")
    return found


def narrow_links(gpus: list[GpuHealth]) -> list[str]:
    """Report links that have lost lanes. The generation is ignored, as idle links lower it."""
    return [
        f"{gpu} has a link of x{gpu.link_width}, and can have x{due}"
        for gpu in gpus
        if gpu.link_width and gpu.link_width < (due := _due_width(gpu, gpus))
    ]


def _due_width(gpu: GpuHealth, gpus: list[GpuHealth]) -> int:
    # A hypervisor makes up its ports' widths, and hides the real slot from NVML too.
    slot = None if gpu.in_a_vm else gpu.slot_width
    widest = min(gpu.max_link_width or 0, slot or gpu.max_link_width or 0)
    peers = [peer.link_width or 0 for peer in gpus if peer is not gpu and peer.name == gpu.name]
    return widest if slot and not peers else min(widest, max([_NARROWEST_BY_DESIGN, *peers]))


def lost_nvlinks(report: HealthReport) -> list[str]:
    """Report GPUs with fewer NVLinks up than another of their model.

    That a link is down is no fault in itself, since boards leave some unwired.
    """
    # An A100 turns its links off in MIG mode.
    gpus = [
        gpu
        for gpu in report.gpus
        if "nvlinks" not in gpu.errors and (gpu.nvlinks_up or not gpu.in_mig_mode)
    ]
    found = []
    for gpu in gpus:
        peers = [peer for peer in gpus if peer.name == gpu.name]
        best = max(peers, key=lambda peer: len(peer.nvlinks_up))
        count, due = len(gpu.nvlinks_up), len(best.nvlinks_up)
        down = f"links {CpuSet.of(gpu.nvlinks_down or best.nvlinks_up)} are down"
        if count < due and not _may_be_unwired(gpu, best, peers):
            found.append(f"{gpu} has {count} NVLinks up, where a peer has {due}: {down}")
        elif report.has_nvswitch and gpu.nvlinks_down and not due and len(peers) > 1:
            found.append(f"{gpu} has no NVLink up, beside an NVSwitch: {down}")
    return found


def _may_be_unwired(gpu: GpuHealth, best: GpuHealth, peers: list[GpuHealth]) -> bool:
    if not best.nvlinks_are_direct:
        return False
    if gpu.nvlinks_up:
        # A VM may have part of a mesh, where the links to the rest of it are off.
        return bool(gpu.in_a_vm and best.nvlinks_down)
    # A card may have no bridge. Bridges join two cards or four, so an odd one has lost its partner.
    return sum(bool(peer.nvlinks_up) for peer in peers) % 2 == 0


def slowdowns(gpus: list[GpuHealth]) -> list[str]:
    return [
        f"{gpu} is slowed by its hardware: {', '.join(reasons)}"
        for gpu in gpus
        if (reasons := [r for r in gpu.clock_reasons or [] if r in HARDWARE_REASONS])
    ]


def ecc_errors(gpus: list[GpuHealth]) -> list[str]:
    found = []
    for gpu in gpus:
        if gpu.uncorrected_errors:
            found.append(f"{gpu} has uncorrected ECC errors: {gpu.uncorrected_errors}")
        if gpu.sram_worn_out:
            found.append(f"{gpu} is past NVIDIA's threshold for errors in its SRAM")
    return found


def unrepaired_memory(gpus: list[GpuHealth]) -> list[str]:
    found = []
    for gpu in gpus:
        if gpu.remap_failed:
            found.append(f"{gpu} has failed to remap a row of its memory")
        if gpu.remap_pending:
            found.append(f"{gpu} needs a reset to remap a row of its memory")
        if gpu.retirement_pending:
            found.append(f"{gpu} needs a reset to retire a page of its memory")
        if (gpu.retired_pages or 0) >= _TOO_MANY_RETIRED_PAGES:
            found.append(f"{gpu} has retired {gpu.retired_pages} pages of its memory")
    return found


def hardware_xids(report: HealthReport) -> list[str]:
    return [
        f"GPU {xid.pci} has logged Xid {xid.code}: {fault}"
        for xid in report.xids
        if (fault := xids.fault(xid))
    ]
