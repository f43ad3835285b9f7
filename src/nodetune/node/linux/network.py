"""The interfaces and default routes through which a node reaches its network."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from nodetune.model.snapshot import Snapshot
from nodetune.node.linux.reads import Reads

_INTERFACES = "/sys/class/net"
_ROUTES_4, _ROUTES_6 = "/proc/net/route", "/proc/net/ipv6_route"
_PER_INTERFACE = ("operstate", "address", "uevent", "device/uevent")
READS = Reads(files=[_ROUTES_4, _ROUTES_6, *(f"{_INTERFACES}/*/{n}" for n in _PER_INTERFACE)])
IPV4, IPV6 = "IPv4", "IPv6"
# An interface gets these by being up, with no configuration.
_LINK_LOCAL_OR_MULTICAST = ("fe80", "ff")
_ON_TOP_OF_HARDWARE = {"DEVTYPE=bond", "DEVTYPE=vlan"}


@dataclass(frozen=True)
class Network:
    """Only routes whose interface is up count. Pods' and tunnels' interfaces are left out."""

    interfaces: dict[str, str] = field(default_factory=dict)  # the address of each with a route
    default_routes: list[str] = field(default_factory=list)  # by family, IPv4 first
    has_routes: bool = False  # on an interface of any kind

    @classmethod
    def read(cls, snapshot: Snapshot) -> Network:
        interfaces, families, has_routes = {}, set(), False
        for name, family, is_default in _routes(snapshot):
            folder = f"{_INTERFACES}/{name}"
            if name == "lo" or snapshot.value(f"{folder}/operstate") not in ("up", "unknown"):
                continue
            has_routes = True
            if is_default:
                families.add(family)
            is_hardware = f"{folder}/device/uevent" in snapshot.files
            if is_hardware or _ON_TOP_OF_HARDWARE & set(snapshot.value(f"{folder}/uevent").split()):
                interfaces[name] = snapshot.value(f"{folder}/address")
        return cls(interfaces, sorted(families), has_routes)

    def lost_since(self, before: Network) -> list[str]:
        """Say what is missing. Where nothing is known of `before`, any route will do."""
        lost = [
            f"the interface {name} is gone, is down or has no route"
            for name, address in before.interfaces.items()
            # A kernel argument can rename an interface, and a bond can change its address.
            if name not in self.interfaces and address not in self.interfaces.values()
        ]
        # Only the first family, so that a node that has both may switch IPv6 off.
        if before.default_routes and before.default_routes[0] not in self.default_routes:
            lost.append(f"the {before.default_routes[0]} default route is gone")
        if not (lost or self.has_routes):
            lost.append("no interface is up and has a route")
        return lost


def _routes(snapshot: Snapshot) -> Iterator[tuple[str, str, bool]]:
    """Yield each route's interface and family, and whether it is a default route."""
    for line in snapshot.value(_ROUTES_4).splitlines()[1:]:
        name, _destination, _gateway, _flags, _references, _use, _metric, mask, *_ = line.split()
        yield name, IPV4, int(mask, 16) == 0
    for line in snapshot.value(_ROUTES_6).splitlines():
        destination, prefix_length, *_, name = line.split()
        if not destination.startswith(_LINK_LOCAL_OR_MULTICAST):
            yield name, IPV6, int(prefix_length, 16) == 0
