"""Finds the kubeconfigs, private keys and tokens that every copy of an image would hold."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from nodetune.node.linux.tree import ImageRoot

_HOMES = ("/root", "/home/*")


@dataclass(frozen=True)
class _Places:
    files: Sequence[str]  # each is a secret, unless it is empty
    searched: Sequence[str] = ()  # each is one if it has a private key or a token in it


_OF_A_CLUSTER = _Places(
    files=(
        "/etc/kubernetes/*admin.conf",
        "/etc/kubernetes/*kubelet.conf",
        "/etc/kubernetes/controller-manager.conf",
        "/etc/kubernetes/scheduler.conf",
        "/etc/kubernetes/pki/*.key",
        "/etc/kubernetes/pki/*/*.key",
        "/etc/rancher/k3s/k3s.yaml",
        "/etc/rancher/rke2/rke2.yaml",
        "/etc/rancher/node/password",
        "/var/lib/etcd/member/snap/db",
        "/var/lib/kubelet/pki/kubelet-client*.key",
        "/var/lib/kubelet/pki/kubelet-*.pem",
        "/var/lib/kubelet/pods/*/volumes/*/*/token",
        "/var/lib/rancher/*/agent/*.key",
        "/var/lib/rancher/*/server/*token",
        "/var/lib/rancher/*/server/tls/*.key",
        *(f"{home}/.kube/config" for home in _HOMES),
    ),
    searched=(
        "/etc/kubernetes/*",
        "/etc/kubernetes/*/*",
        "/etc/rancher/*/config.yaml",
        "/etc/rancher/*/config.yaml.d/*",
        "/etc/systemd/system/k3s*.env",
        "/var/lib/kubelet/*kubeconfig*",
        *(f"{home}/.kube/*" for home in _HOMES),
    ),
)
_OTHERS = _Places(
    files=(
        "/etc/munge/munge.key",
        "/etc/nodetune/tls.key",
        "/etc/nodetune-metrics/tls.key",
        "/etc/nodetune-metrics/token",
        "/var/lib/kubelet/pki/kubelet.key",
    ),
    searched=(
        "/etc/pki/tls/private/*",
        "/etc/ssl/private/*",
        *(f"{home}/.ssh/*" for home in _HOMES),
    ),
)
_HOST_KEYS = _Places(files=("/etc/ssh/ssh_host_*_key",))
_SECRET = re.compile(
    rb"""(?mx) PRIVATE\ KEY-----
    | ^[^\#\n]*? (?:token|TOKEN|client-key-data) ["']? [ \t]* [:=] [ \t]* ["']? [\w+/]"""
)
_MOST_SEARCHED_BYTES = 1 << 20
_CLOUD_INIT_UNITS = ("cloud-init.target", "cloud-init.service", "cloud-init-network.service")


@dataclass(frozen=True)
class Secrets:
    """Paths in an image. What is in them is never kept."""

    of_a_cluster: list[str]
    others: list[str]
    host_keys: list[str]
    unread: list[str]  # may hold more


def find(image: ImageRoot, credentials: Sequence[str], token_files: Sequence[str]) -> Secrets:
    """Search an image. It may keep its kubelet's `credentials` and the metrics' token elsewhere."""
    search = _Search(image.prefix or "/")
    beside_tokens = [posixpath.join(posixpath.dirname(path), "tls.key") for path in token_files]
    return Secrets(
        search.secrets(_OF_A_CLUSTER, credentials),
        search.secrets(_OTHERS, [*token_files, *beside_tokens]),
        search.secrets(_HOST_KEYS),
        search.unread(),
    )


def replaces_host_keys(image: ImageRoot) -> bool:
    """Return whether cloud-init will delete the SSH host keys, as it does by default."""
    masked = any(
        image.link(f"/etc/systemd/system/{unit}") == "/dev/null" for unit in _CLOUD_INIT_UNITS
    )
    disabled = image.read("/etc/cloud/cloud-init.disabled") is not None
    if masked or disabled or image.read("/usr/bin/cloud-init") is None:
        return False
    # A later file's key replaces an earlier one's.
    files = ["/etc/cloud/cloud.cfg", *image.glob("/etc/cloud/cloud.cfg.d/*.cfg")]
    config = b"\n".join(image.read(path) or b"" for path in files).decode(errors="replace")
    config = re.sub(r"(?m)(^|[ \t])#.*", "", config)
    deletes = re.findall(r"(?m)^ssh_deletekeys:\s*['\"]?(\w+)", config) or ["true"]
    modules = re.findall(r"(?m)^cloud_init_modules:(.*(?:\n(?![a-z]).*)*)", config) or ["ssh"]
    has_module = re.search(r"(?<![\w-])ssh(?![\w-])", modules[-1])
    return bool(has_module) and deletes[-1].lower() in ("true", "yes", "on", "1")


class _Search(ImageRoot):
    """An image, with a note of each place that this user may not read."""

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._denied: set[str] = set()

    def secrets(self, places: _Places, more_files: Sequence[str] = ()) -> list[str]:
        named = self._files([*places.files, *more_files])
        searched = self._files(places.searched) - named
        return sorted([*named, *filter(self._has_a_secret, searched)])

    def unread(self) -> list[str]:
        """Return the places that were denied, without those inside another."""
        folders = tuple(f"{path}/" for path in self._denied)
        return sorted(path for path in self._denied if not path.startswith(folders))

    def _names(self, resolved: str) -> list[str]:
        try:
            return os.listdir(self._path(resolved))
        except PermissionError:
            self._denied.add(resolved)
        except OSError:
            pass
        return []

    def _files(self, patterns: Sequence[str]) -> set[str]:
        paths = {path for pattern in patterns for path in self.glob(pattern)}
        return set(filter(self._has_content, paths))

    def _has_content(self, path: str) -> bool:
        real = self._path(self.resolve(path))
        try:
            return os.path.getsize(real) > 0 and os.path.isfile(real)
        except PermissionError:
            self._denied.add(path)
        except OSError:
            pass
        return False

    def _has_a_secret(self, path: str) -> bool:
        try:
            with open(self.real(path), "rb") as file:
                return bool(_SECRET.search(file.read(_MOST_SEARCHED_BYTES)))
        except OSError:
            self._denied.add(path)
            return False
