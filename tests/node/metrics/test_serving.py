import contextlib
import http.client
import shutil
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodetune.cluster.fetching import Fetcher
from nodetune.model.profile import Gpus, Metrics, Profile
from nodetune.node.gpu import client
from nodetune.node.metrics import serving

# Shorter than the time for which the server waits for an idle connection.
PATIENCE_S = 8


def serve(route, root="/nonexistent", **settings):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    serving.serve(Metrics(**settings), port, {"/metrics": route, "/samples": route}, str(root))
    return port


def scrape(port, ca=None):
    client = http.client.HTTPConnection("127.0.0.1", port, PATIENCE_S)
    if ca:
        context = ssl.create_default_context(cadata=ca)
        client = http.client.HTTPSConnection("127.0.0.1", port, timeout=PATIENCE_S, context=context)
    with contextlib.closing(client):
        client.request("GET", "/metrics", headers={"Authorization": "Bearer secret"})
        response = client.getresponse()
        return response.status, response.read()


def test_an_idle_connection_does_not_hold_up_a_scrape():
    port = serve(lambda query: "up")
    with socket.create_connection(("127.0.0.1", port)):
        assert scrape(port) == (200, b"up")


def test_past_the_cap_the_oldest_connection_makes_room():
    port, threads = serve(lambda query: "up"), threading.active_count()
    with contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE_S))
            for _ in range(3 * serving.MAX_CONNECTIONS)
        ]
        assert scrape(port) == (200, b"up")
        assert idle[0].recv(1) == b""
        assert threading.active_count() - threads < 2 * serving.MAX_CONNECTIONS


def test_routes_are_called_one_at_a_time():
    inside = []

    def route(query):
        inside.append(None)
        time.sleep(0.01)
        count = len(inside)
        inside.pop()
        return str(count)

    port = serve(route)
    with ThreadPoolExecutor(8) as clients:
        assert set(clients.map(scrape, [port] * 16)) == {(200, b"1")}


def test_a_route_that_fails_is_a_logged_server_error(caplog):
    assert scrape(serve(lambda query: int("a bug")))[0] == 500
    assert "ValueError" in caplog.text


def issue(folder):
    """Write a self-signed certificate and its key, and return the certificate."""
    if not shutil.which("openssl"):
        pytest.skip("it needs openssl")
    folder.mkdir(parents=True, exist_ok=True)
    command = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=node -keyout tls.key -out tls.crt "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return (folder / "tls.crt").read_text()


@pytest.mark.parametrize("folder", ["etc/nodetune", "secrets"])
def test_with_a_certificate_it_answers_only_over_tls(tmp_path, folder, caplog):
    token = tmp_path / "secrets/token"
    token.parent.mkdir()
    token.write_text("secret")
    port = serve(lambda query: "{}", tmp_path, token_file=str(token))
    assert scrape(port) == (200, b"{}")
    ca = issue(tmp_path / folder)
    assert scrape(port, ca) == (200, b"{}")
    (tmp_path / "ca").write_text(ca)
    by_cluster = Fetcher(token, ca_file=tmp_path / "ca").get(f"https://127.0.0.1:{port}/samples")
    assert by_cluster.result().body == b"{}"
    with pytest.raises((OSError, http.client.HTTPException)):
        scrape(port)
    profile = Profile(metrics=Metrics(token_file=str(token)), gpu=Gpus(port=port))
    assert client.served_samples(profile, 5, str(tmp_path)) == {}
    assert "Traceback" not in caplog.text


def test_unfinished_handshakes_do_not_hold_up_a_scrape(tmp_path):
    ca, port = issue(tmp_path / "etc/nodetune"), serve(lambda query: "up", tmp_path)
    with contextlib.ExitStack() as stack:
        for number in range(2 * serving.MAX_CONNECTIONS):
            stalled = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            stalled.sendall(b"\x16\x03\x01" if number % 2 else b"")
        assert scrape(port, ca) == (200, b"up")


def test_a_renewed_certificate_is_taken_once_it_is_whole(tmp_path):
    folder = tmp_path / "etc/nodetune"
    old, new, port = issue(folder), issue(tmp_path), serve(lambda query: "up", tmp_path)
    assert scrape(port, old)[0] == 200
    shutil.copy(tmp_path / "tls.crt", folder)
    assert scrape(port, old)[0] == 200
    shutil.copy(tmp_path / "tls.key", folder)
    assert scrape(port, new)[0] == 200


def test_a_certificate_without_its_key_is_logged_and_nothing_is_served(tmp_path, caplog):
    issue(tmp_path / "etc/nodetune")
    (tmp_path / "etc/nodetune/tls.key").unlink()
    with pytest.raises(ConnectionError):
        scrape(serve(lambda query: "up", tmp_path))
    assert "tls.key" in caplog.text
