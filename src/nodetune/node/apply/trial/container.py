"""Starts one short container through the node's runtime, with nothing to pull."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from typing import Any

import tomlkit

from nodetune.model.errors import NodetuneError
from nodetune.node.linux import commands
from nodetune.node.pods import sandbox_image
from nodetune.node.pods.listing import ctr
from nodetune.node.runtime.containerd import Containerd
from nodetune.node.runtime.crio import Crio
from nodetune.node.runtime.runtime import Runtime, socket_path

NAME = "nodetune-trial"
_TIMEOUT_S = 90
# Beside ctr's own namespaces, a pod has a cgroup from systemd, limits and a seccomp filter.
_AS_A_POD = (
    "--runc-systemd-cgroup",
    "--cgroup=system.slice:nodetune:trial",
    f"--memory-limit={128 << 20}",
    "--cpu-quota=100000",
    "--cpu-period=100000",
    "--seccomp",
)
_HOST_PROGRAMS = ("/usr", "/bin", "/lib", "/lib64")
_POD, _NODE = 0, 2  # CRI's modes of a namespace


class CannotTry(Exception):
    """No container can be tried, which says nothing about the runtime. The text says why."""


def start(runtime: Runtime | None) -> None:
    """Run a container and remove it. Raise NodetuneError if the runtime does not start it."""
    with tempfile.TemporaryDirectory(prefix=f"{NAME}-") as folder:
        if isinstance(runtime, Containerd):
            _with_containerd(runtime, folder)
        elif isinstance(runtime, Crio):
            _with_crio(runtime, folder)
        else:
            raise CannotTry("nodetune does not know the kubelet's runtime")


def _with_containerd(runtime: Containerd, empty_folder: str) -> None:
    client = ctr()
    if runtime.has_own_unit and runtime.configured_socket():
        client += ["--address", socket_path(runtime.configured_socket())]
    _require_program(client[0])
    options = [*_AS_A_POD, *_configured_options(runtime)]
    for path in filter(os.path.isdir, _HOST_PROGRAMS):
        options.append(
            f"--mount=type=bind,src={os.path.realpath(path)},dst={path},options=rbind:ro"
        )
    try:
        root = [sandbox_image.find(runtime.print_config_command(), [])]
    except NodetuneError:  # a new node has yet to pull it
        root = ["--rootfs", empty_folder]
    try:
        shell = [os.path.realpath("/bin/sh"), "-c", "exit"]
        _run([*client, "run", "--rm", "--null-io", *options, *root, NAME, *shell])
    except NodetuneError:
        for removal in (["tasks", "delete", "--force"], ["containers", "delete"]):
            with contextlib.suppress(NodetuneError):  # there may be none
                _run([*client, *removal, NAME])
        raise


def _configured_options(runtime: Containerd) -> list[str]:
    """Return the snapshotter and the runc that pods get. ctr does not read them by itself."""
    try:
        config = tomlkit.parse(commands.run(runtime.print_config_command(), _TIMEOUT_S)).unwrap()
    except (NodetuneError, tomlkit.exceptions.TOMLKitError):  # then the defaults are tried
        return []
    # containerd 1 has these settings in one CRI plugin, and containerd 2 in two.
    settings: dict[str, Any] = {}
    for name, plugin in config.get("plugins", {}).items():
        if "cri" in name.split("."):
            settings.update({**plugin, **plugin.get("containerd", {})})
    default = settings.get("runtimes", {}).get(settings.get("default_runtime_name", "runc"), {})
    values = {
        "snapshotter": default.get("snapshotter") or settings.get("snapshotter"),
        "runc-binary": default.get("options", {}).get("BinaryName"),
    }
    return [f"--{flag}={value}" for flag, value in values.items() if value]


def _with_crio(runtime: Crio, folder: str) -> None:
    _require_program("crictl")
    try:
        sandbox_image.find(runtime.print_config_command(), runtime.list_images_command())
    except NodetuneError as error:
        raise CannotTry(str(error)) from None
    # A pod that shares its processes gets an infra container. CNI may need the API server.
    namespaces = {"pid": _POD, "network": _NODE}
    pod = {
        "metadata": {"name": NAME, "namespace": NAME, "uid": os.path.basename(folder)},
        "linux": {"security_context": {"namespace_options": namespaces}},
    }
    with open(f"{folder}/pod.json", "w") as file:
        json.dump(pod, file)
    endpoint = socket_path(runtime.configured_socket() or "/run/crio/crio.sock")
    client = ["crictl", "--runtime-endpoint", f"unix://{endpoint}", f"--timeout={_TIMEOUT_S}s"]
    sandbox = _run([*client, "runp", file.name]).strip()
    with contextlib.suppress(NodetuneError):  # the kubelet also removes pods that it does not know
        _run([*client, "rmp", "--force", sandbox])


def _require_program(name: str) -> None:
    if not shutil.which(name):
        raise CannotTry(f"{name} is not installed")


def _run(command: list[str]) -> str:
    try:
        return commands.run(command, _TIMEOUT_S)
    except NodetuneError as error:
        # The long command would hide the runtime's own words.
        raise NodetuneError(str(error).replace(" ".join(command), command[0])) from None
