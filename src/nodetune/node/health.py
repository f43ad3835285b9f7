"""Asks the kubelet how it is."""

from __future__ import annotations

import socket

from nodetune.errors import NodetuneError
from nodetune.node import commands


def kubelet_error(unit: str, address: str, port: int) -> str | None:
    try:
        if not port:  # its health endpoint is switched off
            commands.run(["systemctl", "is-active", unit], 30)
            return None
        with socket.create_connection((address, port), timeout=10) as connection:
            connection.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
            status = connection.recv(4096).decode(errors="replace").partition("\r")[0]
    except (OSError, NodetuneError) as error:
        return str(error)
    return None if " 200 " in status else status or "no answer"
