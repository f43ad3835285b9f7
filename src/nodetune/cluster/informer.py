"""Keeps one kind of object in memory, and knows when its copy can no longer be trusted."""

import itertools
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import httpx2
from lightkube import ApiError

from nodetune.cluster.objects import MALFORMED, Raw
from nodetune.kube import client, retry
from nodetune.model.errors import NodetuneError

Item = TypeVar("Item")
# A dead watch looks like a quiet one, so the server is asked to end each after this long.
WATCH_S, GRACE_S = 20, 5
_FIRST_WATCH_S, _ABSENT_RETRY_S = 2, 60
# An API server that is starting refuses for a moment what it will allow.
_REFUSALS, _REFUSED_ATTEMPTS = (401, client.FORBIDDEN, client.GONE), 4

log = logging.getLogger(__name__)


class Informer(Generic[Item]):
    """Lists and watches a collection. Keys are UIDs, or names if it has no namespace.

    Args:
        paths: The collection's path in each API version, of which the first served is used.
        read: Parses an object.
        unreadable: Gives what stands in for an object that `read` refuses.
        optional: Take the collection for empty while it is not served or not permitted.
    """

    def __init__(
        self,
        http: httpx2.Client,
        paths: Sequence[str],
        read: Callable[[Raw], Item],
        *,
        fields: str = "",
        unreadable: Callable[[Raw], Item] | None = None,
        optional: bool = False,
    ) -> None:
        self._http, self._paths, self._fields = http, paths, fields
        self._read, self._unreadable, self._optional = read, unreadable, optional
        self._path, self._version, self._absent = paths[0], "", False
        self._fresh_until_s = -math.inf
        self._logged: set[str] = set()
        self.name = paths[0].rpartition("/")[2]
        self.items: dict[str, Item] = {}
        self.on_change: Callable[[Item | None, Item | None], None] = lambda old, new: None

    @property
    def fresh(self) -> bool:
        return self._absent or time.monotonic() < self._fresh_until_s

    def all(self) -> list[Item]:
        return list(self.items.values())

    def start(self) -> None:
        """List once, so that a missing permission stops the process, then watch on a thread."""
        patiently(f"list {self.name}", self._list)
        self._heard()
        threading.Thread(target=self._follow, daemon=True).start()

    def fetch(self, fields: str = "") -> list[Item]:
        """Return the objects as the API server has them now. An unreadable one is an error."""
        with client.asking(f"list {self.name}"):
            try:
                return [self._read(raw) for page in self._pages(fields) for raw in page["items"]]
            except MALFORMED as error:
                raise NodetuneError(f"cannot read one of the {self.name}: {error}") from None

    def _follow(self) -> None:
        failures = 0
        while True:
            try:
                if self._absent:
                    time.sleep(_ABSENT_RETRY_S)
                if failures or self._absent:
                    self._list()
                if not self._absent:
                    self._watch()
                failures = 0
            except Exception as error:  # listing again repairs the cache, whatever the cause
                self._fresh_until_s = -math.inf
                log.warning("lost the watch on %s: %s", self.name, _cause(error))
                time.sleep(retry.pause_s(failures))
                failures += 1

    def _list(self) -> None:
        for path in self._paths:
            self._path = path
            try:
                present = set[str]()
                for page in self._pages():
                    present.update(map(self._put, page["items"]))
                self._version, self._absent = page["metadata"]["resourceVersion"], False
                break
            except ApiError as error:
                if not (self._optional and error.status.code in (client.FORBIDDEN, client.GONE)):
                    raise
                refusal = error
        else:
            if not self._absent:
                log.info("%s are not seen: %s", self.name, _cause(refusal))
            self._absent = True
        for key in self.items.keys() - present:
            self._drop(key)

    def _pages(self, fields: str = "") -> Iterator[Any]:
        selector = ",".join(filter(None, [self._fields, fields]))
        query = {"limit": "500", **({"fieldSelector": selector} if selector else {})}
        while True:
            page = json.loads(_checked(self._http.get(self._path, params=query)).content)
            yield {**page, "items": page["items"] or []}
            if not (more := page["metadata"].get("continue")):
                return
            query["continue"] = more

    def _watch(self) -> None:
        # After a failure only a working watch makes the cache fresh, so the first one is short.
        seconds, started = WATCH_S if self.fresh else _FIRST_WATCH_S, time.monotonic()
        query: dict[str, Any] = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": seconds,
            **({"fieldSelector": self._fields} if self._fields else {}),
        }
        with self._http.stream("GET", self._path, params=query, timeout=seconds + GRACE_S) as got:
            for event in map(json.loads, _lines(_checked(got))):
                raw = event["object"]
                if event["type"] == "ERROR":
                    raise NodetuneError(raw["message"])
                if event["type"] == "DELETED":
                    self._drop(_key(raw))
                elif event["type"] != "BOOKMARK":
                    self._put(raw)
                self._version = raw["metadata"].get("resourceVersion", self._version)
                self._heard()
        if time.monotonic() - started > seconds / 2:
            self._heard()
        else:  # cut short, which proves nothing
            time.sleep(retry.pause_s(0))

    def _heard(self) -> None:
        self._fresh_until_s = time.monotonic() + WATCH_S + GRACE_S

    def _put(self, raw: Raw) -> str:
        key = _key(raw)
        try:
            new = self._read(raw)
        except (*MALFORMED, NodetuneError) as error:
            if key not in self._logged:
                self._logged.add(key)
                name = "/".join(filter(None, map(raw["metadata"].get, ("namespace", "name"))))
                log.warning("cannot read %s among the %s: %s", name, self.name, _cause(error))
            if not self._unreadable:
                self.items.pop(key, None)
                return key
            new = self._unreadable(raw)
        old, self.items[key] = self.items.get(key), new
        if new != old:
            self.on_change(old, new)
        return key

    def _drop(self, key: str) -> None:
        self._logged.discard(key)
        self.on_change(self.items.pop(key, None), None)


def patiently(to: str, call: Callable[[], Item]) -> Item:
    """Repeat a call at start-up until it succeeds. Only a lasting refusal ends the process."""
    refusals = 0
    for failures in itertools.count():
        try:
            return call()
        except (httpx2.HTTPError, OSError, NodetuneError, *MALFORMED) as error:
            refusals += (
                error.status.code in _REFUSALS
                if isinstance(error, ApiError)
                else isinstance(error, NodetuneError) or "CERTIFICATE_VERIFY_FAILED" in str(error)
            )
            if refusals == _REFUSED_ATTEMPTS:
                raise NodetuneError(f"cannot {to}: {_cause(error)}") from None
            log.warning("cannot %s, and will try again: %s", to, _cause(error))
            time.sleep(retry.pause_s(failures))
    raise AssertionError


def _checked(response: httpx2.Response) -> httpx2.Response:
    if not response.is_success:
        response.read()
        error = ApiError(request=response.request, response=response)
        error.status.code = response.status_code  # a proxy's answer is no Status
        raise error
    return response


def _lines(response: httpx2.Response) -> Iterator[bytes]:
    """Split at newlines alone. `iter_lines` also splits at U+0085, which an annotation may hold."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from filter(None, lines)
    if rest:
        yield rest


def _cause(error: Exception) -> str:
    status = f"status {error.status.code}: " if isinstance(error, ApiError) else ""
    return status + (str(error).partition("\n")[0][:300] or type(error).__name__)


def _key(raw: Raw) -> str:
    metadata = raw["metadata"]
    return str(metadata["uid"] if metadata.get("namespace") else metadata["name"])
