"""Every copy of an image holds its secrets, and the state of the machine that built it."""

import os

import pytest

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.apply import image_secrets
from nodetune.node.linux.tree import MAX_FILE_BYTES, ImageRoot
from tests.fleet.test_baking import CAPTURE, contents
from tests.stand_ins.node import StandInNode
from tests.verify.test_image_outcome import bake, spoil, verdict

__all__ = ["spoil"]
SECRETS = "image_holds_no_secret"
KEY = "-----BEGIN EC PRIVATE KEY-----\nc2VjcmV0\n-----END EC PRIVATE KEY-----\n"
KUBECONFIG = "kind: Config\nusers:\n- name: admin\n  user:\n    client-key-data: c2VjcmV0\n"
HOST_KEY = "/etc/ssh/ssh_host_ed25519_key"
CLOUD_INIT = {
    "/usr/bin/cloud-init": "#!/usr/bin/python3\n",
    "/etc/cloud/cloud.cfg": "cloud_init_modules:\n  - users_groups\n  - ssh\n",
}
OF_A_CLUSTER = {
    "/etc/kubernetes/admin.conf": KUBECONFIG,
    "/etc/kubernetes/pki/etcd/ca.key": KEY,
    "/etc/kubernetes/join.yaml": "discovery:\n  bootstrapToken:\n    token: abcdef.c2VjcmV0\n",
    "/home/builder/.kube/config": KUBECONFIG,
    "/var/lib/kubelet/bootstrap-kubeconfig": '{"users": [{"user": {"token": "c2VjcmV0"}}]}',
    "/var/lib/rancher/k3s/server/token": "K10c2VjcmV0\n",
    "/etc/systemd/system/k3s-agent.service.env": "K3S_TOKEN='c2VjcmV0'\n",
}
OTHERS = {
    "/etc/nodetune-metrics/token": "c2VjcmV0\n",
    "/etc/nodetune-metrics/tls.key": KEY,
    "/etc/nodetune/tls.key": KEY,
    "/var/lib/kubelet/pki/kubelet.key": KEY,
    "/root/.ssh/deploy": KEY,
    HOST_KEY: KEY,
}


def test_verify_names_each_secret_and_quotes_none(spoil):
    for secrets in (OF_A_CLUSTER, OTHERS):
        detail = spoil(secrets)[SECRETS]
        assert [path for path in secrets if path not in detail] == []
        assert "c2VjcmV0" not in detail


def test_files_that_hold_no_secret_pass(spoil):
    harmless = {
        # As on EKS, where a program fetches the token.
        "/var/lib/kubelet/kubeconfig": "users:\n- user:\n    exec:\n      args:\n      - token\n",
        "/etc/kubernetes/pki/ca.crt": "-----BEGIN CERTIFICATE-----\n",
        "/etc/kubernetes/admin.conf": "",
        "/etc/kubernetes/join.yaml": '# token: abcdef\ntoken: ""\ntoken-file: /run/token\n',
        "/etc/nodetune-metrics/tls.crt": "-----BEGIN CERTIFICATE-----\n",
        "/root/.ssh/authorized_keys": "ssh-ed25519 AAAA\n",
        f"{HOST_KEY}.pub": "ssh-ed25519 AAAA\n",
    }
    assert spoil(harmless) == {}


@pytest.mark.parametrize("path", OF_A_CLUSTER)
def test_bake_refuses_a_clusters_secret(node, path):
    node.write(path, OF_A_CLUSTER[path])
    before = contents(node.root)
    with pytest.raises(NodetuneError, match=path):
        bake(node.root, CAPTURE)
    assert contents(node.root) == before


def test_the_token_is_found_where_the_profile_puts_it(node, tmp_path):
    (profile := tmp_path / "own.toml").write_text('metrics.token_file = "/srv/metrics/bearer"')
    node.write("/srv/metrics/bearer", "c2VjcmV0\n")
    node.write("/srv/metrics/tls.key", KEY)
    bake(node.root, CAPTURE, profile)
    check = verdict(node, SECRETS)
    assert check["status"] == "fail"
    assert "/srv/metrics/bearer, /srv/metrics/tls.key" in check["detail"]


@pytest.mark.parametrize(
    ("files", "passes"),
    [
        ({}, True),
        ({"/etc/cloud/cloud.cfg.d/99-keep.cfg": "ssh_deletekeys: false\n"}, False),
        ({"/etc/cloud/cloud.cfg.d/99-few.cfg": "cloud_init_modules: [ssh_import_id]\n"}, False),
        ({"/etc/cloud/cloud-init.disabled": ""}, False),
        ({"/boot/grub/grub.cfg": (" ro ", " ro cloud-init=disabled ")}, False),
    ],
)
def test_host_keys_pass_only_where_the_first_boot_replaces_them(spoil, files, passes):
    assert list(spoil({HOST_KEY: KEY, **CLOUD_INIT, **files})) == ([] if passes else [SECRETS])


def test_a_folder_that_cannot_be_read_is_no_pass(node, monkeypatch):
    node.write("/root/.kube/config", KUBECONFIG)
    listdir = os.listdir

    def as_another_user(path):
        if str(path).startswith(str(node.path("/root"))):
            raise PermissionError(13, "Permission denied", path)
        return listdir(path)

    monkeypatch.setattr(os, "listdir", as_another_user)
    assert image_secrets.find(ImageRoot(str(node.root)), (), ()).unread == [
        "/root/.kube",
        "/root/.ssh",
    ]


def test_the_recorders_history_fails_verify_and_bake_removes_it(tmp_path):
    node = StandInNode(tmp_path / "root")
    bake(node.root, CAPTURE)
    baked = contents(node.root)
    for ending in ("", "-journal", ".damaged"):
        node.write(paths.HISTORY + ending, "the builder's pods")
    os.truncate(node.path(f"{paths.HISTORY}.damaged"), MAX_FILE_BYTES + 1)
    check = verdict(node, "image_holds_no_state_of_another_node")
    assert (check["status"], paths.HISTORY in check["detail"]) == ("fail", True)
    bake(node.root, CAPTURE)
    assert contents(node.root) == baked
