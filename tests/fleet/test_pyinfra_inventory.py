"""Commands on an inventory. Only reading ones ever reach `@local`."""

import json
import socket
import subprocess
import sys
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from nodetune.files.resources import shipped
from nodetune.fleet import bundle
from nodetune.fleet.host_config import HostConfig
from nodetune.model.errors import InputError
from tests import forks

needs_node_python = pytest.mark.skipif(
    not Path(bundle.NODE_PYTHON).exists(), reason=f"there is no {bundle.NODE_PYTHON} here"
)


@pytest.fixture
def unreachable(tmp_path):
    """An inventory whose host is a loopback port that we hold, and do not listen on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        data = {"ssh_hostname": "127.0.0.1", "ssh_port": held.getsockname()[1]}
        (tmp_path / "hosts.py").write_text(f"gpus = [('<b>gpu-1', {data!r})]\n")
        yield tmp_path / "hosts.py"


@pytest.mark.parametrize("command", [["apply", "--dry"], ["rollback", "--dry"], ["status"]])
def test_an_unreachable_host_fails(nodetune, unreachable, command):
    done = nodetune(*command, unreachable, "--json")
    host = json.loads(done.stdout)["hosts"]["<b>gpu-1"]
    assert (done.returncode, host["state"], host["changes"], host["pending"]) == (
        1,
        "failed",
        [],
        [],
    )
    assert "unreachable" in host["error"]


def test_verify_fails_an_unreachable_host_in_every_report(nodetune, unreachable, tmp_path):
    junit, html = tmp_path / "junit.xml", tmp_path / "report.html"
    done = nodetune("verify", unreachable, "--json", "--junit", junit, "--html", html)
    first, *rest = json.loads(done.stdout)["hosts"]["<b>gpu-1"]["checks"]
    assert (done.returncode, first["id"], first["status"]) == (1, "node_can_be_examined", "fail")
    assert "pass" not in {check["status"] for check in rest}
    assert "unreachable" in ElementTree.parse(junit).find(".//failure").get("message")
    assert "&lt;b&gt;gpu-1" in html.read_text()
    assert "<b>gpu-1" not in html.read_text()


def test_a_limit_that_matches_nothing_is_bad_input(nodetune, unreachable):
    done = nodetune("status", unreachable, "--limit", "cpus")
    assert (done.returncode, "matches no host" in done.stderr) == (2, True)


def test_the_suite_without_a_host_is_an_error():
    command = [sys.executable, "-m", "pytest", shipped("verify"), "--collect-only"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "name the nodes" in done.stderr) == (4, True)


@needs_node_python
def test_profiles_merge_from_file_then_group_then_host(nodetune, tmp_path):
    (tmp_path / "group_data").mkdir()
    (tmp_path / "group_data/all.py").write_text("nodetune = {'cpus': {'isolation': 'none'}}")
    (tmp_path / "site.toml").write_text("[cpus]\nisolation = 'domain'\npartition = true")
    host = ("@local", {"nodetune": {"cpus": {"partition": False}}})
    (tmp_path / "hosts.py").write_text(f"gpus = [{host!r}]")
    script = (
        "from nodetune.fleet import pyinfra_inventory, host_config; import pathlib;"
        "host = pyinfra_inventory.load('hosts.py')[0].host;"
        "cpus = host_config.HostConfig.of(host, pathlib.Path('site.toml')).profile.cpus;"
        "print(cpus.isolation, cpus.partition)"
    )
    assert forks.output_of("-c", script, cwd=tmp_path) == "none False\n"
    done = nodetune("plan", "hosts.py", "--profile", "site.toml", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["hosts"]["@local"]["kernel_args"] == []


def test_every_host_of_the_example_fleet_has_a_profile():
    script = (
        "import sys; from nodetune.fleet import pyinfra_inventory, host_config;"
        "remotes = pyinfra_inventory.load(sys.argv[1]);"
        "found = [host_config.HostConfig.of(r.host).profile for r in remotes];"
        "print([(p.cpus.partition, p.cpus.nohz_full, p.cpus.housekeeping_cores) for p in found])"
    )
    said = forks.output_of("-c", script, shipped("inventory") / "fleet.py")
    training, inference = (True, False, None), (True, True, None)
    assert said == f"{[training, training, inference, (True, True, 4), (False, True, None)]}\n"


@needs_node_python
def test_a_capture_holds_hardware_only(nodetune, tmp_path):
    assert nodetune("capture", "@local", "--out", tmp_path).returncode == 0
    with tarfile.open(tmp_path / "@local.tar.gz") as tar:
        names = [name for name in tar.getnames() if name != "nodetune-capture.json"]
    assert "sys/devices/system/cpu/online" in names
    assert all(
        name.startswith(("sys/devices/", "sys/bus/pci/", "proc/irq/", "proc/interrupts"))
        for name in names
    )


def test_this_machine_is_not_tuned_without_consent(node):
    HostConfig(None, allow_restarts=True, allow_local=False).require_remote(node.platform())
    node.write(
        "/proc/sys/kernel/random/boot_id", Path("/proc/sys/kernel/random/boot_id").read_text()
    )
    with pytest.raises(InputError, match="--allow-local"):
        HostConfig(None, allow_restarts=True, allow_local=False).require_remote(node.platform())
    HostConfig(None, allow_restarts=False, allow_local=True).require_remote(node.platform())
