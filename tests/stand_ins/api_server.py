"""A stand-in API server, as an HTTP transport: lists, watches, the Lease and evictions."""

import json
import threading
import time

import httpx2


class StandInApiServer(httpx2.BaseTransport):
    """`objects` has each plural's objects. Watches report no changes, and end on time or hang."""

    def __init__(self, **objects):
        lease = {"metadata": {"name": "nodetune-reclaim", "namespace": "nodetune", "uid": "l"}}
        self.objects = {"leases": [lease], **objects}
        self.refusals = {}  # a part of a path, and the statuses that it gets next
        self.events = {}  # a plural, and what its next watch sends
        self.silent, self.closed, self.evicted, self.requests = False, False, [], []

    def handle_request(self, request):
        if self.closed:
            threading.Event().wait()
        self.requests.append(request)
        path, query = request.url.path, request.url.params
        for part, statuses in self.refusals.items():
            if part in path and statuses:
                return httpx2.Response(statuses.pop(0), text="<html>refused</html>")
        *_, owner, last = path.split("/")
        if last == "eviction":
            self.evicted.append(owner)
        if last == "scale":
            return httpx2.Response(200, json={"spec": {"replicas": len(self.objects["pods"])}})
        if request.method != "GET":
            return httpx2.Response(200, content=request.read())
        if "watch" in query:
            return httpx2.Response(200, content=self._watch(last, request))
        if owner == "leases":
            return httpx2.Response(200, json=self.objects["leases"][0])
        terms = [t.split("=") for t in query.get("fieldSelector", "").split(",") if "!" not in t]
        items = [
            found
            for found in self.objects.get(last, [])
            if all(_field(found, term[0]) == term[1] for term in terms if term[0])
        ]
        return httpx2.Response(200, json={"metadata": {"resourceVersion": "1"}, "items": items})

    def _watch(self, plural, request):
        if self.silent:
            time.sleep(request.extensions["timeout"]["read"])
            raise httpx2.ReadTimeout("timed out")
        for kind, found in self.events.pop(plural, []):
            yield json.dumps({"type": kind, "object": found}, ensure_ascii=False).encode() + b"\n"
        time.sleep(float(request.url.params["timeoutSeconds"]))


def _field(found, path):
    part, name = path.split(".")
    return found.get(part, {}).get(name)
