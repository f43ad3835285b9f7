"""pyinfra HOST deploys/cluster.py: installs the cluster process with that host's kubectl."""

from pathlib import Path

from pyinfra import host
from pyinfra.api.exceptions import DeployError
from pyinfra.operations import server

from nodetune.cluster.manifests import Installation, render
from nodetune.model.errors import NodetuneError

try:
    asked = dict(host.data.get("nodetune_cluster") or {})
    if not isinstance(asked.get("evict", False), bool) or isinstance(asked.get("serve_args"), str):
        raise TypeError("evict is True or False, and serve_args a list")
    files = {key: Path(asked[key]) for key in ("hpa_ca", "node_ca") if asked.get(key)}
    objects = render(Installation(**asked | files))
except (TypeError, ValueError, NodetuneError) as error:
    raise DeployError(f"the data nodetune_cluster of {host.name}: {error}") from None

server.shell(
    name="nodetune's cluster process",
    commands="kubectl apply --server-side --field-manager=nodetune --filename=-",
    _stdin=objects,
)
