"""Installs and starts the GPU sampler's unit."""

from __future__ import annotations

from nodetune.files.rendering import render
from nodetune.model import paths
from nodetune.model.changes import Change
from nodetune.node.knobs import migration, units
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.linux.reads import Reads
from nodetune.node.platform import Platform

_UNIT = paths.GPU_UNIT
_UNIT_FILE = f"{paths.UNIT_FOLDER}/{_UNIT}"
_OPERATOR_STATUS = "/run/nvidia/validations/driver-ready"


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims = Claims(node, KNOB.name)
    wanted = bool(desired.plan and desired.plan.profile.gpu.sampler)
    if wanted:
        claims.file(_UNIT_FILE, render(_UNIT, capabilities=_capabilities(node)))
    found = [*claims.changes(), *units.enabled(node, _UNIT, wanted)]
    if not wanted or desired.switched_off:
        return [*units.stop(node, _UNIT), *found]
    return units.then_start_own_unit(node, desired, _UNIT, found)


def _capabilities(node: Platform) -> str:
    """Let the sampler enter the GPU Operator's driver root, where the device nodes may be.

    Changing an installed unit costs a daemon-reload, so that is done only where it is needed.
    """
    files = node.snapshot.files
    needed = _OPERATOR_STATUS in files and "IS_HOST_DRIVER=true" not in files[_OPERATOR_STATUS]
    return "" if migration.sampler_unit_lacks_chroot(node) and not needed else "CAP_SYS_CHROOT"


KNOB = Knob(
    "gpu_sampler", "GPU sampler", changes, switchable=True, reads=Reads(files=[_OPERATOR_STATUS])
)
