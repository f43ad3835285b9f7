"""Finds RDMA ports that are down, slow or losing data."""

from __future__ import annotations

from collections import Counter

from nodetune.node.datapath.rdma_ports import Port

# Counters run from the boot, in which a link trains a few times. So each is allowed a count, and
# then a rate for each day.
_ALLOWED = {
    "symbol_error": (120, 120 * 24),
    "port_rcv_errors": (10, 240),
    "link_downed": (3, 1),
    "link_error_recovery": (3, 1),
    "local_link_integrity_errors": (0, 0),
    "excessive_buffer_overrun_errors": (0, 0),
}
# They stop counting there.
_FULL = {"symbol_error": 65535, "port_rcv_errors": 65535, "link_downed": 255}
_DAY_S = 86400


class NotJudged(Exception):
    """A rule does not apply to the node, or a capture lacks what it needs."""


def ports_in_use(ports: list[Port]) -> list[Port]:
    """Leave out the ports that are switched off, and a card's second one that has no cable."""

    def is_spare(port: Port) -> bool:
        if port.is_active or port.interface_up:
            return False
        if port.link_layer == "Ethernet":
            if port.interface_up is False:
                return True
        elif port.physical_state == "Disabled":
            return True
        never_linked = port.physical_state != "LinkUp" and not port.errors.get("link_downed")
        return never_linked and any(other.is_active for other in ports if other.card == port.card)

    return [port for port in ports if not is_spare(port)]


def inactive_ports(ports: list[Port]) -> list[str]:
    if not (in_use := ports_in_use(ports)):
        raise NotJudged("its RDMA ports are all switched off" if ports else "it has no RDMA port")
    return [
        f"{port} is {port.state or 'unreadable'} ({port.physical_state})"
        + (": no subnet manager has set it up" if port.state == "INIT" else "")
        for port in in_use
        if not port.is_active
    ]


def slow_ports(ports: list[Port]) -> list[str]:
    """Compare each port with those of its model. Slower models often serve storage by design."""
    active, found, judged = _active(ports), [], False
    for port in active:
        kind = (port.model, port.link_layer)
        rates = Counter(p.gigabits for p in active if (p.model, p.link_layer) == kind)
        usual = max(rates, key=lambda rate: (rates[rate], rate))
        is_infiniband = port.link_layer == "InfiniBand"
        judged |= bool(port.gigabits) and (sum(rates.values()) > 1 or is_infiniband)
        if port.gigabits < usual:
            found.append(
                f"{port} runs at {port.rate or 'no known rate'}, and its like at {usual:g}"
            )
        elif is_infiniband and "(1X" in port.rate:
            found.append(f"{port} runs on one lane, at {port.rate}")
    if not (found or judged):
        raise NotJudged("no port has its like on this node; `nodetune compare` finds an odd one")
    return found


def noisy_ports(ports: list[Port], uptime_s: float) -> list[str]:
    if not (counting := [port for port in _active(ports) if port.errors]):
        raise NotJudged("its RDMA ports count no link errors")
    days = uptime_s / _DAY_S
    return [
        f"{port} has counted {count} of {name} in {days:.1f} days"
        for port in counting
        for name, count in port.errors.items()
        if count > _ALLOWED[name][0] + days * _ALLOWED[name][1] or count == _FULL.get(name)
    ]


def _active(ports: list[Port]) -> list[Port]:
    if not (active := [port for port in ports if port.is_active]):
        raise NotJudged("it has no active RDMA port")
    return active
