"""A stand-in for a GPU server's /sys and /proc, in the kernel's layout and formats."""

import fnmatch
import io
import posixpath
import struct
import tarfile

from nodetune.node.datapath.details import collect_details
from nodetune.node.linux.tree import Tree

CPU, PCI, RDMA = "/sys/devices/system/cpu", "/sys/bus/pci/devices", "/sys/class/infiniband"
H100, MI300X = (
    ("0x030200", "0x10de", "0x2330", "nvidia"),
    ("0x120000", "0x1002", "0x74a1", "amdgpu"),
)
CONNECTX, BRIDGE = (
    ("0x020700", "0x15b3", "0x1021", "mlx5_core"),
    ("0x060400", "0x1000", "0xc030", ""),
)
NVSWITCH = ("0x068000", "0x10de", "0x22a3", "nvidia-nvswitch")
OPEN_DRIVER = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  570.86.15  Release Build\n"
CLOSED_DRIVER = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15  Thu Jan 23 2025\n"


def config_space(acs_control):
    """With AER as its first extended capability, and ACS as its second."""
    space = bytearray(4096)
    struct.pack_into("<I", space, 0x100, 0x0001 | 2 << 16 | 0x148 << 20)
    struct.pack_into("<IHH", space, 0x148, 0x000D | 1 << 16, 0x005F, acs_control)
    return bytes(space)


