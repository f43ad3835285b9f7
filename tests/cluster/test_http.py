import contextlib
import http.client
import json
import socket
import ssl
import subprocess

import pytest

from nodetune.cluster import http as server
from nodetune.cluster.cache import Cache
from nodetune.cluster.extender.extender import Extender
from nodetune.cluster.scale.scaler import Scaler
from nodetune.model.errors import InputError, NodetuneError

POD = {"spec": {"containers": [{}]}}


def start(routes, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server.start(server.ServerConfig("127.0.0.1", port, **options), routes)
    return port


def ask(port, path="/", body=None, tls=None, token=""):
    kind = http.client.HTTPSConnection if tls else http.client.HTTPConnection
    options = {"context": tls} if tls else {}
    with contextlib.closing(kind("127.0.0.1", port, timeout=10, **options)) as client:
        client.request("POST" if body else "GET", path, body, {"Authorization": f"Bearer {token}"})
        response = client.getresponse()
        return response.status, response.read().decode()


def failing(error):
    def route(query):
        raise error

    return {"GET /": route}


@pytest.mark.parametrize("kind", [AttributeError, IndexError, ValueError, ZeroDivisionError])
def test_a_bug_in_a_route_is_a_500_with_a_logged_traceback(kind, caplog):
    status, text = ask(start(failing(kind("internal detail"))))
    assert (status, "internal detail" in text) == (500, False)
    assert [record.exc_info[0] for record in caplog.records if record.levelname == "ERROR"] == [
        kind
    ]


def test_an_unreachable_api_server_is_a_503(caplog):
    assert ask(start(failing(NodetuneError("cannot read the scale"))))[0] == 503
    assert "cannot read the scale" in caplog.text


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/filter", json.dumps({"Pod": POD, "NodeNames": ["a"]}), 200, '["a"]'),
        ("/filter", "{", 400, "JSONDecodeError"),
        ("/filter", "[" * 100_000, 400, "RecursionError"),
        ("/filter", json.dumps({"Pod": {}, "NodeNames": []}), 400, "spec"),
        ("/filter", json.dumps({"Pod": POD}), 400, "nodeCacheCapable"),
        ("/filter", json.dumps({"Pod": POD, "NodeNames": [[]]}), 400, "list of names"),
        ("/filter", " " * (9 << 20), 413, "size"),
        ("/metric/jobs?labelSelector=job=a", None, 400, "not 'job=a'"),
        ("/other", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_with_the_cause(path, body, status, cause):
    routes = {
        "POST /filter": Extender(Cache(None, "nodetune"), "packing").filter,
        "GET /metric/{namespace}": Scaler(None, None, None, None, 10).external_metric,
    }
    found, text = ask(start(routes), path, body)
    assert (found, cause in text) == (status, True), text


def test_a_port_that_is_taken_is_named():
    port = start({})
    with pytest.raises(NodetuneError, match=f"cannot listen on 127.0.0.1 port {port}"):
        server.start(server.ServerConfig("127.0.0.1", port), {})


def test_an_address_beyond_loopback_needs_tls(tmp_path):
    with pytest.raises(InputError, match="--tls-cert"):
        server.ServerConfig("0.0.0.0", 9479, token_file=tmp_path / "token").validate()


def certificate(stem, name):
    """Write a self-signed certificate, and return its file and its key's."""
    files = stem.with_suffix(".crt"), stem.with_suffix(".key")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -addext"
    options = ["subjectAltName=IP:127.0.0.1", "-subj", f"/CN={name}", "-out", files[0], "-keyout"]
    subprocess.run([*command.split(), *options, files[1]], check=True, capture_output=True)
    return files


@pytest.fixture
def tls_server(tmp_path):
    """Return its port, and a function that makes a client's TLS context."""
    cert, key = certificate(tmp_path / "server", "server")
    clients = {name: certificate(tmp_path / name, name) for name in ("scheduler", "other")}
    (tmp_path / "token").write_text("secret")
    port = start(
        {"GET /": lambda query: "up"},
        tls_cert=cert,
        tls_key=key,
        token_file=tmp_path / "token",
        client_cas=tuple(files[0].read_text() for files in clients.values()),
        client_names=frozenset(["scheduler"]),
    )
    clients["forged"] = certificate(tmp_path / "forged", "scheduler")

    def client(name=None):
        context = ssl.create_default_context(cafile=cert)
        if name:
            context.load_cert_chain(*clients[name])
        return context

    return port, client


def test_only_the_token_or_a_named_certificate_is_accepted(tls_server):
    port, client = tls_server
    assert ask(port, tls=client("scheduler")) == ask(port, tls=client(), token="secret")
    assert ask(port, tls=client("scheduler")) == (200, "up")
    assert ask(port, tls=client("other"))[0] == 401
    assert ask(port, "/other", tls=client(), token="wröng")[0] == 401
    with pytest.raises((ssl.SSLError, ConnectionError)):
        ask(port, tls=client("forged"))


def test_a_renewed_certificate_is_served_without_a_restart(tls_server, tmp_path):
    port, client = tls_server
    certificate(tmp_path / "server", "renewed")
    assert ask(port, tls=client("scheduler")) == (200, "up")


def test_connections_that_never_shake_hands_hold_up_no_request(tls_server):
    port, client = tls_server
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert ask(port, tls=client("scheduler")) == (200, "up")
