"""Moves chosen host services to a slice that may use every CPU."""

from __future__ import annotations

from nodetune.files.rendering import render
from nodetune.model import paths
from nodetune.model.changes import MANAGER, Change, Disturbs, Restart
from nodetune.node.knobs import container_units, units
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.irqbalance import IRQBALANCE
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.platform import Platform


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims = Claims(node, KNOB.name)
    for unit in _asked(desired):
        drop_in = f"{paths.UNIT_FOLDER}/{unit}.d/zz-nodetune-unconfined.conf"
        claims.file(drop_in, render("unconfined.conf"))
    # A unit that has left the profile may still be waiting for its restart.
    stamped = set(node.snapshot.children(paths.STALE_UNITS)) - {MANAGER, *_of_other_knobs(node)}
    stale = sorted(filter(node.is_stale, stamped))
    found = units.then_reload_and_restart(node, stale, claims.changes(), Disturbs.CPUS)
    restarts = (Restart(unit, Disturbs.CPUS) for unit in stale)
    found = [*found, *(restart for restart in restarts if restart not in found)]
    return [*container_units.changes(node, desired), *found]


def problems(node: Platform, desired: DesiredState) -> list[str]:
    return [
        f"host.unconfined_units names {unit}, which the plan keeps on the housekeeping CPUs"
        for unit in _asked(desired)
        if unit in _of_other_knobs(node)
    ]


def _asked(desired: DesiredState) -> tuple[str, ...]:
    # By the profile, since an image for any shape has no partition until it boots.
    profile = desired.plan and desired.plan.profile
    return profile.host.unconfined_units if profile and profile.cpus.partition else ()


def _of_other_knobs(node: Platform) -> set[str]:
    return {node.flavour.unit, node.runtime_unit, IRQBALANCE, *paths.SERVICES}


KNOB = Knob("unconfined_units", "Host services on every CPU", changes, problems)
