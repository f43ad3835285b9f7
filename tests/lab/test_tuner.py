"""The tuner's DaemonSet on a node that joins with the start-up taint. The tests are steps.

No container engine is needed. What stands in for the Dockerfile's image is the node's own /usr, and
a disk on which pip has installed nodetune: an emulated CPU would take minutes to import a real one.
"""

import json
import secrets
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from nodetune.lab import qemu, tools
from nodetune.lab.vm import Spec
from nodetune.model import paths
from nodetune.model.node_labels import PROFILE_LABEL, STARTUP_TAINT
from tests.lab import bytecode
from tests.lab.control_plane import ControlPlane, eventually
from tests.lab.node import FINGERPRINT, manifest

IMAGE, NODE = "localhost/busybox:lab", "/api/v1/nodes/localhost"
INSTALLED = "/opt/image"


def installed_disk(folder):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], folder / "root"
    tools.run(*pip, "wheel", "--no-deps", "-w", folder, Path(__file__).parents[2])
    version = bytecode.VERSIONS[Spec.release]
    options = [f"--python-version={version}", "--only-binary=:all:", "--no-compile"]
    tools.run(*pip, "install", *options, "--target", site, *folder.glob("*.whl"))
    program = site / "bin/nodetune"
    program.write_text("#!/usr/bin/python3\n" + program.read_text().partition("\n")[2])
    compile_all = ["-m", "compileall", "-qq", "--invalidation-mode=unchecked-hash", site]
    # Some packages ship files that are not meant to compile.
    subprocess.run([bytecode.python_of(Spec.release), *compile_all], check=False)
    tools.run("mke2fs", "-q", "-t", "ext4", "-L", "image", "-d", site, folder / "disk.raw", "1G")
    return folder / "disk.raw"


def fill_the_image(workload):
    """Give the pods of a DaemonSet or a Deployment what the real image has."""
    pod = workload["spec"]["template"]["spec"]
    [container] = pod["containers"]
    for number, path in enumerate(("/usr", "/lib", "/lib64", INSTALLED)):
        name = f"image-{number}"
        pod["volumes"].append({"name": name, "hostPath": {"path": path}})
        container["volumeMounts"].append({"name": name, "mountPath": path, "readOnly": True})
    variables = {"PATH": f"{INSTALLED}/bin:/usr/bin:/usr/sbin", "PYTHONPATH": INSTALLED}
    container["env"] += [{"name": name, "value": value} for name, value in variables.items()]


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        plane.start(apiserver="--allow-privileged --kubelet-preferred-address-types=Hostname")
        yield plane


@pytest.fixture(scope="module")
def lab(boot, plane, nodetune, tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    disk = qemu.virtio_disk(installed_disk(folder), "raw")
    node = boot(forwards=plane.direct_forwards(), devices=tuple(disk))
    node.run(f"mkdir {INSTALLED}; mount -o ro LABEL=image {INSTALLED}")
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
    fill_the_image(daemons)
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
    fill_the_image(deployment)
    plane.create(json.dumps(deployment))
    path = "/apis/apps/v1/namespaces/nodetune/deployments/nodetune"
    eventually(lambda: plane.call("GET", path)["status"].get("readyReplicas"))
    assert lab.run("ps -o uid= -p $(pgrep -f 'nodetune cluste[r] serve')").split() == ["65532"]
