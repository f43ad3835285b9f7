"""Asks the running kubelet for its configuration."""

from __future__ import annotations

from typing import Any

from nodetune.node.function import node_function
from nodetune.node.linux.http_client import LocalServer


@node_function()
def read(address: str, port: int) -> dict[str, Any] | None:
    """Return None where it does not answer, or refuses anonymous requests as most do."""
    document = LocalServer(address, port, tls=True).get_json("/configz")
    return document.get("kubeletconfig") if document else None
