"""Reading /configz, from a stand-in for the kubelet's HTTPS port on loopback."""

import shutil
import ssl
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from nodetune.node.kubelet import configz


@pytest.mark.skipif(not shutil.which("openssl"), reason="it needs openssl")
@pytest.mark.parametrize(
    ("status", "body", "found"),
    [(200, b'{"kubeletconfig": {"maxPods": 50}}', {"maxPods": 50}), (401, b"Unauthorized", None)],
)
def test_only_an_answer_gives_settings(tmp_path, status, body, found):
    class StandInKubelet(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/configz" else 404)
            self.end_headers()
            self.wfile.write(body)

    self_signed = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=node -keyout key -out cert"
    subprocess.run(self_signed.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with HTTPServer(("127.0.0.1", 0), StandInKubelet) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        Thread(target=server.handle_request, daemon=True).start()
        assert configz.read(*server.server_address) == found
