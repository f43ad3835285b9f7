"""Stand-ins for what a GPU node gets from the GPU Operator, its plugins and its autoscaler.

Names, selectors, tolerations, privileges, variables and claims follow NVIDIA/gpu-operator
(`assets/` and `manifests/`, August 2026). Every container only sleeps. The taints follow
Karpenter's `pkg/apis/v1/taints.go` and the Cluster Autoscaler's `utils/taints`.
"""

import json
import uuid

from tests.stand_ins import checkpoints

NAMESPACE, DRIVER = "gpu-operator", "gpu.nvidia.com"
DRA_DEVICES = ("gpu-0", "gpu-1")
IMAGE = "localhost/busybox:lab"
GPU_TAINT = {"key": "nvidia.com/gpu", "value": "true", "effect": "NoSchedule"}
# Karpenter removes its own once it has matched the Node to its NodeClaim.
UNREGISTERED_TAINT = {"key": "karpenter.sh/unregistered", "effect": "NoExecute"}
AUTOSCALER_STARTUP_PREFIX = "startup-taint.cluster-autoscaler.kubernetes.io/"
POOL_LABELS = {"karpenter.sh/nodepool": "gpu", "karpenter.sh/capacity-type": "on-demand"}
TOLERATES_GPU_NODES = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
# By DaemonSet: the end of its `nvidia.com/gpu.deploy.` label, and NVIDIA_VISIBLE_DEVICES.
_OPERANDS = {
    "nvidia-device-plugin-daemonset": ("device-plugin", "all"),
    "nvidia-dcgm-exporter": ("dcgm-exporter", "all"),  # its image sets the variable
    "nvidia-dcgm-exporter-dra": ("dcgm-exporter-dra", "void"),  # the DRA driver sets it
}
DEVICE_PLUGIN, EXPORTER, DRA_EXPORTER = _OPERANDS
OPERATOR_LABELS = {
    "nvidia.com/gpu.present": "true",
    **{f"nvidia.com/gpu.deploy.{operand}": "true" for operand, _ in _OPERANDS.values()},
}
ADMIN_REQUEST = {
    "name": "admin-gpus",
    "exactly": {"deviceClassName": DRIVER, "allocationMode": "All", "adminAccess": True},
}


def namespace():
    labels = {"resource.kubernetes.io/admin-access": "true"}
    metadata = {"name": NAMESPACE, "labels": labels}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}


def admin_claim_template():
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": "nvidia-dcgm-exporter-admin", "namespace": NAMESPACE},
        "spec": {"spec": {"devices": {"requests": [ADMIN_REQUEST]}}},
    }


def device_class():
    of_the_driver = {"cel": {"expression": f"device.driver == '{DRIVER}'"}}
    return {"metadata": {"name": DRIVER}, "spec": {"selectors": [of_the_driver]}}


def resource_slice(node):
    """What the DRA driver publishes of a node's GPUs."""
    pool = {"name": "node", "generation": 1, "resourceSliceCount": 1}
    devices = [{"name": name} for name in DRA_DEVICES]
    spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": devices}
    return {"metadata": {"name": node}, "spec": spec}


def workload(kind, name, namespace, container, **pod):
    """The lab has no pod network, so every pod uses its host's."""
    command = ["sh", "-c", "trap exit TERM; sleep 99999 & wait"]
    pod["containers"] = [{"name": "main", "image": IMAGE, "command": command, **container}]
    pod |= {"hostNetwork": True, "terminationGracePeriodSeconds": 1}
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    return {
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
    }


def operand(name):
    """A DaemonSet of the Operator's. None of them tolerates a start-up taint."""
    label, visible = _OPERANDS[name]
    container = {
        "securityContext": {"privileged": True},
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": visible}],
    }
    pod = {
        "nodeSelector": {f"nvidia.com/gpu.deploy.{label}": "true"},
        "tolerations": TOLERATES_GPU_NODES,
        "priorityClassName": "system-node-critical",
    }
    if name == DRA_EXPORTER:
        template = admin_claim_template()["metadata"]["name"]
        pod["resourceClaims"] = [{"name": "admin-gpus", "resourceClaimTemplateName": template}]
        container["resources"] = {"claims": [{"name": "admin-gpus"}]}
    return workload("DaemonSet", name, NAMESPACE, container, **pod)


