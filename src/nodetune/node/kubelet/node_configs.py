"""Reads EKS NodeConfigs as nodeadm does, and foresees the kubelet files that it makes of them."""

from __future__ import annotations

import base64
import contextlib
import email
import json
import posixpath
import re
import zlib
from dataclasses import replace
from typing import Any

from nodetune.model import paths
from nodetune.model.documents import merge
from nodetune.model.errors import NodetuneError
from nodetune.model.snapshot import Snapshot, to_bytes
from nodetune.node.linux.collecting import add_files
from nodetune.node.linux.reads import Reads
from nodetune.node.linux.service import Service
from nodetune.node.linux.tree import MAX_FILE_BYTES, Tree

_FOLDER = "/etc/eks/nodeadm.d"
_UNITS = ("nodeadm-config.service", "nodeadm-run.service")
# The merged NodeConfig of this boot, user data included. Releases before October 2025 have none.
CACHE = "/run/eks/nodeadm/config.json"
_GZIP = 16 + zlib.MAX_WBITS
_ENVIRONMENT = "/etc/eks/kubelet/environment"
_CONFIG = "/etc/kubernetes/kubelet/config.json"
# It holds the user's `kubelet.config`. Releases before June 2025 number it 00.
USER_DROP_INS = f"{_CONFIG}.d/[04]0-nodeadm.conf"
# What nodeadm's own configuration says about the settings that concern us.
_DEFAULTS = {"cgroupRoot": "/", "kubeReservedCgroup": "/runtime", "systemReservedCgroup": "/system"}


def collect(snapshot: Snapshot, tree: Tree) -> None:
    Reads(files=[CACHE, USER_DROP_INS.replace("[04]", "*")], services=_UNITS).add_to(snapshot, tree)
    for source in dict.fromkeys([_FOLDER, *_sources(snapshot)]):
        add_files(snapshot, tree, source, f"{source}/*")


def read(snapshot: Snapshot) -> list[tuple[str, dict[str, Any]]]:
    """Return the path and the `spec` of each NodeConfig on the disk, in nodeadm's order."""
    found = []
    for source in _sources(snapshot):
        names = [n for n in snapshot.children(source) if re.search(r"(?i)\.(ya?ml|json)$", n)]
        for path in [source, *(f"{source}/{name}" for name in names)]:
            if path in snapshot.files and path not in paths.RETIRED_FILES:
                found += [(path, spec) for spec in specs_in(snapshot, path)]
    return found


def specs_in(snapshot: Snapshot, path: str) -> list[dict[str, Any]]:
    """Return the `spec` of a NodeConfig, or of each one in a MIME document."""
    content = to_bytes(snapshot.files[path])
    message = email.message_from_bytes(content)
    if not message.is_multipart():
        return [_spec(content, path)]
    parts = [p for p in message.walk() if p.get_content_type() == "application/node.eks.aws"]
    return [_spec(_unpacked(to_bytes(str(part.get_payload())), path), path) for part in parts]


def provisioned(snapshot: Snapshot, specs: list[dict[str, Any]]) -> Snapshot:
    """Return the snapshot with the kubelet's files as nodeadm would write them from these specs."""
    config: dict[str, Any] = {}
    flags: list[object] = []
    for spec in specs:
        config = merge(config, section(spec, "kubelet", "config") or {})
        flags += section(spec, "kubelet", "flags") or []
    stale = snapshot.matching(USER_DROP_INS) if config else []
    files = {path: text for path, text in snapshot.files.items() if path not in stale}
    header = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}
    files[_CONFIG] = json.dumps({**header, **_DEFAULTS})
    if config:
        files[f"{_CONFIG}.d/40-nodeadm.conf"] = json.dumps({**header, **config}, default=str)
        flags.insert(0, f"--config-dir={_CONFIG}.d")
    files[_ENVIRONMENT] = " ".join([f"NODEADM_KUBELET_ARGS=--config={_CONFIG}", *map(str, flags)])
    return replace(snapshot, files=files)


def section(spec: dict[str, Any], program: str, key: str) -> Any:
    return (spec.get(program) or {}).get(key)


def _sources(snapshot: Snapshot) -> list[str]:
    """Return the files and folders that nodeadm's units name. Older releases name none."""
    services = [service for unit in _UNITS if (service := Service.read(snapshot, unit))]
    commands = " ".join(word for service in services for word in service.command)
    lists = re.findall(r"(?:--config-source|-c)[= ](\S+)", commands)
    named = re.findall(r"file://(/[^,]+)", ",".join(lists))
    # A source that both passes name counts where the second has it.
    unique = dict.fromkeys(posixpath.normpath(path) for path in reversed(named))
    # The script in an image's user data can name the folder, too.
    if (snapshot.facts.get("image") or not services) and _FOLDER not in unique:
        return [_FOLDER, *reversed(unique)]
    return [*reversed(unique)]


def _unpacked(content: bytes, path: str) -> bytes:
    with contextlib.suppress(ValueError):
        content = base64.b64decode(re.sub(rb"[\r\n]", b"", content), validate=True)
    if not content.startswith(b"\x1f\x8b"):
        return content
    try:
        return zlib.decompressobj(_GZIP).decompress(content, MAX_FILE_BYTES)
    except zlib.error:
        raise NodetuneError(f"{path} has a damaged gzip part, so nodeadm would fail") from None


def _spec(content: bytes, path: str) -> dict[str, Any]:
    # Imported late: a snapshot imports this on nodes that have no libraries.
    import yaml

    try:
        # nodeadm reads only the first document. YAML forbids the tabs that JSON may have.
        is_json = content.lstrip().startswith(b"{")
        document = json.loads(content) if is_json else next(yaml.safe_load_all(content), None)
        spec: dict[str, Any] = document.get("spec") or {}  # type: ignore[union-attr]
        shapes = {("kubelet", "config"): dict, ("kubelet", "flags"): list}
        shapes["containerd", "config"] = str
        if all(isinstance(section(spec, *at) or kind(), kind) for at, kind in shapes.items()):
            return spec
    except (ValueError, AttributeError, RecursionError, yaml.YAMLError):
        pass  # the error's own text quotes the line, which can hold a password
    raise NodetuneError(f"{path} is not a valid NodeConfig, so nodeadm would fail")
