"""A privileged pod of this run's, from its POST until it is known to be gone.

Each is removed, or else named when the process ends.
"""

import atexit
import contextlib
import sys
import threading
from concurrent.futures import Future, wait
from typing import Any

from nodetune.fleet.connectors import api
from nodetune.kube.retry import Backoff
from nodetune.model.errors import NodetuneError

# How long a removal waits for a POST under way, and then how long it tries to delete the pod.
REMOVAL_S = 20
_DELETE_S = 10

_may_remain: set["CreatedPod"] = set()


class CreatedPod:
    def __init__(self, namespace: str, name: str) -> None:
        self.namespace, self.name = namespace, name
        self.path = _path(namespace, name)
        self._uid = ""  # once it has been seen
        self._unanswered = False  # whether a POST went without an answer
        self._posts: list[Future[None]] = []

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def may_yet_appear(self) -> bool:
        """Whether a POST could still create it, so that a 404 proves nothing."""
        under_way = any(not post.done() for post in self._posts)
        return not self._uid and (under_way or self._unanswered)

    def create(self, manifest: dict[str, Any]) -> None:
        """Send the POST. It goes on in a thread if a signal or a timeout interrupts the caller."""
        post: Future[None] = Future()
        self._posts.append(post)
        _may_remain.add(self)
        threading.Thread(target=self._post, args=[manifest, post], daemon=True).start()
        post.result()

    def read(self) -> dict[str, Any] | None:
        """Return the pod, or None where it does not exist."""
        pod = api.call("GET", self.path, self.namespace, absent_ok=True)
        if pod is None or self._uid not in ("", pod["metadata"]["uid"]):
            return None
        self._uid = pod["metadata"]["uid"]
        return dict(pod)

    def try_to_remove(self) -> bool:
        """Send one DELETE, and return whether the pod is gone."""
        with contextlib.suppress(OSError, NodetuneError):
            self._delete()
        return self not in _may_remain

    def remove(self) -> str | None:
        """Delete the pod, with retries. Return the problem where it may remain, or else None."""
        wait(self._posts, REMOVAL_S)
        backoff = Backoff(REMOVAL_S)
        while True:
            try:
                self._delete()
                return None
            except (OSError, NodetuneError) as error:
                if isinstance(error, NodetuneError) or not backoff.pause():
                    return f"its privileged pod {self} may remain: {error}"

    def _post(self, manifest: dict[str, Any], post: "Future[None]") -> None:
        try:
            pod = api.call("POST", self.path.rpartition("/")[0], self.namespace, json=manifest)
            self._uid = pod["metadata"]["uid"]
        except Exception as error:
            self._unanswered |= isinstance(error, api.Unanswered)
            if isinstance(error, NodetuneError) and len(self._posts) == 1:
                _may_remain.discard(self)  # it was refused, and a DELETE might be too
            post.set_exception(error)
        else:
            post.set_result(None)

    def _delete(self) -> None:
        if self not in _may_remain:
            return
        # Read first, since a POST can finish while the DELETE is on its way back.
        may_yet_appear = self.may_yet_appear
        existed = delete(self.namespace, self.name, self._uid, _DELETE_S)
        if may_yet_appear and not existed:
            raise ConnectionError("the API server did not answer the request to create it")
        _may_remain.discard(self)


def delete(namespace: str, name: str, uid: str, timeout_s: float) -> bool:
    """Delete a pod at once, and return whether it existed. With a UID, spare any other pod."""
    options: dict[str, Any] = {"gracePeriodSeconds": 0}
    if uid:
        options["preconditions"] = {"uid": uid}
    try:
        path = _path(namespace, name)
        found = api.call("DELETE", path, namespace, absent_ok=True, json=options, timeout=timeout_s)
    except api.Conflict:
        if uid:  # another pod has its name
            return False
        raise
    return found is not None


def _path(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods/{name}"


@atexit.register
def _name_remaining() -> None:
    for pod in sorted(_may_remain, key=str):
        removal = f"kubectl delete pod --namespace {pod.namespace} {pod.name}"
        print(f"The privileged pod {pod} may remain; `{removal}` removes it", file=sys.stderr)
