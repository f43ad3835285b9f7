"""A real control plane with API-only nodes, and `cluster serve` under its own service account."""

import contextlib
import json
import os
import ssl
import subprocess
import sys
import time
import urllib.request
from datetime import UTC, datetime
from pathlib import Path

from nodetune.cluster.reclaim.idleness import PREFIX
from nodetune.lab.tools import install
from tests.lab.control_plane import ControlPlane, eventually, free_ports
from tests.stand_ins.samplers import TOKEN, StandInSamplers

PODS = "/api/v1/namespaces/default/pods"
GPU = "nvidia.com/gpu"
SERVER_NAME = "nodetune.nodetune.svc"
APISERVER = (
    "--requestheader-client-ca-file=ca.crt --requestheader-allowed-names=front-proxy "
    "--requestheader-username-headers=X-Remote-User --proxy-client-cert-file=front-proxy.crt "
    "--proxy-client-key-file=front-proxy.key --feature-gates=MutatingAdmissionPolicy=true "
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true"
)
# No kubelet reports for these nodes, so nothing may act on that.
MANAGER = "--controllers=*,-node-lifecycle-controller --horizontal-pod-autoscaler-sync-period=2s"


def pod_spec(gpus=1, **more):
    container = {"name": "main", "image": "none", "resources": {"limits": {GPU: str(gpus)}}}
    return {"containers": [container], "terminationGracePeriodSeconds": 30, **more}


def ago(seconds):
    return f"{datetime.fromtimestamp(time.time() - seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


