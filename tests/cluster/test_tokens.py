"""A bearer token travels only over verified TLS, or to loopback.

A name that is not loopback is reached only through a stand-in proxy, or resolved to a stand-in.
"""

import os
import socket

import pytest

from nodetune.cluster import serve
from nodetune.cluster.fetching import Fetcher
from nodetune.cluster.http import ServerConfig
from nodetune.cluster.objects import ApiNode
from nodetune.cluster.sources import NodeSamplers
from nodetune.kube import client
from nodetune.kube.tokens import read_token
from nodetune.model.errors import InputError
from tests.stand_ins.proxy import http_server


@pytest.fixture
def token(tmp_path):
    (tmp_path / "token").write_text("S3CRET")
    return tmp_path / "token"


@pytest.fixture
def listener():
    """A plain server, which keeps the headers of each request."""
    heard = []

    def answer(handler):
        heard.append(handler.headers)
        return 200, "{}"

    with http_server(answer) as server:
        server.heard, server.url = heard, f"http://127.0.0.1:{server.server_port}"
        yield server


def through(proxy):
    kept = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    return {**kept, "http_proxy": proxy.url}


@pytest.mark.parametrize("command", ["gpu diagnose", "cluster serve --kubeconfig=absent"])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--prometheus=http://metrics.invalid --source-token-file=token", "in clear text"),
        ("--prometheus=http://ops:S3CRET@metrics.invalid", "user name or a password"),
    ],
)
def test_a_plain_prometheus_is_sent_no_secret(nodetune, token, listener, command, options, cause):
    done = nodetune(*command.split(), *options.split(), cwd=token.parent, env=through(listener))
    assert (done.returncode, listener.heard) == (2, [])
    assert cause in " ".join(done.stderr.split())
    assert "S3CRET" not in done.stderr


def test_a_token_for_loopback_does_not_go_to_a_proxy(nodetune, token, listener, monkeypatch):
    with http_server(lambda handler: (500, "the proxy was asked")) as proxy:
        proxy.url = f"http://127.0.0.1:{proxy.server_port}"
        asked = ["--prometheus", listener.url, "--source-token-file", token, "--window=60"]
        nodetune("gpu", "diagnose", *asked, env=through(proxy))
        monkeypatch.setattr(os, "environ", through(proxy))
        Fetcher(token, proxied=True).get(listener.url).result()
    assert [headers["Authorization"] for headers in listener.heard] == ["Bearer S3CRET"] * 2


def test_a_node_that_joins_later_is_sent_no_token_in_clear(token, listener, monkeypatch, caplog):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))
    source = NodeSamplers(listener.server_port, token)
    assert list(source.read({"a": (ApiNode("a", {}, (), {}, "node.invalid"), [])}, 0)) == []
    assert (listener.heard, "in clear text" in caplog.text) == ([], True)


def test_the_process_does_not_start_with_a_token_for_plain_nodes(small, token, monkeypatch):
    small.api.objects["nodes"][0]["status"]["addresses"][0]["address"] = "node.invalid"
    monkeypatch.setattr(serve.Queues, "start", lambda _: pytest.fail("it started"))
    options = {"namespace": "n", "interval": 1, "cooldown": 1, "evict": False, "queue_wait": 1}
    source, config = NodeSamplers(small.port, token), ServerConfig("127.0.0.1", 0)
    with pytest.raises(InputError, match=r"in clear text.*--node-ca"):
        serve.serve(client.Client(small.api), source, config, scheme="packing", **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_token_that_windows_saved_is_the_same_token(tmp_path, encoding):
    (tmp_path / "token").write_text("secret\r\n", encoding)
    assert read_token(tmp_path / "token") == "secret"
