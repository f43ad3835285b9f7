import socket
import threading

import pytest

from nodetune.node.kubelet.health import kubelet_error


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", None),
        (b"HTTP/1.1 500 Internal Server Error\r\n\r\n", "HTTP 500 Internal Server Error"),
        (b"not 200 HTTP", "not 200 HTTP"),
        (b"", "Remote end closed connection without response"),
    ],
)
def test_only_an_http_200_is_healthy(answer, error):
    def respond():
        with server.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=respond).start()
        assert kubelet_error("kubelet", *server.getsockname()) == error
