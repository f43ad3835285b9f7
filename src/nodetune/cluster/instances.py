"""AWS's NVIDIA instance types, for node groups that name a type and no resources."""

import re
from typing import NamedTuple

from nodetune.cluster.objects import GPU, Raw, milli, text

TYPE_LABEL = "node.kubernetes.io/instance-type"
_MIB = 1000 << 20
# The share of a type's memory that its kernel never sees: the least, and what Karpenter assumes.
_LEAST_OVERHEAD, _ASSUMED_OVERHEAD = 0.023, 0.075
# The network, storage and monitoring agents of a usual node ask for less than this.
_DAEMON_SETS = milli({"cpu": "250m", "memory": "256Mi"})
# A family, its GPU and that GPU's MiB. Then each size, with CPUs/GiB/GPUs/the most pods.
_TABLE = """
g4dn t4 16384: xlarge=4/16/1/29 2xlarge=8/32/1/29 4xlarge=16/64/1/29 8xlarge=32/128/1/58
    12xlarge=48/192/4/234 16xlarge=64/256/1/58 metal=96/384/8/737
g5 a10g 22888: xlarge=4/16/1/58 2xlarge=8/32/1/58 4xlarge=16/64/1/234 8xlarge=32/128/1/234
    12xlarge=48/192/4/737 16xlarge=64/256/1/234 24xlarge=96/384/4/737 48xlarge=192/768/8/345
g6 l4 22888: xlarge=4/16/1/58 2xlarge=8/32/1/58 4xlarge=16/64/1/234 8xlarge=32/128/1/234
    12xlarge=48/192/4/234 16xlarge=64/256/1/737 24xlarge=96/384/4/737 48xlarge=192/768/8/737
g6e l40s 45776: xlarge=4/32/1/58 2xlarge=8/64/1/58 4xlarge=16/128/1/234 8xlarge=32/256/1/234
    12xlarge=48/384/4/292 16xlarge=64/512/1/737 24xlarge=96/768/4/492 48xlarge=192/1536/8/492
gr6 l4 22888: 4xlarge=16/128/1/234 8xlarge=32/256/1/234
p3 v100 16384: 2xlarge=8/61/1/58 8xlarge=32/244/4/234 16xlarge=64/488/8/234
p3dn v100 32768: 24xlarge=96/768/8/737
p4d a100 40960: 24xlarge=96/1152/8/737
p4de a100 81920: 24xlarge=96/1152/8/737
p5 h100 81920: 4xlarge=16/256/1/118 48xlarge=192/2048/8/100
p5e h200 144384: 48xlarge=192/2048/8/100
p5en h200 144384: 48xlarge=192/2048/8/198
p6-b200 b200 183359: 48xlarge=192/2048/8/198
"""


class Room(NamedTuple):
    """What a node has for a pod. Between the two, it depends on what no file gives."""

    at_most: dict[str, int]
    at_least: dict[str, int]


class InstanceType(NamedTuple):
    family: str
    size: str
    gpu_name: str
    gpu_mib: int
    cpus: int
    gib: int
    gpus: int
    most_pods: int

    @property
    def capacity(self) -> dict[str, int]:
        """What Karpenter counts against a NodePool's limits."""
        memory = int(self.gib * 1024 * (1 - _ASSUMED_OVERHEAD)) * _MIB
        return {"cpu": 1000 * self.cpus, "memory": memory, GPU: 1000 * self.gpus}

    @property
    def properties(self) -> dict[str, str]:
        """The labels that Karpenter and EKS Auto Mode give it, without their domain."""
        category, generation = re.findall(r"([a-z]+)(\d+)", self.family)[0]
        own = {
            "category": category,
            "generation": generation,
            "family": self.family,
            "size": self.size,
            "cpu": self.cpus,
            "memory": self.gib * 1024,
            "hypervisor": "xen" if self.family == "p3" else "" if self.size == "metal" else "nitro",
            "gpu-name": self.gpu_name,
            "gpu-count": self.gpus,
            "gpu-memory": self.gpu_mib,
            "gpu-manufacturer": "nvidia",
        }
        return {f"instance-{key}": str(value) for key, value in own.items()}

    def room(self, kubelet: Raw) -> Room:
        """Take off the VM's overhead and the reserves, which are EKS's unless `kubelet` has any."""
        memory = self.gib * 1024 * _MIB
        pods = max(self.most_pods, int(kubelet.get("maxPods") or 0))
        usual = {"cpu": 70 + int(2.5 * self.cpus), "memory": (255 + 11 * pods) * _MIB}
        # Managed groups stop at 110 pods, and Karpenter's first estimate holds whatever is kept.
        least_memory = (255 + 11 * min(self.most_pods, 110)) * _MIB
        gap = int(memory * (_ASSUMED_OVERHEAD - _LEAST_OVERHEAD))
        least = {"cpu": 50, "memory": min(least_memory, gap)}
        kube, system = milli(kubelet.get("kubeReserved")), milli(kubelet.get("systemReserved"))
        system["memory"] = system.get("memory", 0) + _eviction_threshold(kubelet, memory)
        at_most, at_least = self.capacity, self.capacity
        at_most["memory"] = int(memory * (1 - _LEAST_OVERHEAD))
        for name, daemons in _DAEMON_SETS.items():
            at_most[name] -= kube.get(name, least[name]) + system.get(name, 0)
            at_least[name] -= kube.get(name, usual[name]) + system.get(name, 0) + daemons
        return Room(at_most, at_least)


TYPES = {
    f"{family}.{size}": InstanceType(family, size, gpu, int(mib), *map(int, figures.split("/")))
    for family, gpu, mib, sizes in re.findall(r"(\S+) (\S+) (\d+):((?:\s+\S+=\S+)+)", _TABLE)
    for size, figures in re.findall(r"(\S+)=(\S+)", sizes)
}


def has_no_gpu(name: str) -> bool:
    """Return whether an instance type, family or category is known to have no GPU."""
    return bool(re.fullmatch(r"[cdimrtxz](\d[a-z-]*(\.[\w-]+)?)?", name))


def _eviction_threshold(kubelet: Raw, memory: int) -> int:
    given = text((kubelet.get("evictionHard") or {}).get("memory.available", "100Mi"))
    if given.endswith("%"):
        return int(memory * (float(given[:-1]) % 100) / 100)  # 100% turns it off
    return milli({"memory": given})["memory"]
