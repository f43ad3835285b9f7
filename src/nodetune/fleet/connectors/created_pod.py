"""A privileged pod of this run's, from its POST until it is known to be gone.

Each is removed, or else named when the process ends.
"""

import atexit
import contextlib
import sys
import threading
from concurrent.futures import Future, wait

import tenacity

from nodetune.fleet.connectors import api
from nodetune.kube import retry
from nodetune.kube.resources import PODS, Raw
from nodetune.model.errors import NodetuneError

# How long a removal waits for a POST under way, and then how long it tries to delete the pod.
REMOVAL_S = 20

_may_remain: set["CreatedPod"] = set()


class CreatedPod:
    def __init__(self, namespace: str, name: str) -> None:
        self.namespace, self.name = namespace, name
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

    def create(self, manifest: Raw) -> None:
        """Send the POST. It goes on in a thread if a signal or a timeout interrupts the caller."""
        post: Future[None] = Future()
        self._posts.append(post)
        _may_remain.add(self)
        threading.Thread(target=self._post, args=[manifest, post], daemon=True).start()
        post.result()

    def read(self) -> Raw | None:
        """Return the pod, or None where it does not exist."""
        with api.explaining(self.namespace):
            pod = api.client().find(PODS, self.name, self.namespace)
        if pod is None or self._uid not in ("", pod["metadata"]["uid"]):
            return None
        self._uid = pod["metadata"]["uid"]
        return pod

    def try_to_remove(self) -> bool:
        """Send one DELETE, and return whether the pod is gone."""
        with contextlib.suppress(OSError, NodetuneError):
            self._delete()
        return self not in _may_remain

    def remove(self) -> str | None:
        """Delete the pod, with retries. Return the problem where it may remain, or else None."""
        wait(self._posts, REMOVAL_S)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OSError),
            wait=retry.BACKOFF,
            stop=tenacity.stop_after_delay(REMOVAL_S),
            reraise=True,
        )
        try:
            retrying(self._delete)
        except (OSError, NodetuneError) as error:
            return f"its privileged pod {self} may remain: {error}"
        return None

    def _post(self, manifest: Raw, post: "Future[None]") -> None:
        try:
            with api.explaining(self.namespace):
                pod = api.client().create(PODS, manifest, self.namespace)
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
        with api.explaining(self.namespace):
            existed = api.removal_client().delete_pod(self.namespace, self.name, self._uid)
        if may_yet_appear and not existed:
            raise ConnectionError("the API server did not answer the request to create it")
        _may_remain.discard(self)


@atexit.register
def _name_remaining() -> None:
    for pod in sorted(_may_remain, key=str):
        removal = f"kubectl delete pod --namespace {pod.namespace} {pod.name}"
        print(f"The privileged pod {pod} may remain; `{removal}` removes it", file=sys.stderr)
