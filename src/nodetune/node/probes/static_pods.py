"""Throttling, affinity and CPU shares, measured in real pods under the node's kubelet."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable
from typing import Any

from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import NodetuneError
from nodetune.model.paths import PROBE_POD_PREFIX
from nodetune.node.function import node_function
from nodetune.node.linux import files, processes
from nodetune.node.pods import sandbox_image
from nodetune.node.pods.cgroups import Cgroups
from nodetune.node.pods.container import containers
from nodetune.node.probes import placement, room
from nodetune.node.probes.results import ProbePod, ProbePods
from nodetune.node.probes.threads import affinity

# systemd makes this folder for the probe's unit, and removes it however the probe ends.
FOLDER = "/run/nodetune-probe"
PREFIX = PROBE_POD_PREFIX
ROLES = ("guaranteed", "critical", "batch", "control")
_MEMORY = 32 << 20
# An emulated node on a busy machine can take minutes to start four pods.
_START_S, _END_S, _SETTLE_S, _MEASURE_S = 270, 60, 15, 4.0

# Its first act is to read its own tier. It spins once released, until the probe's folder goes.
_WORKLOAD = """
for file in /cgroups/kubepods*/*pod$POD*/cpu.idle /cgroups/kubepods*/*/*pod$POD*/cpu.idle; do
    [ -e "$file" ] && read -r idle < "$file" && echo "$idle $file" > "/probe/$ROLE.first"
done
trap exit TERM
read -r _ < /probe/release
for _ in $SPINNERS; do while [ -e /probe/release ]; do :; done & done
wait
"""


@node_function(takes_s=420)
def probe(
    manifests: str,
    print_config: list[str],
    list_images: list[str],
    namespace: str,
    label: str,
    core_cpus: int,
    allocatable: dict[str, int],
    bound: dict[str, int] | None = None,
) -> ProbePods:
    """`bound` is what the Node's pods request, by the API server. A standalone kubelet has none."""
    whole_core = {"cpu": str(core_cpus), "memory": str(_MEMORY)}
    specs: dict[str, tuple[str, dict[str, Any], int]] = {
        "guaranteed": ("normal", {"requests": whole_core, "limits": whole_core}, core_cpus + 1),
        # Left to the kubelet's weights, the batch pod would get the larger share.
        "critical": ("critical", {"requests": {"cpu": "100m"}}, 1),
        "batch": ("batch", {"requests": {"cpu": "200m"}}, 2),
        "control": ("normal", {"limits": {"cpu": "100m"}}, 1),
    }
    image = sandbox_image.find(print_config, list_images)
    needed = {"pods": len(specs), "millicpus": 1000 * core_cpus + 400, "memory": _MEMORY}
    room.require(needed, allocatable, bound or {})
    os.makedirs(manifests, 0o700, exist_ok=True)
    os.mkfifo(f"{FOLDER}/release")
    links = [f"{manifests}/{PREFIX}{role}.json" for role in specs]
    try:
        for link, (role, (tier, resources, spinners)) in zip(links, specs.items()):
            manifest = _manifest(role, namespace, {label: tier}, image, resources, spinners)
            files.write(f"{FOLDER}/{role}.json", json.dumps(manifest).encode())
            # A link into /run, so that no pod comes back after a power cut.
            files.remove(link)
            os.symlink(f"{FOLDER}/{role}.json", link)
        if not _wait(lambda: all(files.read(f"{FOLDER}/{role}.first") for role in ROLES), _START_S):
            raise NodetuneError(f"the kubelet did not start the probe's pods within {_START_S} s")
        return _measure()
    finally:
        for link in links:
            files.remove(link)
        started = [_first_act(role)[1] for role in ROLES if files.read(f"{FOLDER}/{role}.first")]
        files.remove(f"{FOLDER}/release")
        _wait(lambda: not any(map(Cgroups().exists, started)), _END_S)


