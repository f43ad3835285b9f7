"""A stand-in API server on loopback, for the connector: Nodes, pods and `exec`.

A pod runs as soon as it is created. Its `exec` runs nothing, and says that each command succeeded.
"""

import json
import threading
import uuid
from urllib.parse import parse_qs, urlsplit

from wsproto import events
from wsproto.connection import Connection, ConnectionType

from tests.stand_ins.loopback_api import JsonHandler, StandInLoopbackApi


class StandInPodApi(StandInLoopbackApi):
    """`nodes` has each Node's labels. `before(method, pod_name)` may wait, or return a status.

    Nodes are listed two to a page. Before each, `before` is called with "LIST" and its offset.
    """

    def __init__(self, folder, nodes):
        super().__init__(folder, _Handler)
        self.nodes, self.pods, self.created, self.greeted = nodes, {}, [], []
        self.before = lambda method, name: None
        self.deleting = threading.Event()
        self.streams = set()  # those that are open

    def add_pod(self, name, node, phase, labels):
        metadata = {"name": name, "uid": str(uuid.uuid4()), "labels": labels}
        pod = {"metadata": metadata, "spec": {"nodeName": node}, "status": {"phase": phase}}
        self.pods[name] = pod
        return pod


class _Handler(JsonHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        api, url = self.server, urlsplit(self.path)
        query = {key: value for key, [value, *_] in parse_qs(url.query).items()}
        *_, kind, name = url.path.split("/")
        if name == "exec":
            return self._exec()
        if name == "nodes":
            return self._list_nodes(query)
        if name == "pods":
            node = query["fieldSelector"].removeprefix("spec.nodeName=")
            found = [pod for pod in list(api.pods.values()) if pod["spec"]["nodeName"] == node]
        elif kind == "nodes":
            return self._answer(200, _node(name, api.nodes[name]))
        else:
            return self._answer(200, api.pods[name]) if name in api.pods else self._answer(404)
        items = [item for item in found if _matches(item, query["labelSelector"])]
        return self._answer(200, {"metadata": {}, "items": items})

    def _list_nodes(self, query):
        start, nodes = int(query.get("continue", 0)), list(self.server.nodes.items())
        if status := self.server.before("LIST", start):
            return self._answer(status)
        page = [_node(*pair) for pair in nodes[start : start + 2]]
        items = [node for node in page if _matches(node, query["labelSelector"])]
        metadata = {"continue": str(start + 2)} if nodes[start + 2 :] else {}
        return self._answer(200, {"metadata": metadata, "items": items})

    def do_POST(self):
        api, asked = self.server, self._body()
        name, labels = asked["metadata"]["name"], asked["metadata"]["labels"]
        if status := api.before("POST", name) or (name in api.pods and 409):
            return self._answer(status)
        pod = api.add_pod(name, asked["spec"]["nodeName"], "Running", labels)
        pod["spec"] = asked["spec"]
        api.created.append(pod)
        return self._answer(201, pod)

    def do_DELETE(self):
        api, name = self.server, urlsplit(self.path).path.rpartition("/")[2]
        uid = self._body().get("preconditions", {}).get("uid")
        api.deleting.set()
        if status := api.before("DELETE", name) or (name not in api.pods and 404):
            return self._answer(status)
        if uid not in (None, api.pods[name]["metadata"]["uid"]):
            return self._answer(409)
        return self._answer(200, api.pods.pop(name))

    def _exec(self):
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.end_headers()
        self.close_connection = True
        self.server.streams.add(self)
        try:
            self._relay()
        finally:
            self.server.streams.remove(self)

    def _relay(self):
        socket, received = Connection(ConnectionType.SERVER), b""
        while content := self.connection.recv(1 << 16):
            socket.receive_data(content)
            for event in socket.events():
                received += event.data  # each message begins with its stream's number, 0
            *lines, received = received.split(b"\n")
            for line in lines:
                if answer := self._session_answer(json.loads(line.replace(b"\0", b""))):
                    message = b"\1" + json.dumps(answer).encode() + b"\n"
                    self.wfile.write(socket.send(events.BytesMessage(message)))

    def _session_answer(self, request):
        if isinstance(request, str):  # the relay's program
            return None
        if "pod_uids" in request:
            self.server.greeted.append(request["pod_uids"])
        if "command" in request:
            return {"status": 0, "stdout": "", "stderr": ""}
        return {"instance": "one"}


def _node(name, labels):
    status = {"conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": name, "labels": labels}, "status": status}


def _matches(item, selector):
    """Knows the terms `key` and `key=value`."""
    labels = item["metadata"]["labels"]
    terms = [term.partition("=") for term in selector.split(",")]
    return all(key in labels and (not sign or labels[key] == value) for key, sign, value in terms)
