"""Makes a pyinfra inventory of a cluster's Linux workers."""

from collections.abc import Callable
from pathlib import Path

from nodetune.fleet.groups import first
from nodetune.fleet.rollout.cluster import Cluster
from nodetune.model.errors import InputError
from nodetune.model.node_labels import CONTROL_PLANE_LABEL, is_unasked_control_plane


def as_python(
    kubeconfig: Path | None,
    context: str | None,
    selector: str,
    address: str,
    user: str | None,
    say: Callable[[str], None],
) -> str:
    """Return the inventory's text. `address` is the type of a Node's address to connect to."""
    groups: dict[str, list[str]] = {"gpu_nodes": [], "cpu_nodes": []}
    control_plane = []
    for node in Cluster(kubeconfig, context).nodes(selector):
        if node.identity.get("operatingSystem") == "windows":
            continue
        if is_unasked_control_plane(node.labels, selector):
            control_plane.append(node.name)
            continue
        if address not in node.addresses:
            raise InputError(f"the Node {node.name} has no {address}", hint="see --address")
        data = {"ssh_hostname": node.addresses[address], "_sudo": True}
        if user:
            data["ssh_user"] = user
        groups["gpu_nodes" if node.gpus else "cpu_nodes"].append(f"    {(node.name, data)!r},\n")
    if control_plane:
        say(
            f"Left out the control plane: {first(control_plane, most=5)}. "
            f"To list it, pass --selector {CONTROL_PLANE_LABEL}"
        )
    if not any(groups.values()):
        selected = f" with {selector}" if selector else ""
        raise InputError(f"the cluster has no Linux worker{selected}")
    return "\n".join(f"{name} = [\n{''.join(rows)}]" for name, rows in groups.items() if rows)
