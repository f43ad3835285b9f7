"""The standard streams of a command in a pod, over the API server's WebSocket protocol."""

import base64
import contextlib
import json
import os
from collections.abc import Iterator

import httpcore2
import httpx2
from wsproto import events
from wsproto.connection import Connection, ConnectionType
from wsproto.utilities import ProtocolError

_STDIN, _STDOUT, _STDERR, _STATUS = range(4)
_MESSAGE_BYTES = 1 << 15
_WRITE_S = 60
_LONGEST_COMPLAINT = 1000


class ExecStream:
    """Raises ConnectionError or TimeoutError once it is cut, and HTTPStatusError if refused."""

    def __init__(self, http: httpx2.Client, pod_path: str, command: list[str]) -> None:
        # httpx2's own WebSocket client starts threads, which keep a process from exiting.
        headers = {
            "Connection": "Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Version": "13",
            "Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode(),
            "Sec-WebSocket-Protocol": "v5.channel.k8s.io, v4.channel.k8s.io",
        }
        params = {"command": command, **{name: ["true"] for name in ("stdin", "stdout", "stderr")}}
        request = http.build_request("GET", f"{pod_path}/exec", params=params, headers=headers)
        self._response = http.send(request, stream=True)
        if self._response.status_code != httpx2.codes.SWITCHING_PROTOCOLS:
            self._response.read()
            raise httpx2.HTTPStatusError("no upgrade", request=request, response=self._response)
        self._socket = self._response.extensions["network_stream"]
        self._protocol = Connection(ConnectionType.CLIENT)
        self._message = b""
        self._complaint = ""

    def send(self, content: bytes) -> None:
        for start in range(0, len(content), _MESSAGE_BYTES):
            part = content[start : start + _MESSAGE_BYTES]
            self._write(events.BytesMessage(bytes([_STDIN]) + part))

    def receive(self, timeout_s: float) -> bytes:
        """Return the next part of the standard output."""
        while True:
            for event in self._protocol.events():
                if output := self._handle(event):
                    return output
            with self._as_os_errors():
                self._protocol.receive_data(self._socket.read(1 << 16, timeout_s) or None)

    def close(self) -> None:
        self._response.close()

    def _handle(self, event: events.Event) -> bytes:
        if isinstance(event, events.CloseConnection):
            raise ConnectionError(self._complaint.strip() or "the stream was cut")
        if isinstance(event, events.Ping):
            self._write(event.response())
        if not isinstance(event, events.BytesMessage):
            return b""
        self._message += event.data
        if not (event.message_finished and self._message):
            return b""
        channel, content, self._message = self._message[0], self._message[1:], b""
        if channel == _STDERR:
            said = self._complaint + content.decode(errors="replace")
            self._complaint = said[-_LONGEST_COMPLAINT:]
        elif channel == _STATUS and content:
            said = self._complaint.strip() or json.loads(content).get("message")
            raise ConnectionError(said or "the command ended")
        return content if channel == _STDOUT else b""

    def _write(self, event: events.Event) -> None:
        with self._as_os_errors():
            self._socket.write(self._protocol.send(event), _WRITE_S)

    @contextlib.contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        try:
            yield
        except httpcore2.TimeoutException:
            raise TimeoutError("the stream went silent") from None
        except (httpcore2.NetworkError, ProtocolError) as error:
            raise ConnectionError(str(error) or "the stream was cut") from None
