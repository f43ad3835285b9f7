"""What to change after an episode: a key of the profile, or something in the pod."""

from __future__ import annotations

from nodetune import attribution as causes
from nodetune.attribution import Culprit
from nodetune.attribution.episodes import Episode

_EXCLUSIVE = "give the pod whole CPUs, with requests equal to limits, so that it has its own"
_BY_CAUSE = {
    causes.OWN_LIMIT: "Raise or remove the pod's `resources.limits.cpu`. No tier lifts a limit.",
    causes.OWN_THREADS: "The pod runs more threads than it has CPUs. Lower its workers or "
    "`OMP_NUM_THREADS`, or raise its `resources.requests.cpu` and `resources.limits.cpu`.",
    causes.INTERRUPTS: "Set `cpus.partition = true` and leave this device out of "
    "`irqs.leave_alone`, to move its interrupts to the housekeeping CPUs. Then "
    f"{_EXCLUSIVE}. If that is all so, `nodetune verify` shows what moved them back.",
    causes.IO: "The pod waited for a disk. Put its data on a faster or local volume, or raise its "
    "`resources.limits.memory` so that more of it stays cached.",
    causes.STEAL: "The hypervisor ran something else, which no tuning inside the node prevents. "
    "Give the pod a `nodeSelector` for instances with dedicated CPUs.",
    causes.UNKNOWN: "Nothing was seen running in its place. If it sleeps often, its CPUs may wake "
    f"slowly: set `power.max_wake_latency_us`. Otherwise {_EXCLUSIVE}.",
}


def advise(episode: Episode, tier_label: str, *, has_tiers: bool) -> str:
    """Return the advice for the main culprit of the episode's cause."""
    culprit = next(
        (culprit for culprit, _ in episode.main_culprits if culprit.cause == episode.cause),
        Culprit(episode.cause, ""),
    )
    if episode.cause == causes.NEIGHBOUR:
        return _about_a_neighbour(episode, culprit, tier_label, has_tiers)
    if episode.cause == causes.HOST_PROCESS:
        return _about_a_process(culprit)
    if episode.cause == causes.MEMORY:
        return _about_memory(culprit)
    return _BY_CAUSE.get(episode.cause, "Upgrade nodetune, which does not know this cause.")


def _about_a_neighbour(episode: Episode, culprit: Culprit, label: str, has_tiers: bool) -> str:
    name = culprit.name or "the other pod"
    if culprit.detail == causes.REAL_TIME:
        return (
            f"{name} runs a real-time thread, which outranks every tier. Take `SYS_NICE` from its "
            f"capabilities, or {_EXCLUSIVE}."
        )
    steps = [] if has_tiers else ["apply a profile with `tiers.enabled = true`"]
    if episode.tier != "critical":
        steps.append(f"label this pod `{label}=critical`")
    if culprit.detail in ("critical", "system"):
        steps.append(f"raise its `resources.requests.cpu`, since {name} is {culprit.detail} too")
    elif culprit.detail != "batch":
        steps.append(
            f"label {name} `{label}=batch` or list its namespace in `tiers.batch_namespaces`"
        )
    if not steps:
        return (
            f"{name} is batch already, so see whether `nodetune status` rates this pod protected. "
            f"Raise its `resources.requests.cpu`, or {_EXCLUSIVE}."
        )
    text = ", and ".join(steps)
    return f"{text[0].upper()}{text[1:]}. Or {_EXCLUSIVE}."


def _about_a_process(culprit: Culprit) -> str:
    name = culprit.name or "the process"
    if culprit.detail == causes.KERNEL_THREAD:
        return (
            f"{name} is a kernel thread. Set `cpus.partition = true`, which moves unbound kernel "
            f"work to the housekeeping CPUs, and {_EXCLUSIVE}."
        )
    real_time = f"{name} is real-time, which outranks every tier. "
    return (
        f"{real_time if culprit.detail == causes.REAL_TIME else ''}Keep it on the housekeeping "
        "CPUs: set `cpus.partition = true`, and leave its unit out of `host.unconfined_units`. "
        "If the pod was on those CPUs itself, add `strict-cpu-reservation` to "
        "`kubelet.policy_options`."
    )


def _about_memory(culprit: Culprit) -> str:
    if culprit.detail == causes.ITSELF:
        return "The pod is at its own memory limit. Raise its `resources.limits.memory`."
    return (
        "The node was short of memory. Raise the pod's `resources.requests.memory` so that fewer "
        f"pods fit beside it, or give {culprit.name or 'the others'} a memory limit."
    )
