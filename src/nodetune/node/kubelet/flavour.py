"""What differs between the ways in which a kubelet is installed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from nodetune.model import paths
from nodetune.model.snapshot import Snapshot
from nodetune.node.kubelet import cpu_checkpoint
from nodetune.node.kubelet.documents import collect_drop_ins
from nodetune.node.kubelet.flags import Arguments
from nodetune.node.linux.collecting import add_files, add_links
from nodetune.node.linux.reads import Reads
from nodetune.node.linux.service import Service, flag_pairs
from nodetune.node.linux.tree import Tree

if TYPE_CHECKING:
    from nodetune.node.kubelet.config import Kubelet

KUBELET = "kubelet.service"
DEFAULT_KUBELET_ROOT = "/var/lib/kubelet"


class EmbeddedRuntime(NamedTuple):
    """A containerd that runs in the kubelet's unit, so that nothing can start between the two."""

    config: str
    state: str  # the folder of its socket and its containers
    ctr: tuple[str, ...]  # the command of its client


class Flavour:
    """A kubelet with a unit of its own that reads drop-ins. Subclasses override what differs."""

    name: str
    unit = KUBELET
    program = "kubelet"  # the file name of the program that answers `--version`
    drop_ins = "/etc/kubernetes/kubelet.conf.d"
    # The unit's variable for extra flags, and the files in which we may set it.
    args_variable = "KUBELET_EXTRA_ARGS"
    args_files: tuple[str, ...] = ("/etc/default/kubelet", "/etc/sysconfig/kubelet")
    configured_by_flags = False  # its flags would overrule a drop-in
    join_sets_static_pod_path = False
    defaults: Mapping[str, object] = {}  # settings that it writes only as it starts
    credentials: tuple[str, ...] = ()  # files that it has once it has joined a cluster
    embedded_runtime: EmbeddedRuntime | None = None
    agent_wanted_by = paths.BOOT_TARGET
    apply_unit_ordering: tuple[str, ...] = ()  # lines for nodetune-apply.service
    rewrites_runtime_config = False  # at boot, so that an image's says nothing
    refusal: str | None = None  # why such a node cannot be tuned at all
    reads = Reads()  # beside its unit and the kubelet's own configuration

    def detect(self, snapshot: Snapshot) -> bool:
        """Return whether the node has this flavour, given that it has no earlier one."""
        service = Service.read(snapshot, self.unit)
        return service is not None and self.runs(service)

    def runs(self, service: Service) -> bool:
        """Return whether this unit is laid out in this flavour's way."""
        return service.expands(self.args_variable)

    def located(self, snapshot: Snapshot) -> Flavour:
        """Return this flavour with the folders that the node's configuration gives it."""
        return self

    def collect(self, snapshot: Snapshot, tree: Tree, service: Service) -> None:
        """Add the kubelet's configuration and checkpoints to the snapshot."""
        flags = dict(self.arguments(snapshot, service))
        folder = service.absolute(flags.get("config-dir") or self.drop_ins)
        add_files(snapshot, tree, service.absolute(flags.get("config", "/")))
        add_links(snapshot, tree, folder)
        for path in {folder, self.drop_ins}:
            collect_drop_ins(snapshot, tree, path)
        collect_checkpoints(snapshot, tree, flags)

    def arguments(self, snapshot: Snapshot, service: Service) -> Arguments:
        """Return the flags that the kubelet would start with, in order."""
        configured = flag_pairs(service.command)
        if service.argv == service.command and not service.script:
            return configured
        # A wrapper can add flags that only the running process shows.
        running = flag_pairs(snapshot.facts.get("kubelet_command", []))
        return [*(pair for pair in configured if pair[0] not in dict(running)), *running]

    def argument_files(self, snapshot: Snapshot, service: Service) -> list[str]:
        """Return the files that can hold a flag."""
        return [*service.unit_paths, *service.environment_files, service.script or ""]

    def copied_drop_ins(self, snapshot: Snapshot, service: Service) -> dict[str, str]:
        """Return the source of each file that is copied into the drop-in folder at every start."""
        return {}

    def problems(self, kubelet: Kubelet, in_image: bool) -> list[str]:
        """Return the reasons why our settings could not reach the kubelet."""
        named, folder = kubelet.flags.get("config-dir", ""), kubelet.drop_in_folder
        if folder in kubelet.snapshot.links and not (self.configured_by_flags or named[-1:] == "/"):
            return [
                f"{folder} is a symbolic link, which the kubelet's --config-dir does not follow; "
                f"start it with --config-dir={folder}/"
            ]
        if kubelet.args_file or (named and not self.configured_by_flags):
            return []
        return [
            f"the kubelet has no --config-dir, and takes no {self.args_variable} from "
            f"{' or '.join(self.args_files)}; start it with --config-dir"
        ]


def collect_checkpoints(snapshot: Snapshot, tree: Tree, flags: dict[str, str]) -> None:
    root = kubelet_root(flags)
    add_files(snapshot, tree, f"{root}/{cpu_checkpoint.FILE_NAME}", f"{root}/memory_manager_state")
    # A socket has no text to read. During a rolling update, its name also has the pod's UID.
    if sockets := tree.glob(f"{root}/plugins_registry/dra.cpu-*reg.sock"):
        snapshot.facts["dra_cpu_driver"] = sockets[0]


def kubelet_root(flags: dict[str, str]) -> str:
    return flags.get("root-dir", DEFAULT_KUBELET_ROOT).rstrip("/")
