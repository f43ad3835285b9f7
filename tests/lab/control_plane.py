"""A real etcd and kube-apiserver on loopback, which a lab node reaches through `ssh -R`."""

import asyncio
import contextlib
import json
import secrets
import socket
import ssl
import subprocess
import time
import urllib.request

import rattler


@contextlib.contextmanager
def joined(lab, folder):
    """Yields a function that calls the API, with the node's kubelet registered there."""
    asyncio.run(_install(folder))
    (api, client, peer), token = _free_ports(3), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(
        ["ssh-keygen", "-q", "-t", "rsa", "-m", "PEM", "-N", "", "-f", folder / "key"], check=True
    )
    etcd = f"http://127.0.0.1:{client}"
    commands = [
        f"bin/etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} "
        f"--listen-peer-urls=http://127.0.0.1:{peer}".split(),
        f"bin/kube-apiserver --etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={api} "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certs "
        "--token-auth-file=tokens.csv --service-account-key-file=key --service-account-issuer=lab "
        "--service-account-signing-key-file=key --disable-admission-plugins=ServiceAccount".split(),
        [*lab.ssh_command(), "-N", "-R", f"127.0.0.1:6443:127.0.0.1:{api}"],
    ]
    kubeconfig = {
        "clusters": [
            {
                "name": "lab",
                "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True},
            }
        ],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }

    def call(method, path, body=None):
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token}", "Content-Type": kind}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(
            f"https://127.0.0.1:{api}{path}", data, headers, method=method
        )
        tls = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
        return json.load(
            urllib.request.build_opener(urllib.request.ProxyHandler({}), tls).open(request)
        )

    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in commands:
            process = stack.enter_context(
                subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
            )
            stack.callback(process.kill)
        flags = "/var/lib/kubelet/kubeadm-flags.env"
        stack.callback(lab.run, f"rm -f {flags}; systemctl restart kubelet")
        _wait_for(call, "/api/v1/namespaces/default")
        lab.run("cat > /run/kubeconfig", json.dumps(kubeconfig))
        lab.run(f"echo KUBELET_KUBEADM_ARGS=--kubeconfig=/run/kubeconfig > {flags}")
        lab.run("systemctl restart kubelet")
        _wait_for(call, "/api/v1/nodes/lab-node")
        yield call


async def _install(prefix):
    packages = ["etcd", "kubernetes-server 1.34.*"]
    records = await rattler.solve(
        ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


def _wait_for(call, path):
    for _ in range(120):
        with contextlib.suppress(OSError):
            return call("GET", path)
        time.sleep(1)
    return call("GET", path)


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [opened.getsockname()[1] for opened in held]
