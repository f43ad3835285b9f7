"""Stand-ins for the kubelet's checkpoints, after pkg/kubelet/cm/devicemanager and cm/dra/state."""

import json
import zlib

CPUS = "/var/lib/kubelet/cpu_manager_state"
DEVICES = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"


def devices(by_pod, resource="nvidia.com/gpu", container="main", numa_node=-1):
    entries = [
        {
            "PodUID": uid,
            "ContainerName": container,
            "ResourceName": resource,
            "DeviceIDs": {str(numa_node): names},
            "AllocResp": "",
        }
        for uid, names in by_pod.items()
    ]
    registered = {resource: [name for names in by_pod.values() for name in names]}
    # Go writes an empty slice that was never made as null.
    data = {"PodDeviceEntries": entries or None, "RegisteredDevices": registered}
    return json.dumps({"Data": data, "Checksum": 0})


def claims(by_pod, driver="gpu.nvidia.com"):
    states = [
        {
            "ClaimUID": f"claim-of-{uid}",
            "ClaimName": "gpu",
            "Namespace": "default",
            "PodUIDs": {uid: {}},
            "DriverState": {
                driver: {"Devices": [{"PoolName": "node", "DeviceName": n} for n in names] or None}
            },
        }
        for uid, names in by_pod.items()
    ]
    kind = {"kind": "DRACheckpoint", "apiVersion": "checkpoint.dra.kubelet.k8s.io/v1"}
    data = json.dumps({**kind, "ClaimInfoStateList": states or None})
    return json.dumps({"Data": data, "Checksum": zlib.crc32(data.encode())})


def cpus(shared, exclusive=None, policy="static"):
    """After cm/cpumanager/state/checkpoint.go. `exclusive` has each pod's own CPUs, by UID."""
    entries = {uid: {"main": own} for uid, own in (exclusive or {}).items()}
    state = {"policyName": policy, "defaultCpuSet": shared}
    return json.dumps({**state, **({"entries": entries} if entries else {}), "checksum": 0})


def prepared(statuses):
    """After cmd/gpu-kubelet-plugin/checkpointv.go of NVIDIA's DRA driver, by each claim's UID."""
    first = {uid: {"status": status, "preparedDevices": []} for uid, status in statuses.items()}
    second = {uid: {"checkpointState": "PrepareCompleted", **claim} for uid, claim in first.items()}
    versions = {"v1": {"preparedClaims": first}, "v2": {"checksum": 0, "preparedClaims": second}}
    return json.dumps({"checksum": 0, **versions})
