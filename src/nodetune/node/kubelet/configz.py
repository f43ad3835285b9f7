"""Asks the running kubelet for its configuration."""

from __future__ import annotations

import json
import ssl
from http.client import HTTPException, HTTPSConnection
from typing import Any

from nodetune.node.function import node_function


@node_function()
def read(address: str, port: int) -> dict[str, Any] | None:
    """Return None where it does not answer, or refuses anonymous requests as most do."""
    # Its certificate is usually self-signed, and the request holds no secret.
    unverified = ssl._create_unverified_context()
    connection = HTTPSConnection(address, port, timeout=10, context=unverified)
    try:
        connection.request("GET", "/configz")
        return dict(json.load(connection.getresponse())["kubeletconfig"])
    except (OSError, HTTPException, ValueError, KeyError):
        return None
