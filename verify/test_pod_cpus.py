"""Nothing takes CPUs from the running pods."""

from nodetune.model.cpuset import CpuSet
from nodetune.node.pods.cgroups import ROOT as CGROUPS


def test_exclusive_cpus_run_no_other_pod(context, expect_none):
    """No container may run on CPUs that the kubelet gave to another pod exclusively.

    Fix: Undo whatever set that pod's cpuset, such as AllowedCPUs= on its slice, or recreate it.
    """
    overlaps = context.audit["exclusive_overlaps"]
    assert overlaps is not None, f"cannot read {context.kubelet.checkpoint_path}"
    expect_none(
        f"{overlap['name']} may run on CPUs {overlap['cpus']}, "
        f"which {overlap['holder']} holds exclusively"
        for overlap in overlaps
    )


def test_no_cpu_limit_is_set_above_pods(context, expect_none):
    """No cgroup above the pods has a CPU quota, a narrower cpuset or a clamp.

    Fix: Remove it where it was set, such as CPUQuota= or AllowedCPUs= on that slice.
    """
    ancestors = context.audit["ancestors"]
    assert set(ancestors) - {"/"}, f"cannot find the pods' cgroups, {CGROUPS}/kubepods*"
    for_pods, kubelet = context.node.machine.online, context.kubelet
    if kubelet.has_option("strict-cpu-reservation"):
        for_pods -= CpuSet.parse(str(kubelet.settings().get("reservedSystemCPUs") or ""))
    expect_none(
        fault for path, files in ancestors.items() for fault in _limits(path, files, for_pods)
    )


def _limits(path, files, for_pods):
    folder = CGROUPS + path.rstrip("/")
    quota, _, period = files["cpu.max"].partition(" ")
    if not quota and path != "/":
        yield f"cannot read {folder}/cpu.max"
    elif quota not in ("", "max"):
        cpus = int(quota) / int(period)
        yield f"{folder}/cpu.max limits the pods below it to {cpus:g} CPUs in all"
    if files["cpuset.cpus"] and (barred := for_pods - CpuSet.parse(files["cpuset.cpus"])):
        yield f"{folder}/cpuset.cpus keeps the pods below it off CPUs {barred}"
    if files["cpu.uclamp.max"] not in ("", "max"):
        yield f"{folder}/cpu.uclamp.max holds the pods below it to {files['cpu.uclamp.max']}%"
    # Further down, cpu.idle only ranks one QoS class of pods below the others.
    if files["cpu.idle"] == "1" and path.count("/") == 1:
        yield f"{folder}/cpu.idle lets every host process take the CPU from the pods"
