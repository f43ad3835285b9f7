"""NRI in containerd, through which the agent hears of a pod before it runs."""

from __future__ import annotations

from tomlkit.exceptions import TOMLKitError

from nodetune.errors import NodetuneError
from nodetune.knobs import units
from nodetune.knobs.claims import Claims
from nodetune.knobs.knob import Goal, Knob
from nodetune.knobs.syntax import Toml
from nodetune.model.changes import Change
from nodetune.model.collect import CONTAINERD, containerd_config_path
from nodetune.model.platform import Platform
from nodetune.model.service import Service


def changes(node: Platform, goal: Goal) -> list[Change]:
    claims = Claims(node, KNOB.name, read_by=[CONTAINERD], syntax=Toml())
    service = Service.read(node.snapshot, CONTAINERD)
    try:
        if goal.tiers and service and (claims.held or node.snapshot.facts.get("nri") == "off"):
            path = containerd_config_path(service)
            held = claims.held.get(path)
            check = [service.command[0], "--config", "{}", "config", "dump"]
            theirs = held.original if held else node.snapshot.files.get(path)
            claims.keys(path, _nri_keys(theirs or ""), check)
        return units.then_restart(node, CONTAINERD, claims.changes(), disturbs="gpu-pods")
    except TOMLKitError as error:
        raise NodetuneError(f"containerd's configuration is not valid TOML: {error}") from None


def problems(node: Platform, goal: Goal) -> list[str]:
    if goal.tiers is None:
        return []
    nri = node.snapshot.facts.get("nri")
    if Service.read(node.snapshot, CONTAINERD) is None:
        return [
            f"the runtime is unsupported: tiers need {CONTAINERD}; or set tiers.enabled = false"
        ]
    if nri == "broken":
        return ["`containerd config dump` fails on the node; mend containerd's configuration first"]
    if nri == "absent" and goal.tiers.profile.tiers.gate == "strict":
        return ['tiers.gate = "strict" needs NRI, which came with containerd 1.7']
    return []


def _nri_keys(config: str) -> dict[str, str]:
    if not config.strip():
        return {"version": "2", "plugins/io.containerd.nri.v1.nri/disable": "false"}
    # A file that names no version is version 1, where plugins go by their short names.
    short = Toml().get(config, "version") in (None, "1")
    return {f"plugins/{'nri' if short else 'io.containerd.nri.v1.nri'}/disable": "false"}


KNOB = Knob("containerd", "NRI in containerd", changes, problems)
