"""Makes systemd run `nodetune-node pre-start` before each start of the kubelet and the runtime."""

from __future__ import annotations

from nodetune.files.rendering import render
from nodetune.model import paths
from nodetune.model.changes import STOPPED
from nodetune.model.plan import Plan
from nodetune.node.kubelet.flavour import DEFAULT_KUBELET_ROOT
from nodetune.node.linux.service import Service
from nodetune.node.platform import Platform

# It sorts last, since other commands may write configuration, or reset the list.
_DROP_IN = "zzz-nodetune-start.conf"


def files(node: Platform, plan: Plan) -> dict[str, str]:
    """Return the script and the units' drop-ins. systemd loads those at its next reload or boot."""
    tuned = [
        (node.flavour.unit, plan.profile.cpus.partition),
        (node.runtime_unit, plan.profile.tiers.enabled),
    ]
    drop_ins = {
        f"{paths.UNIT_FOLDER}/{unit}.d/{_DROP_IN}": render("start-hook.conf", unit=unit)
        for unit, wanted in tuned
        if wanted and Service.read(node.snapshot, unit)
    }
    script = render(
        "start-hook.sh", flavour=node.flavour, stopped=STOPPED, kubelet_root=DEFAULT_KUBELET_ROOT
    )
    return {paths.START_HOOK: script, **drop_ins} if drop_ins else {}
