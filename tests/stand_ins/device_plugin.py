"""A stand-in for NVIDIA's device plugin, which runs in the lab against the real kubelet.

It speaks k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1 over gRPC. Like the real one with CDI, it
puts nothing in a container's environment. Its messages are all shorter than 128 bytes.
Its arguments are the NUMA nodes of its GPUs. Without any, it has two GPUs and reports no topology.
"""

import contextlib
import io
import os
import select
import socket
import struct
import sys
import time
import zipfile
from pathlib import Path

import h2.config
import h2.connection
import h2.events

FOLDER = "/var/lib/kubelet/device-plugins"
ENDPOINT = "stand-in.sock"


def zipapp(program=__file__):
    """This stand-in or another, with its libraries, for a node that has only Python."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.write(program, "__main__.py")
        for package in ("tests", "tests/stand_ins"):
            archive.writestr(f"{package}/__init__.py", "")
        for path in Path(__file__).parent.glob("*.py"):
            archive.write(path, f"tests/stand_ins/{path.name}")
        for name in ("h2", "hpack", "hyperframe"):
            folder = Path(__import__(name).__file__).parent
            for path in folder.rglob("*.py"):
                archive.write(path, path.relative_to(folder.parent))
    return buffer.getvalue()


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def device(index, node):
    topology = field(3, field(1, bytes([1 << 3, int(node)]))) if node else b""
    return field(1, b"GPU-%d" % index) + field(2, b"Healthy") + topology


def framed(message):
    return struct.pack(">BI", 0, len(message)) + message


def connection(client_side):
    # grpc-go sends the socket's path as the authority, which h2 would refuse.
    config = h2.config.H2Configuration(client_side, "utf-8", validate_inbound_headers=False)
    made = h2.connection.H2Connection(config)
    made.initiate_connection()
    return made


def register():
    http = connection(client_side=True)
    path = "/v1beta1.Registration/Register"
    start = [(":method", "POST"), (":scheme", "http"), (":path", path), (":authority", "localhost")]
    http.send_headers(1, [*start, ("content-type", "application/grpc"), ("te", "trailers")])
    request = field(1, b"v1beta1") + field(2, ENDPOINT.encode()) + field(3, b"nvidia.com/gpu")
    http.send_data(1, framed(request), end_stream=True)
    kubelet = socket.socket(socket.AF_UNIX)
    kubelet.connect(f"{FOLDER}/kubelet.sock")
    kubelet.sendall(http.data_to_send())
    return kubelet


def answer(http, stream, method):
    http.send_headers(stream, [(":status", "200"), ("content-type", "application/grpc")])
    if method == "ListAndWatch":
        nodes = sys.argv[1:] or [None, None]
        http.send_data(stream, framed(b"".join(field(1, device(*gpu)) for gpu in enumerate(nodes))))
        return
    http.send_data(stream, framed(field(1, b"") if method == "Allocate" else b""))
    http.send_headers(stream, [("grpc-status", "0")], end_stream=True)


def serve():
    """Returns when the kubelet goes away."""
    Path(FOLDER, ENDPOINT).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{FOLDER}/{ENDPOINT}")
        listener.listen()
        listener.settimeout(30)
        with register(), listener.accept()[0] as kubelet:
            http, methods = connection(client_side=False), {}
            while os.path.exists(f"{FOLDER}/{ENDPOINT}"):
                kubelet.sendall(http.data_to_send())
                if not select.select([kubelet], [], [], 1)[0]:
                    continue
                if not (data := kubelet.recv(1 << 16)):
                    return
                for event in http.receive_data(data):
                    if isinstance(event, h2.events.RequestReceived):
                        methods[event.stream_id] = dict(event.headers)[":path"].rpartition("/")[2]
                    elif isinstance(event, h2.events.StreamEnded):
                        answer(http, event.stream_id, methods.pop(event.stream_id))


if __name__ == "__main__":
    while True:
        with contextlib.suppress(OSError):
            serve()
        time.sleep(1)
