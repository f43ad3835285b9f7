"""Sends requests to the API server as a kubeconfig says, and outlasts passing failures."""

import contextlib
import ipaddress
import threading
import time
import urllib.request
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from urllib.parse import quote

import httpx2

from nodetune.kube import credentials, retry, tls, tokens
from nodetune.kube.config import Target, User
from nodetune.kube.credentials import Credentials
from nodetune.model.errors import InputError, NodetuneError

_PATIENCE_S, _LONGEST_PAUSE_S = 30, 600


class Transport(httpx2.BaseTransport):
    def __init__(self, target: Target) -> None:
        self._target, self._lock = target, threading.Lock()
        cluster = target.cluster
        self._authority = cluster.authority
        if self._authority and cluster.insecure_skip_tls_verify:
            raise InputError("the kubeconfig has both a CA and insecure-skip-tls-verify")
        self.url = httpx2.URL(
            cluster.server if "://" in cluster.server else f"http://{cluster.server}"
        )
        # Credentials never cross a network in clear text.
        self._signs = tokens.may_travel_to(str(self.url))
        self._proxy = cluster.proxy_url or proxy_of_environment(self.url)
        self._credentials = Credentials(expires_s=0)
        self._pool = self._connect(b"")
        self._paused_until: dict[str, float] = {}  # by an eviction's path, or "" for all requests

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if not _may_be_repeated(request):
            return self._send_when_allowed(request)
        backoff = retry.Backoff(_PATIENCE_S)
        for attempts_left in reversed(range(retry.ATTEMPTS)):
            try:
                response = self._send_when_allowed(request)
                response.read()  # an answer can be cut short too
            except httpx2.TransportError as error:
                if "CERTIFICATE" in str(error) or not (attempts_left and backoff.pause()):
                    raise
                continue
            # A pause that the server asked for has been kept to already.
            failed = _may_pass(response.status_code) and not self._is_paused()
            if not (failed and attempts_left and backoff.pause()):
                break
        return response

    def _send_when_allowed(self, request: httpx2.Request) -> httpx2.Response:
        """Send a request, with new credentials after a 401, and after the server's Retry-After."""
        # An eviction is never sent late, and a budget that refuses one holds up nothing else.
        eviction = request.url.path if request.url.path.endswith("/eviction") else ""
        renewed = False
        for attempts_left in reversed(range(retry.ATTEMPTS)):
            until = max(self._paused_until.get(scope, 0) for scope in ("", eviction))
            wait_s = max(0, until - time.monotonic())
            if wait_s > (0 if eviction else _PATIENCE_S):
                message = f"the API server asked for a pause, which lasts {wait_s:.0f} s more"
                return httpx2.Response(429, json={"code": 429, "message": message})
            if wait_s:
                time.sleep(wait_s)
            used, response = self._send(request)
            if response.status_code == HTTPStatus.UNAUTHORIZED and not renewed:
                again = renewed = self._renew(used)[0][:2] != used[:2]
            elif pause_s := retry_after_s(response.status_code, response.headers):
                self._pause(eviction, pause_s)
                again = not eviction
            else:
                again = False
            if not (again and attempts_left):
                break
            response.close()
        return response

    def close(self) -> None:
        self._pool.close()

    def _send(self, request: httpx2.Request) -> tuple[Credentials, httpx2.Response]:
        used, pool = self._renew()
        headers = [*request.headers.raw, *_impersonation(self._target.user)]
        if used.authorization:
            headers.append((b"Authorization", used.authorization.encode()))
        name = self._target.cluster.tls_server_name
        extensions = {**request.extensions, **({"sni_hostname": name} if name else {})}
        signed = httpx2.Request(
            request.method,
            request.url,
            headers=headers,
            stream=request.stream,
            extensions=extensions,
        )
        return used, pool.handle_request(signed)

    def _renew(
        self, refused: Credentials | None = None
    ) -> tuple[Credentials, httpx2.BaseTransport]:
        """Return credentials that have not expired, and the connections that present them."""
        with self._lock:
            old = self._credentials
            if self._signs and (old is refused or old.expires_s <= time.time()):
                new = credentials.obtain(self._target)
                if new.certificate_and_key != old.certificate_and_key:
                    # The old pool is left open for the watches that still use it.
                    self._pool = self._connect(new.certificate_and_key)
                self._credentials = new
            return self._credentials, self._pool

    def _connect(self, certificate_and_key: bytes) -> httpx2.BaseTransport:
        verify = not self._target.cluster.insecure_skip_tls_verify
        try:
            context = tls.context(self._authority, certificate_and_key, verify)
        except OSError as error:
            raise NodetuneError(f"cannot use the kubeconfig's certificates: {error}") from None
        # Each node that is reached through a pod holds a connection of its own.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20)
        return httpx2.HTTPTransport(verify=context, proxy=self._proxy, limits=limits)

    def _is_paused(self) -> bool:
        return self._paused_until.get("", 0) > time.monotonic()

    def _pause(self, scope: str, seconds: float) -> None:
        with self._lock:
            now = time.monotonic()
            paused = {key: until for key, until in self._paused_until.items() if until > now}
            self._paused_until = {**paused, scope: max(paused.get(scope, 0), now + seconds)}


def _may_be_repeated(request: httpx2.Request) -> bool:
    """Reads and our merge patches do no harm twice. A watch or an exec has a retry of its own."""
    is_stream = "watch" in request.url.params or "Upgrade" in request.headers
    return request.method in ("GET", "PATCH") and not is_stream


def _may_pass(status: int) -> bool:
    return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def retry_after_s(status: int, headers: Mapping[str, str]) -> float:
    """Return the pause that a refusal asks for, in seconds or by a date, or else 0."""
    asked = headers.get("Retry-After", "").strip()
    if not _may_pass(status):
        return 0
    try:
        seconds = (
            float(asked)
            if asked.isdecimal()
            else parsedate_to_datetime(asked).timestamp() - time.time()
        )
    except (ValueError, OverflowError):
        return 0
    return min(max(seconds, 0), _LONGEST_PAUSE_S)


def _impersonation(user: User) -> list[tuple[bytes, bytes]]:
    headers = [
        ("User", user.as_user),
        ("Uid", user.as_uid),
        *(("Group", group) for group in user.as_groups),
        *(
            (f"Extra-{quote(key, safe='')}", value)
            for key, values in user.as_user_extra.items()
            for value in values
        ),
    ]
    return [(f"Impersonate-{name}".encode(), value.encode()) for name, value in headers if value]


def proxy_of_environment(url: httpx2.URL) -> str | None:
    """Apply HTTPS_PROXY and NO_PROXY as Go does: with CIDR ranges, and never for loopback."""
    proxies = urllib.request.getproxies_environment()
    ranges = ["127.0.0.0/8", "::1", *proxies.get("no", "").replace(" ", "").split(",")]
    for listed in ranges:
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(url.host) in ipaddress.ip_network(listed, strict=False):
                return None
    proxies["no"] = ",".join(name.removeprefix("*.") for name in [*ranges, "localhost"])
    bypassed = urllib.request.proxy_bypass_environment(url.netloc.decode(), proxies)  # type: ignore[attr-defined]
    if bypassed or "*" in ranges or not (proxy := proxies.get(url.scheme)):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
