"""pyinfra INVENTORY deploys/provision.py: makes a bare Debian 12 or 13 host a tuned node.

It installs containerd and the kubelet, and NVIDIA's driver and container toolkit where there is a
GPU. It then tunes the host and reboots it. `kubeadm join` is left to you. A host that runs work is
refused.

Optional inventory data: `kubernetes_version`, `kubernetes_apt_source` for a mirror, and
`sandbox_image`.
"""

from collections.abc import Iterator

from pyinfra import host, logger
from pyinfra.api import FunctionCommand, operation
from pyinfra.api.command import PyinfraCommand
from pyinfra.context import state
from pyinfra.facts.server import Arch, Command, KernelVersion, OsRelease
from pyinfra.operations import apt, files, server, systemd

from nodetune import facts, operations
from nodetune.fleet import containerd_settings
from nodetune.fleet.node_call import CallCommand
from nodetune.model.errors import NodetuneError
from nodetune.node.runtime import containerd_file

KUBERNETES = f"https://pkgs.k8s.io/core:/stable:/v{host.data.get('kubernetes_version', '1.34')}/deb"
KEYRING = "/usr/share/keyrings/kubernetes.asc"
NVIDIA = "https://developer.download.nvidia.com/compute/cuda/repos"
# From sysfs, since a bare host has neither lspci nor the Python that facts.Topology needs.
COUNT_GPUS = (
    "for device in /sys/bus/pci/devices/*; do echo $(cat $device/vendor $device/class); done "
    "| grep -c '^0x10de 0x03' || true"
)
CONFIG = "/etc/containerd/config.toml"
# The file as Debian ships it is not the site's, and looks for CNI plugins where none installs them.
READ_SITE_CONFIG = (
    f"if [ -e {CONFIG} ] && ! dpkg-query -W -f '${{Conffiles}}' containerd "
    f'| grep -qF "{CONFIG} $(md5sum < {CONFIG} | cut -c -32)"; then cat {CONFIG}; fi'
)


def refusal(reason: str) -> FunctionCommand:
    """Return a command that fails this host. An exception would end the deploy on every host."""
    if state.is_executing:
        logger.error(f"{host.print_prefix}{reason}")
    else:
        logger.warning(f"{host.print_prefix}unless that changes, it will be refused: {reason}")
    # pyinfra heeds the result only of a function that takes these two.
    return FunctionCommand(lambda state, host: False, [], {})


@operation()
def no_work() -> Iterator[PyinfraCommand]:
    """Fail a host that runs work, or that cannot tell."""
    status = host.get_fact(facts.Status)
    if status is None:
        yield refusal("its work cannot be read")
    elif status["work"]:
        yield refusal(f"it runs {', '.join(status['work'])}; drain it first")


@operation()
def containerd_config(has_gpu: bool, sandbox_image: str | None) -> Iterator[PyinfraCommand]:
    """Add Kubernetes' settings to the site's own."""
    # The last line tells an empty file from a command that failed.
    found = host.get_fact(Command, f"{READ_SITE_CONFIG} && echo && echo end", _ignore_errors=True)
    if not (found or "").endswith("\nend"):
        yield refusal(f"{CONFIG} cannot be read")
        return
    text = found.removesuffix("\nend")
    try:
        wanted = containerd_settings.for_kubernetes(
            text, has_gpu=has_gpu, sandbox_image=sandbox_image
        )
    except NodetuneError as error:
        yield refusal(str(error))
        return
    if wanted != text:
        # The text can hold registries' passwords, so it comes on standard input.
        yield CallCommand(containerd_file.replace.bind(CONFIG, wanted))


def lacks_python() -> bool:
    return not host.get_fact(Command, "ls /usr/bin/python3 2> /dev/null || true")


def can_reboot() -> bool:
    status = host.get_fact(facts.Status)
    return status["reboot_required"] and not status["work"]


has_gpu = int(host.get_fact(Command, COUNT_GPUS)) > 0
mirror = host.data.get("kubernetes_apt_source")

# A host can list its work only with Python, whose installation disturbs none.
apt.packages(name="Python", packages=["python3"], update=True, _if=lacks_python)
no_work(name="The host is free")

apt.packages(
    name="containerd",
    packages=["containerd", *([] if mirror else ["ca-certificates", "curl"])],
    update=True,
    cache_time=24 * 3600,
)
if not mirror:
    files.download(name="Kubernetes' key", src=f"{KUBERNETES}/Release.key", dest=KEYRING)
source = apt.repo(
    name="Kubernetes' packages",
    src=mirror or f"deb [signed-by={KEYRING}] {KUBERNETES}/ /",
    filename="kubernetes",
)
apt.update(_if=source.did_change)
apt.packages(name="The kubelet", packages=["kubelet", "kubeadm"])

if has_gpu:
    release = host.get_fact(OsRelease)["version_id"]
    processor = "sbsa" if host.get_fact(Arch) == "aarch64" else "x86_64"
    keyring = apt.deb(
        name="NVIDIA's packages",
        src=f"{NVIDIA}/debian{release}/{processor}/cuda-keyring_1.1-1_all.deb",
    )
    apt.update(_if=keyring.did_change)
    headers = f"linux-headers-{host.get_fact(KernelVersion)}"
    apt.packages(
        name="NVIDIA's driver and container toolkit",
        packages=[headers, "nvidia-open", "nvidia-container-toolkit"],
    )

no_work(name="The host is still free")
runtime = containerd_config(
    name="containerd's configuration",
    has_gpu=has_gpu,
    sandbox_image=host.data.get("sandbox_image"),
)
systemd.service(service="containerd", restarted=True, _if=runtime.did_change)
server.sysctl(
    key="net.ipv4.ip_forward", value=1, persist=True, persist_file="/etc/sysctl.d/k8s.conf"
)
systemd.service(service="kubelet", running=None, enabled=True)

operations.tune(name="Tuning")
server.reboot(name="Reboot into the kernel arguments", reboot_timeout=900, _if=can_reboot)
