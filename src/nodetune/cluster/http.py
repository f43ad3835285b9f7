"""The cluster process's HTTP server, with TLS and a bearer token or client certificates."""

import asyncio
import hmac
import ipaddress
import logging
import ssl
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from nodetune.kube.tokens import read_token
from nodetune.model.errors import InputError, NodetuneError

# Takes the body of a POST or the query of a GET, and the path's variables by name. It returns
# text or JSON data, or raises one of aiohttp's HTTP errors. Any other exception is a logged 500.
Route = Callable[..., object]
_MAX_BODY_BYTES, _THREADS = 8 << 20, 64

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerConfig:
    address: str
    port: int
    token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    client_cas: tuple[str, ...] = ()  # in PEM
    client_names: frozenset[str] = frozenset()

    def validate(self) -> None:
        """Refuse unusable files, and an address beyond loopback without TLS and authentication."""
        try:
            loopback = ipaddress.ip_address(self.address).is_loopback
        except ValueError:
            raise InputError(f"--address {self.address} is not an IP address") from None
        if (self.client_cas or self.tls_cert or self.tls_key or not loopback) and not self.tls():
            raise InputError("this needs --tls-cert and --tls-key")
        if not (loopback or self.token_file or self.client_cas):
            hint = "also give --token-file or --client-ca"
            raise InputError(f"{self.address} is not loopback", hint)
        if self.token_file:
            read_token(self.token_file)

    def authenticates(self, request: web.Request) -> bool:
        names = (request.get_extra_info("peercert") or {}).get("subject", ())
        if dict(pair for part in names for pair in part).get("commonName") in self.client_names:
            return True
        if not self.token_file:
            return not self.client_cas
        given = request.headers.get("Authorization", "").encode(errors="replace")
        return hmac.compare_digest(given, f"Bearer {read_token(self.token_file)}".encode())

    def tls(self) -> ssl.SSLContext | None:
        if not (self.tls_cert and self.tls_key):
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key)
            for authority in self.client_cas:
                context.load_verify_locations(cadata=authority)
                context.verify_mode = ssl.CERT_OPTIONAL
        except (OSError, ValueError, TypeError) as error:
            cause = f"cannot use {self.tls_cert}, its key or the client CA: {error}"
            raise InputError(cause) from None
        # Certificates are renewed in place, so each connection loads them again.
        context.sni_callback = lambda connection, *_: setattr(connection, "context", self.tls())
        return context


def start(config: ServerConfig, routes: Mapping[str, Route]) -> None:
    """Serve in the background. A route's key is a method and a path, such as `GET /a/{name}`."""

    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if not config.authenticates(request):
                raise web.HTTPUnauthorized(text="give the bearer token, or a client certificate")
            return await handler(request)
        except NodetuneError as error:
            log.warning("%s", error)
            raise web.HTTPServiceUnavailable(text="see the log of nodetune cluster serve") from None

    config.validate()
    app = web.Application(middlewares=[authenticate], client_max_size=_MAX_BODY_BYTES)
    for key, route in routes.items():
        method, path = key.split()
        app.router.add_route(method, path, partial(_call, route))
    runner = web.AppRunner(app, access_log=None, keepalive_timeout=120)
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    loop.run_until_complete(runner.setup())
    site = web.TCPSite(runner, config.address, config.port, ssl_context=config.tls())
    try:
        loop.run_until_complete(site.start())
    except OSError as error:
        place = f"{config.address} port {config.port}"
        raise NodetuneError(f"cannot listen on {place}: {error.strerror}") from None
    threading.Thread(target=loop.run_forever, daemon=True).start()


async def _call(route: Route, request: web.Request) -> web.Response:
    given = await request.read() if request.method == "POST" else request.query
    # On a thread, since a route may wait for the API server.
    answer = await asyncio.to_thread(route, given, **request.match_info)
    if isinstance(answer, str):
        return web.Response(text=answer, content_type="text/plain; version=0.0.4")
    return web.json_response(answer)
