"""Decides with which of our settings the kubelet and the runtime are about to start.

It changes nothing: `pre_start` and `boot` carry out the decision.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from nodetune.model import paths
from nodetune.model.changes import Change, Forget, Remove
from nodetune.model.errors import NodetuneError
from nodetune.model.plan import Plan
from nodetune.model.profile import KubeletPolicy
from nodetune.node.apply.preflight import provisioning
from nodetune.node.knobs import kubelet, kubelet_backup
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.kubelet import memory_manager
from nodetune.node.linux.reads import Reads
from nodetune.node.platform import Platform
from nodetune.node.tiers import nri_knob

READS = Reads(files=memory_manager.FILES)
_MOST_EXITS = 2
# More than `confirm` allows, so that it can first restore the settings that are known to work.
_MOST_EXITS_WITH_A_BACKUP = 5
_NAMES_OUR_SETTINGS = re.compile(
    r"(?i)nodetune|config-dir|drop-?in|kubelet ?config|reserved|topology|policy|cpu ?manager"
)
_NAMES_A_CHECKPOINT = re.compile(r"(?i)checkpoint|machine state|invalid state")
_WITHOUT_US = DesiredState(None)


@dataclass(frozen=True)
class Exits:
    """The unit's latest starts in a row that ended early, for a cause that may be ours."""

    count: int = 0
    error: str = ""  # what it last logged


@dataclass(frozen=True)
class Decision:
    changes: list[Change] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # each says what, and why


def has_settings(node: Platform, unit: str) -> bool:
    """Return whether any of the unit's files hold settings of ours."""
    knob = kubelet.KNOB if unit == node.flavour.unit else nri_knob.KNOB
    return any(entry.knob == knob.name for entry in node.ledger.entries.values())


def decide(node: Platform, plan: Plan, unit: str, exits: Exits) -> Decision:
    if unit != node.flavour.unit:
        return _for_runtime(node, plan, exits) if unit == node.runtime_unit else Decision()
    first = _for_kubelet(node, plan, exits)
    second = _for_runtime(node, plan, Exits()) if unit == node.runtime_unit else Decision()
    left_out = dict.fromkeys([*first.left_out, *second.left_out])
    return Decision([*first.changes, *second.changes], [*left_out])


def _for_kubelet(node: Platform, plan: Plan, exits: Exits) -> Decision:
    if node.kubelet is None:
        return Decision()
    forgotten = provisioning.overwritten_args_files(node)
    view = provisioning.without_entries(node, forgotten)
    if node.work.pods:
        decision = _under_pods(view, plan, exits)
    else:
        decision = _without_pods(view, plan, exits)
    return _forgetting(forgotten, decision)


def _for_runtime(node: Platform, plan: Plan, exits: Exits) -> Decision:
    desired, unit = DesiredState(plan), node.runtime_unit
    forgotten = provisioning.overwritten_runtime_files(node)
    view = provisioning.without_entries(node, forgotten)
    judges = [nri_knob.KNOB.problems]
    # Behind the strict gate, no kubelet would start without NRI.
    if plan.profile.tiers.gate != "strict":
        judges.append(provisioning.runtime_contradictions)
    causes = _problems(view, desired, judges)
    if not causes and exits.count >= _MOST_EXITS and has_settings(view, unit):
        causes = [_kept_exiting(view, nri_knob.KNOB, exits)]
    changes = _file_changes(nri_knob.KNOB, view, _WITHOUT_US if causes else desired)
    return _forgetting(forgotten, Decision(changes, _notes(unit, "NRI", causes)))


