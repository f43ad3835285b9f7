"""A stand-in for NVIDIA's DRA driver, which runs in the lab against the real kubelet.

It speaks k8s.io/kubelet/pkg/apis/pluginregistration/v1 and dra/v1 over gRPC. It cannot ask the API
server about a claim, so it takes each for the monitor's: admin access to both GPUs.
"""

import re
import socketserver
from pathlib import Path

import h2.events

from tests.stand_ins import checkpoints
from tests.stand_ins.device_plugin import connection, field, framed
from tests.stand_ins.gpu_operator import DRA_DEVICES, DRIVER, claim_status

SOCKET = f"/var/lib/kubelet/plugins_registry/{DRIVER}-reg.sock"
CHECKPOINT = Path(f"/var/lib/kubelet/plugins/{DRIVER}/checkpoint.json")
_UID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def reply_to(method, request):
    if method == "GetInfo":
        about = ("DRAPlugin", DRIVER, SOCKET, "v1.DRAPlugin")
        return b"".join(field(number, text.encode()) for number, text in enumerate(about, 1))
    claims, devices = _UID.findall(request), b""
    if method == "NodePrepareResources":
        status = claim_status(*DRA_DEVICES, admin=True)
        CHECKPOINT.parent.mkdir(parents=True, exist_ok=True)
        CHECKPOINT.write_text(checkpoints.prepared({uid.decode(): status for uid in claims}))
        devices = b"".join(field(1, field(2, b"node") + field(3, d.encode())) for d in DRA_DEVICES)
    return b"".join(field(1, field(1, uid) + field(2, devices)) for uid in claims)


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        http, methods, bodies = connection(client_side=False), {}, {}
        self.request.sendall(http.data_to_send())
        while data := self.request.recv(1 << 16):
            for event in http.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    methods[event.stream_id] = dict(event.headers)[":path"].rpartition("/")[2]
                    bodies[event.stream_id] = b""
                elif isinstance(event, h2.events.DataReceived):
                    bodies[event.stream_id] += event.data
                elif isinstance(event, h2.events.StreamEnded):
                    stream = event.stream_id
                    start = [(":status", "200"), ("content-type", "application/grpc")]
                    http.send_headers(stream, start)
                    http.send_data(stream, framed(reply_to(methods[stream], bodies[stream])))
                    http.send_headers(stream, [("grpc-status", "0")], end_stream=True)
            self.request.sendall(http.data_to_send())


if __name__ == "__main__":
    Path(SOCKET).unlink(missing_ok=True)
    socketserver.ThreadingUnixStreamServer(SOCKET, Handler).serve_forever()
