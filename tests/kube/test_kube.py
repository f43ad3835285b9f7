import base64
import json
import time
from email.utils import formatdate

import httpx2
import pytest
import yaml

from nodetune.fleet.rollout.cluster import Cluster
from nodetune.kube import client, config, transport
from nodetune.kube.errors import RequestFailed
from nodetune.kube.resources import NODES
from nodetune.model.errors import NodetuneError
from tests.stand_ins.pauses import skip_pauses
from tests.stand_ins.proxy import http_server


@pytest.fixture
def connect(tmp_path):
    def to(server, user=None):
        content = {
            "clusters": [
                {"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}
            ],
            "users": [{"name": "a", "user": user}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        }
        (tmp_path / "config").write_text(json.dumps(content))
        return client.connect(tmp_path / "config", "a")

    return to


@pytest.fixture
def slept(monkeypatch):
    return skip_pauses(monkeypatch)


def answering(*answers):
    left = list(answers)
    return http_server(lambda _: left.pop(0) if left else (200, "{}"))


@pytest.mark.parametrize("status", [429, 503])
def test_a_request_is_sent_again_after_the_pause_that_was_asked_for(connect, slept, status):
    with answering(*[(status, "", ("Retry-After", "7"))] * 2) as server:
        assert (connect(server).http.get("/").status_code, sum(slept)) == (200, 14)


@pytest.mark.parametrize(
    "asked", [lambda: "120", lambda: formatdate(time.time() + 120, usegmt=True)]
)
def test_no_request_is_sent_during_a_long_pause(connect, slept, asked):
    with answering((429, "", ("Retry-After", asked()))) as server:
        api = connect(server)
        assert [api.http.get(path).status_code for path in ("/a", "/b")] == [429, 429]
        slept.append(120)
        assert api.http.get("/a").status_code == 200


@pytest.mark.parametrize("method", ["GET", "PATCH"])
def test_a_request_that_is_safe_to_repeat_outlasts_passing_errors(connect, slept, method):
    cut_short = (200, "{", ("Content-Length", "9"))
    with answering((500, ""), None, (429, ""), cut_short) as server:
        response = connect(server).http.request(method, "/", json={})
    assert (response.json(), len(slept), 0 < slept[0] < slept[-1]) == ({}, 4, True)


@pytest.mark.parametrize(
    ("method", "status", "tries"), [("GET", 503, 6), ("GET", 403, 1), ("POST", 500, 1)]
)
def test_only_so_many_tries_are_made(connect, slept, method, status, tries):
    with answering(*[(status, "")] * 9) as server:
        assert connect(server).http.request(method, "/").status_code == status
    assert len(slept) == tries - 1


def test_a_rollout_lists_the_nodes_again_when_its_list_has_expired(connect, slept, tmp_path):
    def page(name, **metadata):
        return 200, json.dumps({"metadata": metadata, "items": [{"metadata": {"name": name}}]})

    first = page("a", **{"continue": "next"})
    with answering(first, (410, '{"code": 410}'), first, page("b")) as server:
        connect(server)
        assert [node.name for node in Cluster(tmp_path / "config", "a").nodes()] == ["a", "b"]


def test_a_refused_eviction_is_not_sent_again_and_pauses_no_other(connect, slept):
    with answering((429, '{"code": 429, "message": "budget"}', ("Retry-After", "10"))) as server:
        api = connect(server)
        first, again, other = (api.evict("jobs", name, "uid") for name in "aab")
    assert (first, "pause" in again, other, sum(slept)) == ("budget", True, None, 0)


@pytest.mark.parametrize(
    ("answer", "cause", "status", "may_take_effect"),
    [
        ((403, '{"kind": "Status", "message": "not yours"}'), "not yours", 403, False),
        ((403, "<html>" + "x" * 999), "HTTP 403 <html>x{194}", 403, False),
        ((504, ""), "HTTP 504", 504, True),
        ((200, "<html>"), "the answer is damaged: .*", None, True),
        (None, ".*disconnected.*", None, True),
    ],
    ids=["a Status", "a proxy's page", "a gateway's timeout", "no JSON", "no answer"],
)
def test_every_failure_is_one_kind_of_error(connect, slept, answer, cause, status, may_take_effect):
    with http_server(lambda _: answer) as server, pytest.raises(RequestFailed) as raised:
        connect(server).get(NODES, "a")
    assert raised.match(f"^{cause}$")
    assert (raised.value.status, raised.value.may_take_effect) == (status, may_take_effect)


def test_selectors_reach_the_server_as_they_were_written(connect):
    queries = []

    def answer(handler):
        queries.append(dict(httpx2.URL(handler.path).params))
        return 200, json.dumps({"metadata": {"resourceVersion": "7"}, "items": []})

    labels, fields = "pool in (a,b),!spot", "spec.unschedulable!=true,metadata.name=a"
    with http_server(answer) as server:
        assert connect(server).list_all(NODES, dict, labels=labels, fields=fields) == ([], "7")
    assert queries == [{"limit": "250", "labelSelector": labels, "fieldSelector": fields}]


def test_a_rotated_token_file_is_read_again(connect, tmp_path):
    def answer(handler):
        return 200 if handler.headers["Authorization"] == "Bearer new" else 401, ""

    (tmp_path / "token").write_text("old")
    with http_server(answer) as server:
        api = connect(server, {"tokenFile": "token"})
        assert api.http.get("/").status_code == 401
        (tmp_path / "token").write_text("new\n")
        assert api.http.get("/").status_code == 200


@pytest.mark.parametrize("key", ["tokenFile", "client-certificate"])
def test_a_credential_file_without_an_end_is_refused(connect, key):
    with answering() as server, pytest.raises(NodetuneError, match="over the limit of 4 MiB"):
        connect(server, {key: "/dev/zero"}).http.get("/")


@pytest.mark.parametrize(
    ("script", "cause"),
    [("exit 3", "exit status 3"), ("echo secret", "did not print an ExecCredential")],
)
def test_a_failed_plugin_is_named_and_its_output_is_not_quoted(connect, script, cause):
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh"}
    with answering() as server, pytest.raises(NodetuneError, match=cause) as raised:
        connect(server, {"exec": {**plugin, "args": ["-c", script]}}).http.get("/")
    assert "secret" not in str(raised.value)


def test_an_expired_oidc_token_is_refreshed_once_and_stored(connect, tmp_path):
    def token(expires_s):
        return f"a.{base64.urlsafe_b64encode(json.dumps({'exp': expires_s}).encode()).decode()}.c"

    new, forms = token(time.time() + 3600), []

    def answer(handler):
        if handler.command == "POST":
            forms.append(handler.body)
            return 200, json.dumps({"id_token": new, "refresh_token": "second"})
        found = {"token_endpoint": f"{issuer}/token", "sent": handler.headers["Authorization"]}
        return 200, json.dumps(found)

    with http_server(answer) as server:
        issuer = f"http://127.0.0.1:{server.server_port}"
        settings = {"idp-issuer-url": issuer, "client-id": "a", "refresh-token": "first"}
        provider = {"name": "oidc", "config": {**settings, "id-token": token(1)}}
        api = connect(server, {"auth-provider": provider})
        assert [api.http.get("/").json()["sent"] for _ in range(2)] == [f"Bearer {new}"] * 2
    stored = yaml.safe_load((tmp_path / "config").read_text())["users"][0]["user"]
    assert stored["auth-provider"]["config"]["refresh-token"] == "second"
    assert forms == [b"grant_type=refresh_token&refresh_token=first"]


@pytest.mark.parametrize(
    ("host", "no_proxy", "proxied"),
    [
        ("api.example", "", True),
        ("api.example", "other, .example", False),
        ("api.example", "*", False),
        ("192.0.2.7", "192.0.2.0/24", False),
        ("192.0.2.7", "198.51.100.0/24", True),
        ("localhost", "", False),
    ],
)
def test_the_environments_proxy_applies_as_for_kubectl(monkeypatch, host, no_proxy, proxied):
    monkeypatch.setenv("https_proxy", "proxy.example:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    proxy = transport.proxy_of_environment(httpx2.URL(f"https://{host}:6443"))
    assert proxy == ("http://proxy.example:3128" if proxied else None)


def test_a_pod_without_a_kubeconfig_uses_its_service_account(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    cluster, user, *_ = config.load(None, None)
    assert (cluster.server, user.token_file.name) == ("https://[::1]:443", "token")


@pytest.mark.parametrize("stale", ["", "id-token: a.b.c  # expired"])
def test_a_refreshed_oidc_token_leaves_the_rest_of_the_kubeconfig_as_it_was(tmp_path, stale):
    def answer(handler):
        found = {"token_endpoint": f"{issuer}/token", "id_token": "new", "refresh_token": "second"}
        return 200, json.dumps(found)

    with http_server(answer) as server:
        issuer = f"http://127.0.0.1:{server.server_port}"
        lines = [
            "# Ask the platform team before you edit this.",
            f"clusters: [{{name: a, cluster: {{server: '{issuer}'}}}}]",
            "contexts: [{name: a, context: {cluster: a, user: a}}]",
            "users:",
            "- name: a  # from the portal",
            "  user:",
            "    auth-provider:",
            "      name: oidc",
            "      config:",
            f"        idp-issuer-url: {issuer}",
            "        client-id: a",
        ]
        tokens = [f"        {stale}", "        refresh-token: first"]
        (tmp_path / "config").write_text("\n".join(lines + tokens))
        client.connect(tmp_path / "config", "a").http.get("/")
    text = (tmp_path / "config").read_text()
    assert text.startswith("\n".join(lines))
    stored = yaml.safe_load(text)["users"][0]["user"]["auth-provider"]["config"]
    assert (stored["id-token"], stored["refresh-token"]) == ("new", "second")


def test_an_oidc_refresh_token_is_not_sent_in_clear_text(connect):
    posted = []

    def answer(handler):
        posted.extend([handler.body] * (handler.command == "POST"))
        # This spelling reaches the same server, and does not count as loopback.
        endpoint = f"http://127.1:{server.server_port}/token"
        return 200, json.dumps({"token_endpoint": endpoint, "id_token": "new"})

    with http_server(answer) as server:
        issuer = f"http://127.0.0.1:{server.server_port}"
        settings = {"idp-issuer-url": issuer, "client-id": "a", "refresh-token": "first"}
        api = connect(server, {"auth-provider": {"name": "oidc", "config": settings}})
        with pytest.raises(NodetuneError, match="clear text"):
            api.http.get("/")
    assert posted == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: &a [x, x]\nb: &b [" + "*a, " * 999 + "]\nc: [" + "*b, " * 999 + "]", "aliases that"),
        ("a: " + "[" * 200 + "]" * 200, "nested over 100"),
        ("users:\n\t- token: secret", "line 2: it is indented with a tab$"),
        ("kind: Config\ntoken:\xa0secret\nusers: []", "line 2: it has a no-break space$"),
        ("```yaml\nkind: Config\n```", "line 1: it has a Markdown code fence$"),
    ],
    ids=["aliases", "nesting", "tab", "no-break space", "fence"],
)
def test_a_kubeconfig_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "config").write_text(text, encoding="utf-8")
    with pytest.raises(NodetuneError, match=cause):
        config.read(tmp_path / "config")


def test_a_kubeconfig_is_read_as_kubectl_reads_it(tmp_path):
    (tmp_path / "config").write_text("---\ncurrent-context: 10:30\ntoken: =\n---\n")
    assert config.read(tmp_path / "config") == {"current-context": "10:30", "token": "="}