def at_boot(node: Platform, plan: Plan, knob: Knob, changes: list[Change]) -> list[Change]:
    """Return a knob's changes for the boot unit, judged as they will be again at the start."""
    if knob is nri_knob.KNOB:
        running = node.is_running(node.runtime_unit)
        return changes if running else _for_runtime(node, plan, Exits()).changes
    if knob is not kubelet.KNOB:
        return changes
    if node.is_running(node.flavour.unit):
        return []
    decision = _for_kubelet(node, plan, Exits())
    # Should a change that waited for this boot stop the kubelet, `confirm` goes back to the last.
    had_settings = has_settings(node, node.flavour.unit)
    if decision.left_out or not had_settings or provisioning.overwritten_args_files(node):
        return decision.changes
    return [*kubelet_backup.save(node, DesiredState(plan), decision.changes), *decision.changes]


def _without_pods(node: Platform, plan: Plan, exits: Exits) -> Decision:
    assert node.kubelet
    if _exited_too_often(node, exits):
        decision = _nothing(node, [_kept_exiting(node, kubelet.KNOB, exits)])
    elif paths.KUBELET_UNDONE in node.snapshot.files:
        decision = Decision()
    elif _hides_flags(node) and node.flavour.problems(node.kubelet, True):
        return Decision(_set_aside(node, cpu=bool(exits.count), memory=bool(exits.count)))
    else:
        decision = next(_candidates(node, plan))
    # With no pod running a checkpoint holds nothing of use, and may be why the kubelet exited.
    return _with_checkpoints(node, decision, cpu=bool(exits.count), memory=bool(exits.count))


def _under_pods(node: Platform, plan: Plan, exits: Exits) -> Decision:
    """Keep the policy that the pods were started under, unless the kubelet cannot run with it."""
    assert node.kubelet
    unit = node.flavour.unit
    kept = Decision([], node.snapshot.value(paths.left_out(unit)).splitlines())
    if exits.count and has_settings(node, unit) and _kubelet_problems(node, plan):
        return _with_checkpoints(node, next(_candidates(node, plan)))
    if _exited_too_often(node, exits) and _NAMES_OUR_SETTINGS.search(exits.error):
        return _with_checkpoints(node, _nothing(node, [_kept_exiting(node, kubelet.KNOB, exits)]))
    if _hides_flags(node):
        return kept
    if _fits(node, kept):
        damaged = bool(_NAMES_A_CHECKPOINT.search(exits.error))
        memory = "memory" in exits.error.lower()
        return _with_checkpoints(node, kept, cpu=damaged and not memory, memory=damaged and memory)
    # Someone has rewritten the kubelet's files, or the CPUs have changed.
    candidates = list(_candidates(node, plan))
    fitting = next((decision for decision in candidates if _fits(node, decision)), None)
    if fitting is None and node.kubelet.checkpoint_policy() == "none":
        return kept  # the change of policy is the user's own
    return _with_checkpoints(node, fitting or candidates[0])


def _candidates(node: Platform, plan: Plan) -> Iterator[Decision]:
    """Yield each share of our settings that passes preflight, the largest first."""
    causes = _kubelet_problems(node, plan)
    if not causes:
        yield Decision(_file_changes(kubelet.KNOB, node, DesiredState(plan)))
        yield _nothing(node, ["its running pods were started under another CPU manager policy"])
        return
    asked, defaults = plan.profile.kubelet, vars(KubeletPolicy())
    extras = [key for key, default in defaults.items() if getattr(asked, key) != default]
    for keys in [*([key] for key in extras), *([extras] if len(extras) > 1 else [])]:
        fewer = replace(asked, **{key: defaults[key] for key in keys})
        reduced = replace(plan, profile=replace(plan.profile, kubelet=fewer))
        if not _kubelet_problems(node, reduced):
            what = "the profile's " + ", ".join(f"kubelet.{key}" for key in keys)
            changes = _file_changes(kubelet.KNOB, node, DesiredState(reduced))
            yield Decision(changes, _notes(node.flavour.unit, what, causes))
    yield _nothing(node, causes)


def _nothing(node: Platform, causes: list[str]) -> Decision:
    notes = _notes(node.flavour.unit, "nodetune's settings", causes)
    return Decision(_file_changes(kubelet.KNOB, node, _WITHOUT_US), notes)


