"""Checks the kubelet's health."""

from __future__ import annotations

from nodetune.model.errors import NodetuneError
from nodetune.node.linux import commands
from nodetune.node.linux.http_client import LocalServer


def kubelet_error(unit: str, address: str, port: int) -> str | None:
    """Return why the kubelet is unhealthy, or None."""
    try:
        if not port:  # its health endpoint is switched off
            commands.run(["systemctl", "is-active", unit], 30)
            return None
        response = LocalServer(address, port).get("/healthz")
    except NodetuneError as error:
        return str(error)
    return None if response.status == 200 else f"HTTP {response.status} {response.reason}"
