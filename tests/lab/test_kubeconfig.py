"""Each form of kubeconfig makes us the same user of a real API server as it makes kubectl."""

import base64
import json
import os
import subprocess
import sys
import time

import pytest

from nodetune.kube.client import connect
from nodetune.kube.errors import asking, translated
from nodetune.lab.tools import install
from nodetune.model.errors import NodetuneError
from tests.lab.control_plane import ControlPlane
from tests.stand_ins.proxy import StandInProxy, running

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
SERVER_CA = "certs/apiserver.crt"
PLUGIN = f"""#!{sys.executable} -S
import json, os, sys
asked = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
print(json.dumps(asked), file=open("asked", "a"))
status = json.loads(os.environ.get("STATUS") or open(sys.argv[1]).read())
print(json.dumps({{"apiVersion": asked["apiVersion"], "kind": asked["kind"], "status": status}}))
"""


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubeconfig")
    with ControlPlane(folder) as plane:
        install(folder / "client", "kubernetes-client")
        for name in ("ann", "bob"):
            plane.issue(name, "extendedKeyUsage=clientAuth")
        plane.start(controllers=False)
        plane.folder = folder
        (folder / "token").write_text(f"{plane.token}\n")
        (folder / "plugin").write_text(PLUGIN)
        (folder / "plugin").chmod(0o700)
        plane.proxy = plane.enter_context(running(StandInProxy(plane.api_port)))
        yield plane


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Relative paths are relative to the kubeconfig, not to the working directory."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def data(plane, name):
    return base64.b64encode((plane.folder / name).read_bytes()).decode()


def plugin(version, status=None, **more):
    env = [{"name": "STATUS", "value": json.dumps(status)}] if status else None
    api = f"client.authentication.k8s.io/{version}"
    settings = {"apiVersion": api, "command": "./plugin", "args": None, "env": env}
    return {"exec": {**settings, "interactiveMode": "IfAvailable", **more}}


def certificate(plane, name):
    cert, key = ((plane.folder / f"{name}.{kind}").read_text() for kind in ("crt", "key"))
    return {"clientCertificateData": cert, "clientKeyData": key}