class ApiCluster(ControlPlane):
    def begin(self, apiserver=""):
        folder, self.port, self.addresses = self._folder, free_ports(1)[0], {}
        self.samplers = self.enter_context(StandInSamplers())
        install(folder / "client", "kubernetes-client")
        for name in ("server", "front-proxy", "system:kube-scheduler", "someone"):
            self.issue(name, f"subjectAltName=DNS:{SERVER_NAME}")
        (folder / "token").write_text("serve-secret")
        (folder / "source-token").write_text(TOKEN)
        (folder / "scheduler.yaml").write_text(json.dumps(_scheduler_configuration(self.port)))
        options = f"{APISERVER} {apiserver}"
        self.start(apiserver=options, scheduler="--config=scheduler.yaml", manager=MANAGER)

    def run(self, program, *arguments, stdin=None):
        path = f"{self._folder}/client/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = {**os.environ, "PATH": path, "KUBECONFIG": str(self.kubeconfig)}
        environment["KUBECACHEDIR"] = str(self._folder / "cache")
        command = [program, *map(str, arguments)]
        done = subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def deploy(self, **asked):
        """By the real deploy, whose kubectl reaches only this control plane."""
        data = {"nodetune_cluster": {"image": "none", **asked}}
        (self._folder / "hosts.py").write_text(f"admin = [('@local', {data!r})]")
        deploy = Path(__file__).parents[2] / "deploys/cluster.py"
        self.run("pyinfra", "-y", self._folder / "hosts.py", deploy)
        token = self.run("kubectl", "create", "token", "nodetune", "-n", "nodetune").strip()
        (self._folder / "account").write_text(self.kubeconfig_for(token))

    @contextlib.contextmanager
    def serving(self, *options, port=None):
        command = [
            *(sys.executable, "-m", "nodetune.cli", "cluster", "serve", "--kubeconfig=account"),
            *(f"--port={port or self.port}", f"--node-port={self.samplers.port or 1}"),
            *("--tls-cert=server.crt", "--tls-key=server.key", "--client-ca=ca.crt"),
            *("--token-file=token", "--source-token-file=source-token", "--interval=1", *options),
        ]
        with subprocess.Popen(command, cwd=self._folder) as process:
            try:
                eventually(
                    lambda: process.poll() is not None or self.ask("/reclaim", port=port), 120
                )
                assert process.poll() is None
                yield process
            finally:
                process.kill()

    def ask(self, path, body=None, *, port=None, token="serve-secret", name=None):
        context = ssl.create_default_context(cafile=self._folder / "ca.crt")
        context.check_hostname = False
        if name:
            context.load_cert_chain(self._folder / f"{name}.crt", self._folder / f"{name}.key")
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        url, headers = (
            f"https://127.0.0.1:{port or self.port}{path}",
            {"Authorization": f"Bearer {token}"},
        )
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
        text = urllib.request.build_opener(*handlers).open(request).read().decode()
        return text if path == "/metrics" else json.loads(text)

    def add_node(self, name, gpus, **labels):
        self.addresses[name] = self.samplers.add_node()
        amounts = {"cpu": "64", "memory": "256Gi", "pods": "110", GPU: str(gpus)}
        status = {
            "capacity": amounts,
            "allocatable": amounts,
            "addresses": [{"type": "InternalIP", "address": self.addresses[name]}],
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        metadata = {"name": name, "labels": {"name": name, **labels}}
        self.call("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})
        self.call("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})

    def add_class(self, name, value=0, **annotations):
        named = {PREFIX + key.replace("_", "-"): str(text) for key, text in annotations.items()}
        body = {"metadata": {"name": name, "annotations": named}, "value": value}
        self.call("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", body)

    def add_pod(self, name, gpus=1, labels=None, **spec):
        body = {"metadata": {"name": name, "labels": labels or {}}, "spec": pod_spec(gpus, **spec)}
        return self.call("POST", PODS, body)

    def run_pod(self, name, node, figures=None, age_s=3600, gpus=1, **more):
        """With GPUs of its own, whose samples are `figures` of the time."""
        pod = self.add_pod(name, gpus, nodeName=node, **more)
        self.mark_running(name, age_s)
        if figures:
            holder = ("default", name, pod["metadata"]["uid"])
            self.samplers.gpus[self.addresses[node]] += [([holder], figures)] * gpus
        return pod

    def mark_running(self, name, age_s):
        since = {"status": "True", "lastTransitionTime": ago(age_s)}
        conditions = [{"type": kind, **since} for kind in ("PodScheduled", "Ready")]
        status = {"status": {"phase": "Running", "conditions": conditions}}
        self.call("PATCH", f"{PODS}/{name}/status", status)

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.call("GET", PODS)["items"]}

    def evicted(self):
        return sorted(n for n, pod in self.pods().items() if "deletionTimestamp" in pod["metadata"])

    def node_of(self, name):
        return self.call("GET", f"{PODS}/{name}")["spec"].get("nodeName")

    def end_pod(self, name):
        """As its kubelet would."""
        self.call("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")

    def clear(self):
        self.call(
            "DELETE", "/apis/apps/v1/namespaces/default/deployments?propagationPolicy=Foreground"
        )
        eventually(lambda: not self.call("DELETE", f"{PODS}?gracePeriodSeconds=0")["items"])
        self.call("DELETE", "/api/v1/nodes")
        self.run(
            "kubectl",
            "annotate",
            "-n",
            "nodetune",
            "lease/nodetune-reclaim",
            "nodetune.io/reclaim-",
        )
        for gpus in self.samplers.gpus.values():
            gpus.clear()


def _scheduler_configuration(port):
    tls = {"caFile": "ca.crt", "serverName": SERVER_NAME}
    tls |= {"certFile": "system:kube-scheduler.crt", "keyFile": "system:kube-scheduler.key"}
    extender = {
        "urlPrefix": f"https://127.0.0.1:{port}",
        "filterVerb": "filter",
        "prioritizeVerb": "prioritize",
        "weight": 10,
        "enableHTTPS": True,
        "tlsConfig": tls,
        "httpTimeout": "2s",
        "nodeCacheCapable": True,
        "ignorable": True,
        "managedResources": [{"name": GPU}],
    }
    return {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": "kubeconfig"},
        "extenders": [extender],
    }
