"""The tuner's DaemonSet on a node that joins with the start-up taint. The tests are steps.

No container engine is needed: the image is a stand-in for the Dockerfile's, with Debian's Python.
"""

import hashlib
import io
import json
import secrets
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from nodetune.lab import tools
from nodetune.model import paths
from nodetune.model.node_labels import PROFILE_LABEL, STARTUP_TAINT
from tests.lab.control_plane import ControlPlane, eventually
from tests.lab.node import FINGERPRINT, manifest

IMAGE, NODE = "localhost/nodetune:lab", "/api/v1/nodes/localhost"
# Runs on the node, whose own Python, shell and libraries make the image's first layer.
BASE_LAYER = """
cd /; programs="usr/bin/python3* usr/bin/dash usr/bin/sh usr/sbin/chroot"
libraries=$(ldd $programs usr/lib/python3*/lib-dynload/* 2>&1 | grep -o '/[^ :]*\\.so[^ :]*')
# Wheels may count on these too.
for name in gcc_s stdc++ pthread dl rt util; do
    libraries="$libraries $(ls /usr/lib/*/lib$name.so.?)"
done
# A file that is listed twice would become a hard link to itself.
tar -cf /var/tmp/base.tar --hard-dereference --exclude=dist-packages \
    etc/passwd etc/group bin lib lib64 $programs usr/lib/python3* usr/lib64 \
    $(for file in $libraries; do echo $(realpath $(dirname $file))/$(basename $file); \
    realpath $file; done | sort -u) 2> /dev/null
sha256sum /var/tmp/base.tar
"""


def load_image(lab, folder):
    version = lab.run("python3 -c 'import sys; print(*sys.version_info[:2], sep=\".\")'").strip()
    pip = [sys.executable, "-m", "pip", "--quiet"]
    tools.run(*pip, "wheel", "--no-deps", "-w", folder, Path(__file__).parents[2])
    site = folder / f"root/usr/local/lib/python{version}/dist-packages"
    options = [f"--python-version={version}", "--only-binary=:all:", "--no-compile"]
    tools.run(*pip, "install", *options, "--target", site, *folder.glob("*.whl"))
    program = folder / "root/usr/bin/nodetune"
    program.parent.mkdir()
    program.write_text("#!/usr/bin/python3\nfrom nodetune.cli import main\nmain()\n")
    program.chmod(0o755)
    (folder / "root/tmp").mkdir()
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        # Only `gpu diagnose` needs pyarrow, which is slow to copy under emulation.
        tar.add(folder / "root", ".", filter=lambda m: None if "/pyarrow" in m.name else m)
    copy = [*lab.ssh_command(), "cat > /var/tmp/own.tar"]
    subprocess.run(copy, input=layer.getvalue(), check=True)
    digests = [lab.run(BASE_LAYER).split()[0], hashlib.sha256(layer.getvalue()).hexdigest()]
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": ["PATH=/usr/bin:/usr/sbin"]},
    }
    config["rootfs"] = {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in digests]}
    index = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["base.tar", "own.tar"]}]
    lab.write({"/var/tmp/config.json": json.dumps(config)})
    lab.write({"/var/tmp/manifest.json": json.dumps(index)})
    lab.run("cd /var/tmp; tar -c *.json *.tar | ctr -n k8s.io images import - && rm *.json *.tar")


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        plane.start(apiserver="--allow-privileged --kubelet-preferred-address-types=Hostname")
        yield plane


@pytest.fixture(scope="module")
def lab(boot, plane, nodetune, tmp_path_factory):
    node = boot(sockets=1, forwards=plane.direct_forwards())
    load_image(node, folder := tmp_path_factory.mktemp("image"))
    (folder / "serving.toml").write_text("tiers.label = 'example.com/tier'")
    asked = ["--tuner", "--image", IMAGE, "--profile", folder / "serving.toml"]
    *objects, daemons = yaml.safe_load_all(nodetune("cluster", "manifests", *asked).stdout)
    plane.create(yaml.safe_dump_all(objects))
    # The lab has no Services, so its own account's token reaches the pod in a kubeconfig.
    config = plane.direct_kubeconfig(plane.token_of("nodetune-tuner", "nodetune-tuner"))
    profiles = "/api/v1/namespaces/nodetune-tuner/configmaps/nodetune-profiles"
    plane.call("PATCH", profiles, {"data": {"kubeconfig": config}})
    variable = {"name": "KUBECONFIG", "value": "/etc/nodetune-profiles/kubeconfig"}
    daemons["spec"]["template"]["spec"]["containers"][0]["env"].append(variable)
    plane.create(json.dumps(daemons))
    yield node
    print(node.run("tail -n 50 /var/log/pods/nodetune*/*/* || true"))


