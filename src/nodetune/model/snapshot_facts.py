"""What a snapshot says beyond its files. A key is absent where it was not, or cannot be, read."""

from __future__ import annotations

from typing import Any, TypedDict


class ContainerLimits(TypedDict):
    """What a container has of what GPU libraries need."""

    memlock: int | None  # in bytes; None is unlimited
    ipc_lock: bool
    shm_bytes: int
    shm_used: bool
    rdma: bool
    gpus: int


class GpuContainer(ContainerLimits):
    name: str


class SnapshotFacts(TypedDict, total=False):
    # Of a node or an image: `snapshots.collect`.
    root: bool  # whether the reader may change it
    program_digest: str | None
    digests: dict[str, str]  # of secrets, by path
    work: dict[str, Any]  # a `Work`
    boot: dict[str, Any]  # a `BootPath`
    kubelet_command: list[str]
    kubelet_version: str
    dra_cpu_driver: str  # its socket
    runtime_releases: dict[str, str | None]
    allowed_cpus: dict[str, list[str]]  # by unit: its CPUs, and the file that sets them
    container_cgroups: list[str]
    units_of_runtimes: list[str]

    # Of a running node: `snapshots.live` and `snapshots.preflight_facts`.
    processor: str
    boot_mount: list[str] | None  # its device and its file system
    managed_irqs: list[int]
    nri: str  # by containerd's own account: "on", "off", "absent" or "broken"
    legacy_gpu_hook: list[str]  # the containers that have their GPUs from it
    host_load: dict[str, dict[str, float]]  # CPUs, by when it was measured and by user
    free_bytes: dict[str, int | None]  # None is read-only
    read_only_settings: list[str]
    sysctls_in_no_module: list[str]
    has_modprobe: bool

    # Of an image: `apply.mounted_image`.
    image: bool
    identity_of_root: list[str | int]
    lacks: list[str]  # programs
    has_machine_id: bool
    history: list[str]  # the recorder's files
    kernels: list[str]  # releases
    grub_kernels: list[str]  # files
    containerd_traits: list[str]
    credentials: list[str]
    other_secrets: list[str]
    host_keys: list[str]
    replaces_host_keys: bool
    unsearched: list[str]

    # Of the data path: `datapath.details` and `datapath.live_details`.
    live: bool
    cpuinfo: dict[str, list[str]]
    acs: dict[str, int | None]  # each bridge's control register
    dma_buf_options: list[str]
    fabric_manager: bool
    gpu_containers: list[GpuContainer]
