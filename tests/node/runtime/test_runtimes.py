"""NRI under each runtime. tests/lab holds containerd's reader against the real program."""

import json
import tomllib

import pytest

from nodetune.model import paths
from nodetune.node.linux.tree import Folder
from nodetune.node.pods.container import containers
from nodetune.node.pods.listing import PodFinder
from tests.stand_ins.node import KUBELET_CONFIG

NRI = "io.containerd.nri.v1.nri"
TABLE = f'[plugins."{NRI}"]\n'
CONTAINERD = "/etc/containerd/config.toml"
CRIO, CRIO_UNIT = "/etc/crio/crio.conf", "/usr/lib/systemd/system/crio.service"
K3S = "/var/lib/rancher/k3s/agent/etc/containerd"
PROGRAMS = {"1.6": "\0", "1.7": f"\0{NRI}", "2": f"\0{NRI}\0containerd/containerd/v2"}


def verdict(node):
    return node.platform().runtime.nri_verdict()


def install_containerd(node, release, config):
    node.write("/usr/bin/containerd", PROGRAMS[release])
    node.write(CONTAINERD, config)


@pytest.fixture
def crio(node):
    """The kubelet uses CRI-O 1.30 or later, and containerd is still installed."""
    node.write(CRIO_UNIT, "[Service]\nExecStart=/usr/bin/crio")
    node.write("/usr/bin/crio", '\0toml:"enable_nri"\0toml:"auto_reload_registries"')
    config = node.read(KUBELET_CONFIG).replace("containerd/containerd", "crio/crio")
    node.write(KUBELET_CONFIG, config)
    node.start("crio.service")
    return node


@pytest.mark.parametrize("release", ["1.7", "2"])
@pytest.mark.parametrize(
    ("config", "key"),
    [
        (f"version = 2\n{TABLE}disable = false\ndisable_connections = true\n", "connections"),
        (
            f'version = 2\ndisabled_plugins = ["{NRI}"]\n{TABLE}disable = false\n',
            "disabled_plugins",
        ),
    ],
    ids=["disable_connections", "disabled_plugins"],
)
def test_bake_opens_nri_that_the_image_has_closed(node, nodetune, release, config, key):
    install_containerd(node, release, config)
    assert (verdict(node).accepts, key in verdict(node).reason) == (False, True)
    assert nodetune("bake", "--root", node.root).returncode == 0
    baked = tomllib.loads(node.read(CONTAINERD))
    assert not baked.get("disabled_plugins")
    assert not any(baked["plugins"][NRI].values())
    assert verdict(node).accepts
    node.rollback()
    assert node.read(CONTAINERD) == config


def test_an_import_of_an_import_is_edited_in_the_format_of_the_main_file(node):
    install_containerd(node, "1.7", f'version = 2\nimports = ["a.toml"]\n{TABLE}disable = false\n')
    node.write("/etc/containerd/a.toml", "imports = [ # ]\n '/opt/b/*.toml',\n]")
    node.write("/opt/b/c.toml", f'\ufeff{TABLE}plugin_path = "/opt"\n')
    node.apply()
    assert node.read("/opt/b/c.toml") == f'\ufeff{TABLE}plugin_path = "/opt"\ndisable = false\n'


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('disabled_plugins = ["cri"]', "config.toml has CRI in disabled_plugins"),
        ('version = 2\nimports = ["gone.toml"]', "imports /etc/containerd/gone.toml"),
        (f'version = 2\n{TABLE}disable = "no"', "disable has a type"),
        ("version = 2\n[plugins.nri]", "nri named in full"),
        ("version = 3", "reads no version 3"),
    ],
)
def test_a_containerd_that_could_run_no_pod_is_refused(node, config, cause):
    install_containerd(node, "1.7", config)
    assert cause in node.problems()


def test_the_agent_is_told_of_another_socket_with_no_restart(node):
    install_containerd(node, "2", f'version = 3\n{TABLE}socket_path = "/var/run/site.sock"')
    assert verdict(node) == (False, "NRI listens at /run/site.sock, not at /run/nri/nri.sock")
    assert "restart containerd.service" not in node.apply()[0]
    assert (node.read(paths.NRI_SOCKET_FILE), verdict(node).accepts) == ("/run/site.sock\n", True)


def test_an_unknown_release_gives_an_unknown_verdict_until_the_files_settle_it(node):
    assert verdict(node).accepts is None
    node.apply()
    assert verdict(node).accepts is True


def test_an_upgrade_of_containerd_needs_no_change(node):
    install_containerd(node, "1.7", f"version = 2\n{TABLE}disable = true\n")
    node.apply()
    node.write("/usr/bin/containerd", PROGRAMS["2"])
    assert not [change for change in node.apply()[0] if "containerd" in change]