class StandInServer(Tree):
    """Two sockets. Each GPU shares a PCIe switch with an InfiniBand card."""

    def __init__(self, cores=8, gpus=4, gpu=H100, memory_gib=1008, product="GS-8", serial=0):
        self.files, self.links, self._folders = {}, {}, None
        self.gpus, self.nics, self.gpu_ports = [], [], []
        self._add_cpus(cores)
        for index in range(gpus):
            self._add_switch(index, 2 * index // gpus, gpu)
        self.files |= {
            "/proc/meminfo": f"MemTotal:       {(memory_gib << 20) - 4 * (serial % 997)} kB\n",
            "/proc/uptime": "864000.00 100.00\n",
            "/proc/cmdline": f"BOOT_IMAGE=/vmlinuz root=UUID={serial:08x}-1f2e-4c5d-8a9b-0123 "
            f"ro iommu=pt ip=10.0.{serial // 250}.{serial % 250}::10.0.0.1 asset=A{serial} "
            f"join_token=s3cret{serial}\n",
            "/proc/sys/kernel/osrelease": "6.8.0-51-generic\n",
            "/proc/driver/nvidia/version": OPEN_DRIVER if gpu is H100 else "",
            "/sys/class/dmi/id/product_name": f"{product}\n",
            "/sys/class/dmi/id/product_serial": f"S{serial}\n",
            "/sys/class/dmi/id/bios_version": "2.4\n",
            "/var/lib/kubelet/config.yaml": f"cpuManagerPolicy: static\nproviderID: x://{serial}\n",
        }

    def set(self, path, text):
        self.files[self.resolve(path)], self._folders = text, None
        return self

    def replace(self, path, old, new):
        assert old in self.files[self.resolve(path)]
        return self.set(path, self.files[self.resolve(path)].replace(old, new))

    def remove(self, *patterns):
        for held in (self.files, self.links):
            for path in {path for pattern in patterns for path in fnmatch.filter(held, pattern)}:
                del held[path]
        self._folders = None
        return self

    def add_device(self, parent, address, kind, node, acs=None):
        folder = f"{parent}/{address}"
        self.links[f"{PCI}/{address}"] = posixpath.relpath(folder, PCI)
        values = dict(zip(("class", "vendor", "device"), kind, strict=False)) | {"numa_node": node}
        for when in ("current", "max"):
            values |= {f"{when}_link_width": 16, f"{when}_link_speed": "32.0 GT/s PCIe"}
        values["iommu_group/type"] = "identity"
        self.files |= {f"{folder}/{name}": f"{value}\n" for name, value in values.items()}
        if kind[3]:
            self.links[f"{folder}/driver"] = f"/sys/bus/pci/drivers/{kind[3]}"
        if acs is not None:
            self.files[f"{folder}/config"] = config_space(acs)
        self._folders = None
        return folder

    def add_rdma(self, parent, address, name, node):
        folder = f"{self.add_device(parent, address, CONNECTX, node)}/infiniband/{name}"
        self.links[f"{RDMA}/{name}"] = posixpath.relpath(folder, RDMA)
        self.links[f"{folder}/device"] = f"../../../{address}"
        values = {
            "node_type": "1: CA",
            "fw_ver": "28.39.1002",
            "board_id": "MT_0000000838",
            "ports/1/state": "4: ACTIVE",
            "ports/1/phys_state": "5: LinkUp",
            "ports/1/rate": "400 Gb/sec (4X NDR)",
            "ports/1/link_layer": "InfiniBand",
            "ports/1/counters/symbol_error": 0,
            "ports/1/counters/link_downed": 0,
        }
        self.files |= {f"{folder}/{key}": f"{value}\n" for key, value in values.items()}
        return self

    def take_down(self, name, physical="2: Polling"):
        self.set(f"{RDMA}/{name}/ports/1/state", "1: DOWN\n")
        return self.set(f"{RDMA}/{name}/ports/1/phys_state", f"{physical}\n")

    def details(self, **facts):
        snapshot = collect_details(self)
        snapshot.facts |= facts
        return snapshot

    def as_tar(self):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as tar:
            for path in [*self.files, *self.links]:
                member, content = tarfile.TarInfo(path[1:]), self._read(path) or b""
                member.size = len(content)
                if path in self.links:
                    member.type, member.linkname = tarfile.SYMTYPE, self.links[path]
                tar.addfile(member, io.BytesIO(content))
        return buffer.getvalue()

    def _add_cpus(self, cores):
        self.files[f"{CPU}/online"] = f"0-{2 * cores - 1}\n"
        for cpu in range(2 * cores):
            core = cpu % cores
            self.files |= {
                f"{CPU}/cpu{cpu}/topology/thread_siblings_list": f"{core},{core + cores}\n",
                f"{CPU}/cpu{cpu}/topology/physical_package_id": f"{2 * core // cores}\n",
                f"{CPU}/cpufreq/policy{cpu}/scaling_governor": "performance\n",
            }
        for node in (0, 1):
            cpus = (cpu for cpu in range(2 * cores) if 2 * (cpu % cores) // cores == node)
            self.files[f"/sys/devices/system/node/node{node}/cpulist"] = ",".join(map(str, cpus))
        self.files["/proc/cpuinfo"] = "".join(
            f"processor\t: {cpu}\nmodel name\t: Xeon {cores}\nmicrocode\t: 0x2b0005c0\n"
            "flags\t\t: fpu sse2 avx2\n\n"
            for cpu in range(2 * cores)
        )

    def _add_switch(self, index, node, gpu):
        def address(offset, slot=0):
            return f"0000:{16 * (index + 1) + offset:02x}:{slot:02x}.0"

        # Linux turns ACS on at each root port that has it, once there is an IOMMU.
        root = self.add_device(f"/sys/devices/pci{address(0)[:7]}", address(0), BRIDGE, node, 0x1D)
        upstream = self.add_device(root, address(1), BRIDGE, node)
        ports = [self.add_device(upstream, address(2, slot), BRIDGE, node, 0) for slot in (0, 1)]
        self.add_device(ports[0], address(3), gpu, node)
        self.add_rdma(ports[1], address(4), f"mlx5_{index}", node)
        self.gpus.append(address(3))
        self.nics.append(address(4))
        self.gpu_ports.append(address(2))

    def _read(self, resolved):
        content = self.files.get(resolved)
        return content.encode() if isinstance(content, str) else content

    def _link(self, resolved):
        return self.links.get(resolved)

    def _names(self, resolved):
        if self._folders is None:
            self._folders = {}
            for path in [*self.files, *self.links]:
                while path != "/":
                    path, name = posixpath.split(path)
                    self._folders.setdefault(path, set()).add(name)
        return list(self._folders.get(resolved, ()))