def kubeconfig(plane, user=None, cluster=None):
    own = {"server": f"https://127.0.0.1:{plane.api_port}", "certificate-authority": SERVER_CA}
    return {
        "clusters": [{"name": "c", "cluster": own | (cluster or {})}],
        "users": [{"name": "u", "user": user or {"token": plane.token}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }


def use(plane, monkeypatch, files):
    for name, content in files.items():
        if content is not None:
            (plane.folder / name).parent.mkdir(exist_ok=True)
            (plane.folder / name).write_text(json.dumps(content, indent="\t") if content else "")
    monkeypatch.setenv("KUBECONFIG", ":".join(str(plane.folder / name) for name in files))


def by_kubectl(plane):
    command = [plane.folder / "client/bin/kubectl", "auth", "whoami", "-o=json", "--cache-dir=."]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    return None if done.returncode else json.loads(done.stdout)["status"]["userInfo"]


def by_us(client=None):
    try:
        with asking("ask"), translated():
            answer = (client or connect(None, None)).http.post(REVIEWS, json={})
            return answer.raise_for_status().json()["status"]["userInfo"]
    except NodetuneError as error:
        print(error)
        return None


def through(scheme):
    def cluster(plane):
        proxy = f"{scheme}://127.0.0.1:{plane.proxy.port}"
        # Only the proxy reaches the server: nothing listens on this port.
        return {
            "server": "https://127.0.0.1:1",
            "proxy-url": proxy,
            "tls-server-name": "kubernetes",
        }

    return cluster


ANN = {"client-certificate": "ann.crt", "client-key": "ann.key"}
EXTRA = {"as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"a.io/b": ["c", "d"]}}
USERS = {
    "token": ("admin", lambda p: {"token": p.token}),
    "token file": ("admin", lambda p: {"tokenFile": "token"}),
    "token file and stale token": ("admin", lambda p: {"tokenFile": "token", "token": "old"}),
    "certificate files": ("ann", lambda p: ANN),
    "certificate data": ("ann", lambda p: {f"{k}-data": data(p, v) for k, v in ANN.items()}),
    "empty fields": ("ann", lambda p: {**ANN, "token": "", "exec": None, "as-groups": None}),
    "v1 token": ("admin", lambda p: plugin("v1", {"token": p.token})),
    "v1beta1 token": ("admin", lambda p: plugin("v1beta1", {"token": p.token})),
    "v1 certificate": ("bob", lambda p: plugin("v1", certificate(p, "bob"))),
    "v1beta1 certificate": ("bob", lambda p: plugin("v1beta1", certificate(p, "bob"))),
    "token before plugin": ("admin", lambda p: {"token": p.token, **plugin("v1", {"token": "x"})}),
    "certificate before plugin": ("ann", lambda p: ANN | plugin("v1", certificate(p, "bob"))),
    "impersonation": ("eve", lambda p: {"token": p.token, "as": "eve", **EXTRA}),
    "impersonation by plugin": ("eve", lambda p: {"as": "eve", **plugin("v1", {"token": p.token})}),
    "forbidden impersonation": (None, lambda p: {**ANN, "as": "eve"}),
    "wrong token": (None, lambda p: {"token": "wrong"}),
    "v1alpha1": (None, lambda p: plugin("v1alpha1", {"token": p.token})),
    "missing plugin": (None, lambda p: plugin("v1", command="./none")),
    "no terminal": (None, lambda p: plugin("v1", {"token": p.token}, interactiveMode="Always")),
    "removed provider": (None, lambda p: {"auth-provider": {"name": "gcp"}}),
}
CLUSTERS = {
    "CA data": (
        "admin",
        lambda p: {"certificate-authority": "", "certificate-authority-data": data(p, SERVER_CA)},
    ),
    "insecure": (
        "admin",
        lambda p: {"certificate-authority": "", "insecure-skip-tls-verify": True},
    ),
    "no scheme": (None, lambda p: {"server": f"127.0.0.1:{p.api_port}"}),
    "trailing slash": ("admin", lambda p: {"server": f"https://127.0.0.1:{p.api_port}/"}),
    "server name": ("admin", lambda p: {"tls-server-name": "kubernetes.default.svc"}),
    "HTTP proxy": ("admin", through("http")),
    "SOCKS proxy": ("admin", through("socks5")),
    "wrong server name": (None, lambda p: {"tls-server-name": "other"}),
    "wrong CA": (None, lambda p: {"certificate-authority": "ca.crt"}),
    "CA and insecure": (None, lambda p: {"insecure-skip-tls-verify": True}),
}


@pytest.mark.parametrize(
    ("part", "name", "form"),
    [
        pytest.param(part, *case, id=title)
        for part, cases in {"user": USERS, "cluster": CLUSTERS}.items()
        for title, case in cases.items()
    ],
)
def test_we_are_who_kubectl_is(plane, monkeypatch, part, name, form):
    use(plane, monkeypatch, {"config": kubeconfig(plane, **{part: form(plane)})})
    theirs = by_kubectl(plane)
    assert (by_us(), theirs and theirs["username"]) == (theirs, name)


def test_a_list_of_files_is_merged_and_the_first_to_name_a_thing_wins(plane, monkeypatch):
    whole = kubeconfig(plane)
    user = {key: f"../{path}" for key, path in ANN.items()}
    files = {
        "absent": None,
        "empty": {},
        "first": {"current-context": "x", "clusters": None, "contexts": whole["contexts"]},
        "users/second": {"users": [{"name": "u", "user": user}]},
        "last": {**whole, "current-context": "other"},
    }
    use(plane, monkeypatch, files)
    theirs = by_kubectl(plane)
    assert (by_us(), theirs["username"]) == (theirs, "ann")


def test_a_plugin_is_told_what_kubectl_tells_it(plane, monkeypatch, tmp_path):
    user = plugin("v1", {"token": plane.token}, provideClusterInfo=True)
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
    cluster = {"tls-server-name": "kubernetes", "extensions": [extension]}
    use(plane, monkeypatch, {"config": kubeconfig(plane, user, cluster)})
    assert by_kubectl(plane) == by_us()
    theirs, ours = map(json.loads, (tmp_path / "asked").read_text().splitlines())
    assert ours == theirs


def test_a_plugin_is_run_again_only_on_expiry_or_refusal(plane, monkeypatch, tmp_path):
    status = tmp_path / "status"
    use(plane, monkeypatch, {"config": kubeconfig(plane, plugin("v1", args=[str(status)]))})
    client, expires_s = connect(None, None), int(time.time()) + 6
    expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expires_s))
    status.write_text(json.dumps({"token": "revoked"}))
    assert by_us(client) is None
    status.write_text(json.dumps({**certificate(plane, "ann"), "expirationTimestamp": expiry}))
    assert by_us(client)["username"] == "ann"
    status.write_text(json.dumps(certificate(plane, "bob")))
    assert by_us(client)["username"] == "ann"
    time.sleep(max(0, expires_s - time.time()))
    assert by_us(client)["username"] == "bob"