def _kubelet_problems(node: Platform, plan: Plan) -> list[str]:
    if not plan.partitions:
        return []
    if offline := plan.housekeeping - node.machine.online:
        return [f"reservedSystemCPUs would name the offline CPUs {offline}, by {paths.PLAN}"]
    kubelet_now, unreachable = node.kubelet, node.flavour.problems
    assert kubelet_now
    # As in an image, its program may not be there yet, or may never have run.
    if not kubelet_now.version or unreachable(kubelet_now, False):
        node = node.with_facts({"image": True})
    judges = [kubelet.KNOB.problems, provisioning.kubelet_contradictions]
    return _problems(node, DesiredState(plan), judges)


def _problems(
    node: Platform,
    desired: DesiredState,
    judges: list[Callable[[Platform, DesiredState], list[str]]],
) -> list[str]:
    try:
        return [problem for judge in judges for problem in judge(node, desired)]
    except NodetuneError as error:
        return [str(error)]


def _exited_too_often(node: Platform, exits: Exits) -> bool:
    on_trial = paths.KUBELET_BACKUP in node.snapshot.files
    most = _MOST_EXITS_WITH_A_BACKUP if on_trial else _MOST_EXITS
    return exits.count >= most and has_settings(node, node.flavour.unit)


def _kept_exiting(node: Platform, knob: Knob, exits: Exits) -> str:
    ours = ", ".join(path for path, e in node.ledger.entries.items() if e.knob == knob.name)
    return f"it kept exiting with those in {ours} ({exits.error or 'its log gives no cause'})"


def _hides_flags(node: Platform) -> bool:
    """Return whether a wrapper starts the kubelet, with flags that only its process would show."""
    assert node.kubelet
    service = node.kubelet.service
    program = posixpath.basename(service.argv[0]) if service.argv else ""
    return program != node.flavour.program or service.script in node.snapshot.files


def _fits(node: Platform, decision: Decision) -> bool:
    after = node.after(decision.changes).kubelet
    return bool(after and after.checkpoint_fits(node.machine.online))


def _with_checkpoints(
    node: Platform, decision: Decision, *, cpu: bool = False, memory: bool = False
) -> Decision:
    """Move aside each checkpoint that the kubelet would exit on, and those that are named."""
    after = node.after(decision.changes).kubelet
    assert after
    memory = memory or not (after.memory_checkpoint_fits() and memory_manager.fits_memory(after))
    moves = _set_aside(node, cpu=cpu or not _fits(node, decision), memory=memory)
    return replace(decision, changes=[*moves, *decision.changes])


def _set_aside(node: Platform, *, cpu: bool, memory: bool) -> list[Change]:
    assert node.kubelet
    due = {node.kubelet.checkpoint_path: cpu, node.kubelet.memory_checkpoint_path: memory}
    present = [path for path in due if due[path] and path in node.snapshot.files]
    return [Remove(path, keep_as=f"{path}.nodetune-old") for path in present]


def _file_changes(knob: Knob, node: Platform, desired: DesiredState) -> list[Change]:
    """Return the knob's changes to configuration, which a unit that is not running can take."""
    state = {paths.KUBELET_BACKUP, paths.KUBELET_UNDONE}
    if node.kubelet:
        state |= {node.kubelet.checkpoint_path, node.kubelet.memory_checkpoint_path}
    return [
        change if isinstance(change, Forget) else replace(change, read_by=[], needs_no_pods=False)
        for change in provisioning.file_changes(knob.changes(node, desired))
        if change.path not in state
    ]


def _forgetting(forgotten: list[str], decision: Decision) -> Decision:
    rewritten = {getattr(change, "path", "") for change in decision.changes}
    released = [Forget(path) for path in forgotten if path not in rewritten]
    return replace(decision, changes=[*released, *decision.changes])


def _notes(unit: str, what: str, causes: list[str]) -> list[str]:
    return [f"{unit} started without {what}: {' '.join(cause.split())}" for cause in causes]
