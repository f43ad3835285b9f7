"""Plans an image, and works out the steps that bake it."""

from pathlib import Path
from typing import TYPE_CHECKING

from nodetune.fleet import bundle, captures
from nodetune.fleet.host_config import HostConfig, require_no_problems
from nodetune.model.errors import InputError, NodetuneError, failing_as
from nodetune.model.plan import Plan
from nodetune.model.profile import Profile
from nodetune.node.apply import image_changes
from nodetune.node.apply.image import identity_of_root
from nodetune.node.apply.scheduling import Step
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.linux.machine import read_machine
from nodetune.node.platform import Platform
from nodetune.planning import kernel_args
from nodetune.planning.planner import make_plan

if TYPE_CHECKING:
    from pyinfra.api import Host


def machine_of(host: "Host") -> Path | None:
    saved = host.data.get("nodetune_machine")
    return Path(str(saved)) if saved else None


def plan_image(config: HostConfig, machine: Path | None, root: Platform | None = None) -> Plan:
    """Plan for `root`, which may hold a profile from an earlier bake. None is an unbaked one."""
    profile = config.profile_for(root) if root else config.profile or Profile()
    if machine is None:
        return Plan.for_any_shape(profile)
    snapshot = captures.load_machine(machine)
    with failing_as(machine):
        hardware = read_machine(snapshot)
        kernel_args.require_no_conflicts(hardware, profile)
        return make_plan(hardware, profile)


def baking_steps(config: HostConfig, root: Platform, plan: Plan) -> list[Step]:
    facts = root.snapshot.facts
    if facts["identity_of_root"] == identity_of_root("/") and not config.allow_local:
        raise InputError(
            "this is the root of the machine that nodetune is running on",
            hint="inside a build VM, pass --allow-local, or set nodetune_allow_local = True",
        )
    if not facts["root"]:
        raise NodetuneError("cannot write to its /etc", hint="be root, and mount it read-write")
    desired = DesiredState(root.fit(plan), bundle.zipapp())
    require_no_problems(image_changes.problems(root, desired))
    return image_changes.steps(root, desired)
