"""A small HTTP server for metrics, behind the profile's bearer token, with TLS if it has a key."""

from __future__ import annotations

import contextlib
import hmac
import logging
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl

from nodetune.model.errors import InputError
from nodetune.model.profile import Metrics
from nodetune.node.linux import files
from nodetune.node.metrics.credentials import tls_files, token

Route = Callable[[dict[str, str]], str]  # from the query; InputError means that it is bad
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_CONNECTIONS = 32

log = logging.getLogger(__name__)


class _Tls:
    """Follows the certificate's files, so that a new or renewed one needs no restart."""

    def __init__(self, settings: Metrics, root: str) -> None:
        self._settings, self._root = settings, root
        self._contents: list[str] | None = None
        self._context: ssl.SSLContext | None = None

    def wrap(self, connection: socket.socket) -> socket.socket:
        if (pair := tls_files(self._settings, self._root)) is None:
            self._contents = self._context = None
            return connection
        if (contents := [files.read(path) for path in pair]) != self._contents:
            self._contents = contents
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.minimum_version = ssl.TLSVersion.TLSv1_2
            try:
                context.load_cert_chain(*pair, password="")
                self._context = context
            except OSError as error:  # half-way through a renewal, the last pair still serves
                log.warning("cannot use %s and %s: %s", *pair, error)
        with connection:
            if self._context is None:
                raise ConnectionAbortedError("it must not answer in clear")
            # The handshake is left to the first read, in the connection's own thread.
            return self._context.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )


class _Server(ThreadingHTTPServer):
    """A thread for each connection. At the cap, the oldest connection is closed to make room."""

    request_queue_size = MAX_CONNECTIONS

    def __init__(
        self, address: str, port: int, handler: type[BaseHTTPRequestHandler], tls: _Tls
    ) -> None:
        self._tls = tls
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._connections: list[socket.socket] = []
        self._changed = threading.Condition()
        super().__init__((address, port), handler)

    def server_bind(self) -> None:
        # HTTPServer's own would look our name up in DNS, and can hold up the boot.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = self.socket.accept()
        return self._tls.wrap(connection), address

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._changed:
            if len(self._connections) >= MAX_CONNECTIONS:
                # Refusing the newest instead would let idle connections keep a scrape out.
                with contextlib.suppress(OSError):
                    # SSLSocket's own would drop the TLS state under the thread that uses it.
                    socket.socket.shutdown(self._connections[0], socket.SHUT_RDWR)
                self._changed.wait_for(lambda: len(self._connections) < MAX_CONNECTIONS)
            self._connections.append(request)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        with self._changed:
            self._connections.remove(request)
            super().close_request(request)
            self._changed.notify()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], (ConnectionError, ssl.SSLError)):
            log.exception("a request from %s failed", client_address[0])


def serve(settings: Metrics, port: int, routes: Mapping[str, Route], root: str = "") -> None:
    """Serve the routes in the background. A port that is taken is only logged.

    Routes are called one at a time, so they may keep state between calls.
    """
    if not port:
        return
    route_lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path, _, query = self.path.partition("?")
            if not _authorized(settings, self.headers.get("Authorization", "")):
                return self.send_error(401)
            if path not in routes:
                return self.send_error(404)
            try:
                with route_lock:
                    body = routes[path](dict(parse_qsl(query))).encode()
            except InputError as error:
                return self.send_error(400, explain=str(error))
            except Exception:
                log.exception("%s failed", path)
                return self.send_error(500)
            self.send_response(200)
            self.send_header(
                "Content-Type", _METRICS_TYPE if path == "/metrics" else "application/json"
            )
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            return None

        def log_message(self, format: str, *args: object) -> None:
            """Do not log each request."""

    try:
        server = _Server(settings.address, port, Handler, _Tls(settings, root))
    except OSError as error:
        log.warning("no metrics on %s port %s: %s", settings.address, port, error)
        return
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()


def _authorized(settings: Metrics, header: str) -> bool:
    if settings.token_file is None:
        return True
    due = token(settings)
    return bool(due) and hmac.compare_digest(header.encode(), f"Bearer {due}".encode())
