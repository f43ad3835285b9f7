"""Asks a server on the node itself, such as the kubelet or the GPU sampler.

No proxy from the environment is used and no redirect is followed, so a token goes nowhere else.
"""

from __future__ import annotations

import contextlib
import json
import ssl
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, NamedTuple

from nodetune.model.errors import NodetuneError


class HttpResponse(NamedTuple):
    status: int
    reason: str
    body: bytes


class LocalServer(NamedTuple):
    address: str
    port: int
    tls: bool = False
    token: str = ""
    timeout_s: float = 10

    def get(self, path: str) -> HttpResponse:
        """Return its response, whatever the status. Raise NodetuneError if it gives none."""
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        try:
            with contextlib.closing(self._connection()) as connection:
                connection.request("GET", path, headers=headers)
                response = connection.getresponse()
                return HttpResponse(response.status, response.reason, response.read())
        except (OSError, HTTPException, ValueError) as error:
            raise NodetuneError(str(error)) from None

    def get_json(self, path: str) -> dict[str, Any] | None:
        """Return None unless it answers with a JSON object."""
        try:
            response = self.get(path)
            document = json.loads(response.body)
        except (NodetuneError, ValueError):
            return None
        return document if response.status == 200 and isinstance(document, dict) else None

    def _connection(self) -> HTTPConnection:
        if not self.tls:
            return HTTPConnection(self.address, self.port, timeout=self.timeout_s)
        # The request does not leave the node, which need not have the certificate's CA.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return HTTPSConnection(self.address, self.port, timeout=self.timeout_s, context=context)
