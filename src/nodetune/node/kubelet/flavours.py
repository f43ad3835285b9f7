"""Kubelet flavours. To add one, subclass `Flavour` in a file here and list it in `FLAVOURS`."""

from nodetune.model import paths
from nodetune.model.snapshot import Snapshot
from nodetune.node.kubelet import aks, gke, kubeadm, kubespray, nodeadm, rancher
from nodetune.node.kubelet.flavour import Flavour
from nodetune.node.linux.collecting import add_links
from nodetune.node.linux.reads import Reads
from nodetune.node.linux.service import Service
from nodetune.node.linux.tree import Tree

FLAVOURS = (
    rancher.K3s("k3s-agent.service"),
    rancher.K3s("k3s.service"),
    rancher.Rke2("rke2-agent.service"),
    rancher.Rke2("rke2-server.service"),
    nodeadm.Nodeadm(),
    aks.Aks(),
    gke.Gke(),
    kubespray.Kubespray(),
    kubeadm.Kubeadm(),  # last, since it matches any node
)
UNITS = sorted({flavour.unit for flavour in FLAVOURS})
EMBEDDED_RUNTIMES = sorted({f.embedded_runtime for f in FLAVOURS if f.embedded_runtime})
READS = Reads.union([Reads(services=UNITS), *(flavour.reads for flavour in FLAVOURS)])


def detect(snapshot: Snapshot) -> Flavour:
    """Return the node's flavour: the first that is running, or else the first that is enabled."""
    found = [flavour for flavour in FLAVOURS if flavour.detect(snapshot)]
    running = (f for f in found if paths.invocation_link(f.unit) in snapshot.links)
    chosen = next(running, found[0])
    if Service.read(snapshot, chosen.unit) is None:
        # An image may leave it to the first boot to enable its only unit.
        installed = [flavour for flavour in FLAVOURS if Service.read(snapshot, flavour.unit)]
        chosen = installed[0] if len(installed) == 1 else chosen
    return chosen.located(snapshot)


def collect(snapshot: Snapshot, tree: Tree) -> Flavour:
    """Add the kubelet's unit, configuration and checkpoints, and return the node's flavour."""
    READS.add_to(snapshot, tree)
    add_links(snapshot, tree, *map(paths.invocation_link, UNITS))
    flavour = detect(snapshot)
    if service := Service.read(snapshot, flavour.unit):
        flavour.collect(snapshot, tree, service)
    return flavour.located(snapshot)
