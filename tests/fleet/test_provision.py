"""deploys/provision.py on a stand-in node whose packages are all installed."""

import hashlib
import tomllib

import pytest

from nodetune.files.resources import shipped
from nodetune.fleet.containerd_settings import for_kubernetes
from nodetune.model.documents import merge
from nodetune.model.errors import NodetuneError

CONFIG = "/etc/containerd/config.toml"
CRI = "io.containerd.grpc.v1.cri"
SITE = f"""# Ours
version = 2
root = "/data/containerd"

[plugins."{CRI}".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.internal.v1.opt"]
  path = "/data/opt"

[plugins."{CRI}".registry.configs."registry.example".auth]
  password = "hunter2"
"""
# Stands in for the operations that need apt, the network or a real boot.
WITHOUT_PACKAGES = """
import runpy
from pyinfra.operations import apt, files, server, systemd

def note(name):
    return lambda **given: server.shell(f"echo {name} >> /tmp/done", _if=given.get("_if", []))

apt.packages = apt.repo = apt.update = apt.deb = files.download = note("packages")
systemd.service = lambda service, **given: note(service)(**given)
server.sysctl = server.reboot = operations.tune = lambda **given: None
"""


@pytest.fixture
def provision(stock, deploy):
    for name in ("cut", "ls", "md5sum", "mkdir", "uname"):
        stock.path(f"/usr/bin/{name}").symlink_to(f"/host/usr/bin/{name}")
    stock.write("/usr/bin/dpkg-query", "#!/bin/sh\ncat /tmp/conffiles\n", 0o755)
    stock.write("/tmp/conffiles", f" {CONFIG} {'0' * 32}")
    stock.write("/tmp/done", "")
    stock.write("/etc/os-release", "VERSION_ID=13\n")
    stock.write(CONFIG, SITE, 0o600)
    script = f"{WITHOUT_PACKAGES}runpy.run_path({str(shipped('deploys') / 'provision.py')!r})"
    return lambda *options, expect=0: deploy(script, *options, expect=expect).stderr


def test_a_host_with_work_is_refused_before_any_change(stock, provision):
    stock.run_gpu_pod()
    assert "it runs the GPU pod jobs/trainer" in provision(expect=1)
    assert (stock.read("/tmp/done"), stock.read(CONFIG)) == ("", SITE)


def test_the_sites_settings_are_kept_and_a_second_run_restarts_nothing(stock, provision):
    provision()
    edited = stock.read(CONFIG)
    assert set(SITE.splitlines()) < set(edited.splitlines())
    assert tomllib.loads(edited)["plugins"][CRI]["enable_cdi"]
    assert stock.path(CONFIG).stat().st_mode & 0o777 == 0o600
    provision()
    assert (stock.read(CONFIG), stock.read("/tmp/done").count("containerd")) == (edited, 1)


def test_the_file_is_replaced_whole_and_never_rewritten_in_place(stock, provision):
    with stock.path(CONFIG).open() as old:
        provision()
        assert old.read() == SITE != stock.read(CONFIG)


def test_the_file_that_debian_ships_is_replaced(stock, provision):
    stock.write("/tmp/conffiles", f" {CONFIG} {hashlib.md5(SITE.encode()).hexdigest()}")
    provision()
    assert tomllib.loads(stock.read(CONFIG)).keys() == {"version", "plugins"}


def test_a_file_that_containerd_would_reject_is_not_put_in_place(stock, provision):
    stock.write("/usr/bin/containerd", "#!/bin/sh\nexit 1\n", 0o755)
    provision(expect=1)
    assert [path.read_text() for path in stock.path(CONFIG).parent.iterdir()] == [SITE]
    assert "containerd" not in stock.read("/tmp/done")


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("", CRI),
        (SITE, CRI),
        ('root = "/data"\n', "cri"),
        ("version = 3\n[plugins]\n[plugins.'a.b']\nc = 1\n", "io.containerd.cri.v1.runtime"),
    ],
)
def test_gpus_come_through_cdi_and_the_default_runtime_stays(text, table):
    edited = for_kubernetes(text, has_gpu=True, sandbox_image='a"b')
    config = tomllib.loads(edited)
    assert merge(config, tomllib.loads(text)) == config
    cri = config["plugins"][table]
    assert (cri["enable_cdi"], list(cri["containerd"])) == (True, ["runtimes"])
    runtimes = cri["containerd"]["runtimes"]
    assert [runtimes[name]["options"]["SystemdCgroup"] for name in ("runc", "nvidia")] == [True] * 2
    assert for_kubernetes(edited, has_gpu=True, sandbox_image='a"b') == edited


@pytest.mark.parametrize("text", ["[plugins", "version = 2\nplugins = 1", 'version = "2"'])
def test_a_damaged_file_is_an_error(text):
    with pytest.raises(NodetuneError, match="cannot be edited"):
        for_kubernetes(text, has_gpu=False, sandbox_image=None)