def pods(plane):
    return [pod["metadata"]["name"] for pod in plane.call("GET", "/api/v1/pods")["items"]]


def test_no_user_pod_runs_before_the_agent_has_attached(lab, plane):
    pod = manifest("batch")
    pod["metadata"]["labels"] = {"example.com/tier": "batch"}
    plane.create(json.dumps(pod))
    taint = f"--register-with-taints={STARTUP_TAINT}:NoSchedule"
    plane.join_directly(lab, f"--node-labels={PROFILE_LABEL}=serving {taint}")
    lab.wait_for("test -s /run/notes/batch", 600)
    _, is_idle, _ = lab.first_act("batch")
    attached, started = lab.run(f"stat -c %Y {paths.FIRST_ATTACH} /run/notes/batch").split()
    assert (is_idle, int(attached) < int(started)) == (True, True)
    assert '"policyName":"static"' in lab.run("cat /var/lib/kubelet/cpu_manager_state")
    assert not plane.call("GET", NODE)["spec"].get("taints")


def test_the_value_none_rolls_the_node_back_once_its_work_has_gone(lab, plane):
    plane.call("PATCH", NODE, {"metadata": {"labels": {PROFILE_LABEL: "none"}}})
    lab.wait_for("grep -q 'pending: restart kubelet' /var/log/pods/nodetune*/*/*", 300)
    assert '"policyName":"static"' in lab.run("cat /var/lib/kubelet/cpu_manager_state")
    plane.call("DELETE", "/api/v1/namespaces/default/pods/batch")
    # Sooner than the 5 minutes after which it would try again in any case.
    lab.wait_for(f"test ! -e {paths.PROGRAM}", 240)
    plane.call("PATCH", NODE, {"metadata": {"labels": {PROFILE_LABEL: None}}})
    eventually(lambda: pods(plane) == [])
    assert "nodetune" not in lab.run(FINGERPRINT)


def test_the_cluster_process_runs_unprivileged_from_the_same_image(lab, plane, nodetune):
    asked = ["cluster", "manifests", "--image", IMAGE]
    *objects, deployment, _service = yaml.safe_load_all(nodetune(*asked).stdout)
    plane.create(yaml.safe_dump_all(objects))
    folder = plane.kubeconfig.parent
    plane.issue("tls", "subjectAltName=DNS:nodetune")
    files = {name: (folder / name).read_text() for name in ("tls.crt", "tls.key", "ca.crt")}
    files["kubeconfig"] = plane.direct_kubeconfig(plane.token_of("nodetune", "nodetune"))
    files["node-ca.crt"] = files["ca.crt"]
    files["token"] = files["source-token"] = secrets.token_hex()
    secret = {"metadata": {"name": "nodetune"}, "stringData": files}
    plane.call("POST", "/api/v1/namespaces/nodetune/secrets", secret)
    # The lab has no pod network, and mounts no service account's files.
    deployment["spec"]["replicas"] = 1
    pod = deployment["spec"]["template"]["spec"]
    pod["hostNetwork"] = True
    [container] = pod["containers"]
    container["env"] = [{"name": "KUBECONFIG", "value": "/etc/nodetune/kubeconfig"}]
    account = "/var/run/secrets/kubernetes.io/serviceaccount"
    container["volumeMounts"].append({"name": "secret", "mountPath": account})
    plane.create(json.dumps(deployment))
    path = "/apis/apps/v1/namespaces/nodetune/deployments/nodetune"
    eventually(lambda: plane.call("GET", path)["status"].get("readyReplicas"))
    assert lab.run("ps -o uid= -p $(pgrep -f 'nodetune cluste[r] serve')").split() == ["65532"]
