"""The RDMA ports in a snapshot of a node's details."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass

from nodetune.model.snapshot import Snapshot
from nodetune.node.datapath.details import ERROR_COUNTERS, PCI, RDMA

_IFF_UP = 0x1


@dataclass(frozen=True)
class Port:
    device: str
    number: str
    pci: str  # empty for a software device
    model: str
    state: str
    physical_state: str
    link_layer: str
    rate: str  # such as "400 Gb/sec (4X NDR)"
    interface_up: bool | None  # as its administrator has set it; None if it has none here
    errors: dict[str, int]
    backs_synthetic_nic: bool  # as a VM's virtual function does under accelerated networking

    @property
    def is_active(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def gigabits(self) -> float:
        found = re.match(r"\d+(\.\d+)?", self.rate)
        return float(found[0]) if found else 0

    @property
    def card(self) -> str:
        return self.pci.partition(".")[0] or self.device

    def __str__(self) -> str:
        return f"{self.device} port {self.number}"


def read_ports(snapshot: Snapshot) -> list[Port]:
    """Return every port but those of virtual functions, which follow their card's."""
    ports = []
    for device in snapshot.children(RDMA):
        folder = f"{RDMA}/{device}"
        pci = posixpath.basename(snapshot.links.get(f"{folder}/device", ""))
        if f"{PCI}/{pci}/physfn" not in snapshot.links:
            numbers = snapshot.children(f"{folder}/ports")
            ports += [_read_port(snapshot, device, number, pci) for number in numbers]
    return ports


def _read_port(snapshot: Snapshot, device: str, number: str, pci: str) -> Port:
    folder = f"{RDMA}/{device}"

    def value(name: str) -> str:
        return snapshot.value(f"{folder}/ports/{number}/{name}")

    parent = f"/sys/class/net/{snapshot.value(f'{folder}/parent')}/flags"
    files = [*snapshot.matching(f"{folder}/device/net/*/flags"), parent]
    flags = [
        int(text, 16) for text in map(snapshot.value, files) if re.fullmatch("0x[0-9a-f]+", text)
    ]
    counts = {name: value(f"counters/{name}") for name in ERROR_COUNTERS}
    # A bond or a bridge is a master too, but has no device of its own.
    interfaces = f"{folder}/device/net"
    backs_synthetic_nic = any(
        f"{interfaces}/{name}/master/device" in snapshot.links
        for name in snapshot.children(interfaces)
    )
    return Port(
        device,
        number,
        pci if f"{PCI}/{pci}/class" in snapshot.files else "",
        snapshot.value(f"{folder}/board_id") or snapshot.value(f"{PCI}/{pci}/device"),
        value("state").rpartition(": ")[2],
        value("phys_state").rpartition(": ")[2],
        value("link_layer"),
        value("rate"),
        any(flag & _IFF_UP for flag in flags) if flags else None,
        {name: int(count) for name, count in counts.items() if count.isdecimal()},
        backs_synthetic_nic,
    )