def cni():
    """A network plugin's DaemonSet, which has to run before any taint is lifted."""
    container = {"securityContext": {"privileged": True}, "resources": {"requests": {"cpu": "25m"}}}
    pod = {"tolerations": [{"operator": "Exists"}], "priorityClassName": "system-node-critical"}
    return workload("DaemonSet", "cni", "kube-system", container, **pod)


def trainer(limits=None):
    resources = {"requests": {"cpu": "500m"}, "limits": limits or {"nvidia.com/gpu": "1"}}
    container = {"resources": resources}
    return workload("Deployment", "trainer", "default", container, tolerations=TOLERATES_GPU_NODES)


def web():
    """A pod with no GPU, which a drain evicts."""
    return workload("Deployment", "web", "default", {}, tolerations=TOLERATES_GPU_NODES)


def pod_of(owner):
    """The pod that a workload's controller makes, with the names of its generated claims."""
    template, name = owner["spec"]["template"], f"{owner['metadata']['name']}-x7k2p"
    kind = "ReplicaSet" if owner["kind"] == "Deployment" else owner["kind"]
    labels = {"controller-revision-hash": "5f7c9d8b6", "pod-template-generation": "1"}
    metadata = {
        **owner["metadata"],
        "name": name,
        "uid": str(uuid.uuid4()),
        "labels": {**template["metadata"]["labels"], **(labels if kind == "DaemonSet" else {})},
        "ownerReferences": [
            {"apiVersion": "apps/v1", "kind": kind, "name": "o", "uid": "o", "controller": True}
        ],
    }
    made = [
        {"name": claim["name"], "resourceClaimName": f"{name}-{claim['name']}-9zq4d"}
        for claim in template["spec"].get("resourceClaims", [])
    ]
    status = {"phase": "Running", "resourceClaimStatuses": made}
    return {"metadata": metadata, "spec": template["spec"], "status": status}


def claim_status(*devices, driver=DRIVER, admin=False):
    """What the scheduler writes when it allocates a claim."""
    result = {"request": "gpus", "driver": driver, "pool": "node"}
    result |= {"adminAccess": True} if admin else {}
    results = [{**result, "device": device} for device in devices]
    return {"allocation": {"devices": {"results": results}}}


def run_on(node, pod):
    """Start a pod on a stand-in node, and return its UID there."""
    uid = node.run_pod(name=pod["metadata"]["name"], labels=pod["metadata"]["labels"])
    pod["metadata"]["uid"] = uid
    [container] = pod["spec"]["containers"]
    is_privileged = container.get("securityContext", {}).get("privileged")
    devices = ["/dev/kmsg", "/dev/nvidiactl", "/dev/nvidia0"] if is_privileged else []
    spec = {
        "annotations": {"io.kubernetes.cri.container-name": container["name"]},
        "process": {"env": [f"{v['name']}={v['value']}" for v in container.get("env", [])]},
        "linux": {
            "cgroupsPath": f"{node.pod_cgroup(uid).rpartition('/')[2]}:cri-containerd:{uid}-main",
            "devices": [{"path": path} for path in devices],
        },
    }
    bundle = f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{uid}-main"
    node.write(f"{bundle}/config.json", json.dumps(spec))
    return uid


def prepare_claims(node, statuses, root="/var/lib/kubelet"):
    """Write what the kubelet and NVIDIA's DRA driver keep of one claim for each pod's UID."""
    devices = {
        uid: [result["device"] for result in status["allocation"]["devices"]["results"]]
        for uid, status in statuses.items()
    }
    node.write(f"{root}/plugins_registry/{DRIVER}-reg.sock", "")
    node.write(f"{root}/dra_manager_state", checkpoints.claims(devices))
    by_claim = {f"claim-of-{uid}": status for uid, status in statuses.items()}
    node.write(f"{root}/plugins/{DRIVER}/checkpoint.json", checkpoints.prepared(by_claim))
