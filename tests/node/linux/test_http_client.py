"""The node's HTTP client, against stand-in servers on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodetune.node.linux.http_client import LocalServer


def ask(answer, token=""):
    """Returns what the client made of an answer, and the request that the server got."""

    def respond():
        with server.accept()[0] as connection:
            request = connection.recv(4096)
            connection.sendall(answer)
            return request

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        server.settimeout(10)
        request = pool.submit(respond)
        return LocalServer(*server.getsockname(), token=token).get_json("/a"), request.result()


def test_a_token_goes_to_no_proxy_and_follows_no_redirect(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        url = f"http://127.0.0.1:{elsewhere.getsockname()[1]}"
        monkeypatch.setenv("http_proxy", url)
        monkeypatch.setenv("no_proxy", "")
        found, request = ask(f"HTTP/1.0 302 Found\r\nLocation: {url}\r\n\r\n{{}}".encode(), "t")
        assert found is None
        assert b"\r\nAuthorization: Bearer t\r\n" in request
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()


@pytest.mark.parametrize(("body", "found"), [(b'{"a": 1}', {"a": 1}), (b"[1]", None), (b"{", None)])
def test_only_a_json_object_is_an_answer(body, found):
    document, request = ask(b"HTTP/1.0 200 OK\r\n\r\n" + body)
    assert document == found
    assert b"Authorization" not in request
