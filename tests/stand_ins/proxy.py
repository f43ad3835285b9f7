"""Stand-ins for what can lie between a client and a server on loopback."""

import contextlib
import select
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def running(server):
    server.daemon_threads, server.handle_error = True, lambda *_: None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def http_server(answer, context=None):
    """Serves `answer(handler)`, which returns the status, the body and any headers, or writes."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if answered := answer(self):
                status, body, *headers = answered
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body.encode() if isinstance(body, str) else body)

        do_PATCH = do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    if context:
        server.socket = context.wrap_socket(server.socket, server_side=True)
    return running(server)


class StandInProxy(socketserver.ThreadingTCPServer):
    """Forwards to one port, whatever it is asked for. It speaks CONNECT and SOCKS5, or nothing.

    A connection that it has while `silent` stays open and never passes a byte again, as when a
    load balancer has dropped its state.
    """

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self._target = self.server_address[1], port
        self.silent, self.connections = False, 0

    def finish_request(self, client, _):
        self.connections += 1
        first = client.recv(1, socket.MSG_PEEK)
        if first == b"C":
            client.recv(1 << 16)
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        elif first == b"\5":
            for reply in (b"\5\0", b"\5\0\0\1" + bytes(6)):
                client.recv(1 << 16)
                client.sendall(reply)
        with socket.create_connection(("127.0.0.1", self._target)) as server:
            while not self.silent:
                for source in select.select([client, server], [], [], 0.05)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    if not self.silent:  # it may have become so during the wait
                        (server if source is client else client).sendall(data)
        while client.recv(1 << 16):
            pass
