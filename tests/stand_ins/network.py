"""A stand-in for a node's interfaces and routes, as the kernel shows them in /sys and /proc."""

import shutil

_HEADER = "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT\n"
_NONE = "0" * 32


def connect(node, *names, gateway=True):
    """Leaves the node these interfaces, each with a subnet. The first has the default route."""
    shutil.rmtree(node.path("/sys/class/net"), ignore_errors=True)
    routes = _HEADER
    if names and gateway:
        routes += f"{names[0]}\t00000000\t0202000A\t0003\t0\t0\t0\t00000000\t0\t0\t0\n"
    # The kernel lists an unreachable default route on lo.
    routes_6 = f"{_NONE} 00 {_NONE} 00 {_NONE} ffffffff 00000001 00000000 00200200       lo\n"
    node.write("/sys/class/net/lo/operstate", "unknown\n")
    for number, name in enumerate(names):
        node.write(f"/sys/class/net/{name}/operstate", "up\n")
        node.write(f"/sys/class/net/{name}/address", f"52:54:00:12:34:{number:02x}\n")
        node.write(f"/sys/class/net/{name}/device/uevent", "DRIVER=virtio_net\n")
        routes += f"{name}\t00{number:02X}000A\t00000000\t0001\t0\t0\t0\t00FFFFFF\t0\t0\t0\n"
        routes_6 += f"fe80{'0' * 28} 40 {_NONE} 00 {_NONE} 00000100 00000001 00000000 00000001 "
        routes_6 += f"{name:>8}\n"
    node.write("/proc/net/route", routes)
    node.write("/proc/net/ipv6_route", routes_6)