def test_a_runtime_that_we_do_not_know_is_refused_by_its_endpoint(node):
    node.write(KUBELET_CONFIG, "containerRuntimeEndpoint: unix:///run/cri-dockerd.sock")
    assert "the runtime at unix:///run/cri-dockerd.sock is unsupported" in node.problems()
    node.write(CONTAINERD, 'version = 2\n[grpc]\naddress = "/var/run/cri-dockerd.sock"')
    assert "runtime" not in node.problems()


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("config-v3.toml.tmpl", '{{ template "base" . }}\n[a]\nb = "{{ .C }}"\n'),
        ("config.toml.tmpl", 'version = 2\nroot = {{ printf "%q" .Root }}\n'),
        ("config-v3.toml.d/10-site.toml", ""),
        ("config.toml", "version = 3\n"),
    ],
)
def test_k3s_is_refused_where_its_own_files_close_nri(node, name, before):
    node.path("/usr/lib/systemd/system/kubelet.service").unlink()
    node.write("/etc/systemd/system/k3s.service", "[Service]\nExecStart=/usr/local/bin/k3s server")
    node.start("k3s.service")
    node.write(f"{K3S}/{name}", f"{before}{TABLE}disable_connections = false\n")
    assert verdict(node).accepts
    node.write(f"{K3S}/{name}", f"{before}{TABLE}disable_connections = true\n")
    assert f"{K3S}/{name} sets NRI's disable_connections" in node.problems()
    if name.endswith(".tmpl"):
        node.write(f"{K3S}/{name}", f"{before}{TABLE}disable = {{{{ .Rootless }}}}\n")
        assert "computes disable" in node.problems()


def test_crio_is_ordered_against_and_otherwise_left_alone(crio):
    assert crio.problems() == ""
    changed = [c for c in crio.apply()[0] if "crio" in c or "containerd" in c]
    assert changed == [f"write {paths.UNIT_FOLDER}/crio.service.d/zzz-nodetune-start.conf"]
    assert "After=crio.service" in crio.read(f"{paths.UNIT_FOLDER}/{paths.AGENT_UNIT}")
    assert " crio.service " in crio.read(f"{paths.UNIT_FOLDER}/{paths.APPLY_UNIT}")


def test_crio_is_opened_in_the_file_that_decides(crio):
    crio.write(CRIO, "[crio.nri]\nenable_nri = true\nnri_disable_connections = true\n")
    crio.write(f"{CRIO}.d/10-a.conf", "[crio.nri]\nenable_nri = false\n")
    crio.write(f"{CRIO}.d/10/deep", "[crio.nri]\nenable_nri = true\n")
    before = crio.persistent_files()
    assert "restart crio.service" in crio.apply()[0]
    assert crio.read(f"{CRIO}.d/10-a.conf") == "[crio.nri]\nenable_nri = true\n"
    assert "nri_disable_connections = false" in crio.read(CRIO)
    crio.rollback()
    assert crio.persistent_files() == before


def test_crio_before_1_30_gets_a_drop_in(crio, nodetune):
    crio.write("/usr/bin/crio", '\0toml:"enable_nri"')
    assert nodetune("bake", "--root", crio.root).returncode == 0
    written = tomllib.loads(crio.read(f"{CRIO}.d/90-nodetune.conf"))
    assert written == {"crio": {"nri": {"enable_nri": True}}}


def test_crios_flags_overrule_its_files(crio):
    crio.write(CRIO_UNIT, "[Service]\nExecStart=/usr/bin/crio --enable-nri=false")
    assert "crio.service closes NRI with its --enable-nri" in crio.problems()


def test_memlock_goes_to_crios_unit_unless_its_ulimits_overrule_that(crio):
    assert "restart crio.service" in crio.apply(containers={"memlock": "unlimited"})[0]
    crio.write(CRIO, '[crio.runtime]\ndefault_ulimits = ["memlock=1024:1024"]')
    assert f"default_ulimits of {CRIO}" in crio.problems(containers={"memlock": "unlimited"})


def test_crios_ulimits_overrule_only_the_limit_that_they_name(crio):
    crio.write(CRIO, '[crio.runtime]\ndefault_ulimits = ["stack=1024:1024"]')
    assert "overrules containers.stack" in crio.problems(containers={"stack": "64Mi"})
    assert crio.problems(containers={"memlock": "unlimited"}) == ""


def test_pods_are_found_in_crios_state(node):
    uid = node.run_pod()
    cgroup = node.pod_cgroup(uid)
    node.write(f"{cgroup}/crio-main.scope/cgroup.events", "populated 1\n")
    for name, kind in (("pause", "sandbox"), ("main", "container"), ("exited", "container")):
        notes = {
            "io.kubernetes.cri-o.ContainerType": kind,
            "io.kubernetes.cri-o.Labels": '{"nodetune.io/tier": "batch"}',
            "io.kubernetes.pod.namespace": "jobs",
            "io.kubernetes.pod.name": "trainer",
            "io.kubernetes.container.name": name,
            "io.kubernetes.cri.sandbox-namespace": "kube-system",  # a pod can set this one
        }
        path = f"{cgroup.rpartition('/')[2]}:crio:{name}"
        node.write(
            f"/run/containers/storage/overlay-containers/{name}/userdata/config.json",
            json.dumps({"annotations": notes, "linux": {"cgroupsPath": path}}),
        )
    running = [c.full_name for c in containers(Folder(str(node.root)))]
    assert running == ["jobs/trainer/main", "jobs/trainer/pause"]
    (pod,) = PodFinder(str(node.root)).find()
    assert (pod.uid, pod.namespace, pod.labels) == (uid, "jobs", {"nodetune.io/tier": "batch"})
