"""Checks the kubelet's health."""

from __future__ import annotations

import contextlib
from http.client import HTTPConnection, HTTPException

from nodetune.model.errors import NodetuneError
from nodetune.node.linux import commands


def kubelet_error(unit: str, address: str, port: int) -> str | None:
    """Return why the kubelet is unhealthy, or None."""
    try:
        if not port:  # its health endpoint is switched off
            commands.run(["systemctl", "is-active", unit], 30)
            return None
        with contextlib.closing(HTTPConnection(address, port, timeout=10)) as connection:
            connection.request("GET", "/healthz")
            response = connection.getresponse()
    except (OSError, HTTPException, NodetuneError) as error:
        return str(error)
    return None if response.status == 200 else f"HTTP {response.status} {response.reason}"