def _measure() -> ProbePods:
    cgroups = Cgroups()
    pod_of = {role: _first_act(role)[1] for role in ROLES}
    workloads = [container for container in containers() if not container.is_sandbox]
    container_of = {
        role: c.cgroup for role in ROLES for c in workloads if c.pod_cgroup == pod_of[role]
    }
    if missing := [role for role in ROLES if role not in container_of]:
        raise NodetuneError(f"the runtime's state has no container of the {missing[0]} pod")

    def cpuset(role: str) -> CpuSet:
        if cpus := placement.effective_cpus(cgroups, container_of[role]):
            return cpus
        raise NodetuneError(f"cannot read cpuset.cpus.effective of {container_of[role]}")

    # The CPU manager takes an exclusive core out of the others' cpusets at its next pass.
    if cpuset("guaranteed") != cpuset("critical"):
        _wait(lambda: not any(cpuset("guaranteed") & cpuset(role) for role in ROLES[1:]), _SETTLE_S)
    pods: dict[str, ProbePod] = {
        role: {
            "idle_at_start": _first_act(role)[0],
            "cpuset": str(cpuset(role)),
            "affinity": str(CpuSet.union(map(affinity, cgroups.threads(container_of[role])))),
            # These are measured below.
            "runnable": 0,
            "throttled_ancestors": [],
            "pod": {},
            "container": {},
        }
        for role in ROLES
    }
    # Spinners inherit this, so that the critical and batch pods contend for one CPU. The control
    # needs another: one that it can win, and that ticks, or kernels before 6.6 miss its limit.
    shared = cpuset("critical")
    for role, cpu in (("critical", shared.last), ("batch", shared.last), ("control", shared.first)):
        for thread in cgroups.threads(container_of[role]):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, [cpu])
    with open(f"{FOLDER}/release", "r+b", buffering=0) as release:
        release.write(b"\n" * len(ROLES))
        time.sleep(1)
        groups = [*pod_of.values(), *container_of.values()]
        before = {group: cgroups.stat(group) for group in groups}
        ancestors_before = placement.ancestors()
        time.sleep(_MEASURE_S)
        after = {group: cgroups.stat(group) for group in groups}
        throttled = [
            path
            for path, now in placement.ancestors().items()
            if now["nr_throttled"] > ancestors_before.get(path, now)["nr_throttled"]
        ]
        for role, pod in pods.items():
            threads = cgroups.threads(container_of[role])
            pod["runnable"] = sum(processes.is_runnable(f"/proc/{thread}") for thread in threads)
    for group in groups:
        if not ("nr_throttled" in before[group] and "nr_throttled" in after[group]):
            raise NodetuneError(f"cannot read nr_throttled in {cgroups.root}/{group}/cpu.stat")

    def growth(group: str) -> dict[str, int]:
        return {key: value - before[group][key] for key, value in after[group].items()}

    for role, pod in pods.items():
        pod["throttled_ancestors"] = [
            path for path in throttled if placement.is_below(pod_of[role], path)
        ]
        pod["pod"], pod["container"] = growth(pod_of[role]), growth(container_of[role])
    return {"measured_s": 1 + _MEASURE_S, "pods": pods}


def _first_act(role: str) -> tuple[bool, str]:
    idle, path = files.read(f"{FOLDER}/{role}.first").split()
    return idle == "1", os.path.dirname(path)[len("/cgroups/") :]


def _wait(done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True


def _manifest(
    role: str,
    namespace: str,
    labels: dict[str, str],
    image: str,
    resources: dict[str, Any],
    spinners: int,
) -> dict[str, Any]:
    mounts = {
        path: os.path.realpath(path) for path in ("/usr", "/lib", "/lib64") if os.path.isdir(path)
    }
    mounts.update({"/cgroups": "/sys/fs/cgroup", "/probe": FOLDER})
    container = {
        "name": role,
        "image": image,
        "imagePullPolicy": "Never",
        "command": [os.path.realpath("/bin/sh"), "-c", _WORKLOAD],
        "env": [
            {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
            {"name": "ROLE", "value": role},
            {"name": "SPINNERS", "value": "x " * spinners},
        ],
        "resources": resources,
        "securityContext": {"runAsUser": 0, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [
            {"name": path[1:], "mountPath": path, "readOnly": path != "/probe"} for path in mounts
        ],
    }
    # The annotation gives each run's pods new UIDs, so that none is taken for an ended one.
    metadata = {"name": PREFIX + role, "namespace": namespace, "labels": labels}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {**metadata, "annotations": {"nodetune.io/probe": str(time.time_ns())}},
        "spec": {
            "hostNetwork": True,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            "volumes": [
                {"name": path[1:], "hostPath": {"path": real}} for path, real in mounts.items()
            ],
        },
    }
