"""AWS's NVIDIA instance types, for node groups that name a type and no resources."""

import re
from typing import NamedTuple

from nodetune.cluster.objects import GPU

TYPE_LABEL, EFA = "node.kubernetes.io/instance-type", "vpc.amazonaws.com/efa"
MIB = 1000 << 20
# The share of a type's memory that its kernel never sees: the least, and what Karpenter assumes.
LEAST_OVERHEAD, ASSUMED_OVERHEAD = 0.023, 0.075
# A family, its GPU and that GPU's MiB. Then each size, with
# CPUs/GiB/GPUs/the most pods/GB of instance store/EFAs.
_TABLE = """
g4dn t4 16384: xlarge=4/16/1/29/125/0 2xlarge=8/32/1/29/225/0 4xlarge=16/64/1/29/225/0
    8xlarge=32/128/1/58/900/1 12xlarge=48/192/4/234/900/1 16xlarge=64/256/1/58/900/1
    metal=96/384/8/737/1800/1
g5 a10g 22888: xlarge=4/16/1/58/250/0 2xlarge=8/32/1/58/450/0 4xlarge=16/64/1/234/600/0
    8xlarge=32/128/1/234/900/1 12xlarge=48/192/4/737/3800/1 16xlarge=64/256/1/234/1900/1
    24xlarge=96/384/4/737/3800/1 48xlarge=192/768/8/345/7600/1
g6 l4 22888: xlarge=4/16/1/58/250/0 2xlarge=8/32/1/58/450/0 4xlarge=16/64/1/234/600/0
    8xlarge=32/128/1/234/900/1 12xlarge=48/192/4/234/3760/1 16xlarge=64/256/1/737/1880/1
    24xlarge=96/384/4/737/3760/1 48xlarge=192/768/8/737/7520/1
g6e l40s 45776: xlarge=4/32/1/58/250/0 2xlarge=8/64/1/58/450/0 4xlarge=16/128/1/234/600/0
    8xlarge=32/256/1/234/900/1 12xlarge=48/384/4/292/3800/1 16xlarge=64/512/1/737/1900/1
    24xlarge=96/768/4/492/3800/2 48xlarge=192/1536/8/492/7600/4
gr6 l4 22888: 4xlarge=16/128/1/234/600/0 8xlarge=32/256/1/234/900/1
p3 v100 16384: 2xlarge=8/61/1/58/0/0 8xlarge=32/244/4/234/0/0 16xlarge=64/488/8/234/0/0
p3dn v100 32768: 24xlarge=96/768/8/737/1800/1
p4d a100 40960: 24xlarge=96/1152/8/737/8000/4
p4de a100 81920: 24xlarge=96/1152/8/737/8000/4
p5 h100 81920: 4xlarge=16/256/1/118/3800/1 48xlarge=192/2048/8/100/30400/32
p5e h200 144384: 48xlarge=192/2048/8/100/30400/32
p5en h200 144384: 48xlarge=192/2048/8/198/30400/16
p6-b200 b200 183359: 48xlarge=192/2048/8/198/30400/8
"""


class InstanceType(NamedTuple):
    family: str
    size: str
    gpu_name: str
    gpu_mib: int
    cpus: int
    gib: int
    gpus: int
    most_pods: int
    local_gb: int
    efas: int

    @property
    def name(self) -> str:
        return f"{self.family}.{self.size}"

    @property
    def capacity(self) -> dict[str, int]:
        """With the memory as Karpenter estimates it."""
        memory = int(self.gib * 1024 * (1 - ASSUMED_OVERHEAD)) * MIB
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


TYPES = {
    f"{family}.{size}": InstanceType(family, size, gpu, int(mib), *map(int, figures.split("/")))
    for family, gpu, mib, sizes in re.findall(r"(\S+) (\S+) (\d+):((?:\s+\S+=\S+)+)", _TABLE)
    for size, figures in re.findall(r"(\S+)=(\S+)", sizes)
}


def has_no_gpu(name: str) -> bool:
    """Return whether an instance type, family or category is known to have no GPU."""
    return bool(re.fullmatch(r"[cdimrtxz](\d[a-z-]*(\.[\w-]+)?)?", name))
