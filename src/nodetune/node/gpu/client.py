"""Asks the node's own GPU sampler for its history."""

from __future__ import annotations

import http.client
import json
import ssl
from typing import Any

from nodetune.model.profile import Profile
from nodetune.node.metrics import serving


def served_samples(
    profile: Profile, seconds: int, root: str = "", timeout_s: float = 30
) -> dict[str, Any] | None:
    """Return the report of the last `seconds`, or None if the sampler does not answer."""
    if not (profile.gpu.sampler and profile.gpu.port):
        return None
    server = profile.metrics.address, profile.gpu.port
    connection = http.client.HTTPConnection(*server, timeout=timeout_s)
    if serving.tls_files(profile.metrics, root):
        # The request does not leave the node, which need not have its certificate's CA.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(*server, timeout=timeout_s, context=context)
    try:
        headers = {"Authorization": f"Bearer {serving.token(profile.metrics)}"}
        connection.request("GET", f"/samples?seconds={seconds}", headers=headers)
        return dict(json.load(connection.getresponse()))
    except (OSError, ValueError, http.client.HTTPException):
        return None
    finally:
        connection.close()
