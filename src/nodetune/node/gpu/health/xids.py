"""Tells a GPU's own faults from an application's, by the actions in NVIDIA's Xid catalogue."""

from __future__ import annotations

from nodetune.node.gpu.health.readings import Xid

_NVLINK_5, _RECOVERY_ACTION = range(144, 151), 154
# The catalogue says to reset the GPU, restart the machine, or see to the hardware.
_FAULTS = {
    46: "it stopped processing",
    48: "a double-bit ECC error",
    54: "no auxiliary power",
    **dict.fromkeys((62, 169), "a micro-controller halted"),
    64: "a failure to remap memory",
    **dict.fromkeys((74, 136, *_NVLINK_5, 155), "an NVLink error"),
    79: "it fell off the bus",
    **dict.fromkeys((95, 140, 171, 172), "an uncorrected memory error"),
    **dict.fromkeys((109, 158, 167), "a fatal timeout"),
    **dict.fromkeys((110, 151, 166, 168, 170), "a security fault"),
    **dict.fromkeys((119, 120), "a failure of its system processor"),
    142: "an encoder error",
    143: "a failure to initialize",
    _RECOVERY_ACTION: "the driver asks for a reset or a reboot",
    156: "a retired resource",
    159: "an error on its link to the CPU",
}
# It says to restart the application, or that nothing need be done.
_HARMLESS = {
    *(8, 11, 13, 25, 31, 32, *range(37, 42), 43, 44, 45, 60, 63, *range(66, 73), *range(75, 79)),
    *(80, *range(82, 87), 88, 89, 92, 93, 94, *range(96, 108), 121, *range(126, 136), 137, 139),
    *(141, 152, 153, 157, *range(160, 166)),
}


def fault(xid: Xid) -> str | None:
    """Return what an event says is wrong with the GPU, or None if it blames something else."""
    if xid.code in _HARMLESS or (xid.code in _NVLINK_5 and "Nonfatal" in xid.text):
        return None
    if xid.code == _RECOVERY_ACTION and xid.text.rstrip().endswith("(None)"):
        return None
    return _FAULTS.get(xid.code, "not known to be harmless")
