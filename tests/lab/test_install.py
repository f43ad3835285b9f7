"""nodetune as users install it, run from outside the checkout. Only the last test needs a VM."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nodetune.fleet import bundle

CHECKOUT = Path(__file__).parents[2]
FORMATS = CHECKOUT / "tests/formats/v1"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """It is built from the sdist, which lies beside it."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def install(wheel, tmp_path_factory):
    """Replaces nodetune in a venv that has its default dependencies, and returns the venv's bin."""
    venv = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip_install = [venv / "bin/python", "-I", "-m", "pip", "install", "-q"]
    subprocess.run([*pip_install, wheel], check=True)

    def replace(*source):
        subprocess.run([*pip_install, "--no-deps", "--force-reinstall", *source], check=True)
        return venv / "bin"

    return replace


@pytest.mark.core
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_plans_bakes_and_verifies_an_image(install, wheel, node, tmp_path, source):
    programs = install(wheel if source == "wheel" else f"git+{CHECKOUT.as_uri()}")

    def nodetune(*arguments, expect=0):
        command = [programs / "python", "-I", programs / "nodetune", *arguments, "--json"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == expect, done.stdout + done.stderr
        return json.loads(done.stdout)

    def failed_checks(*, expect):
        [image] = nodetune("verify", "--root", node.root, expect=expect)["hosts"].values()
        return [check["id"] for check in image["checks"] if check["status"] == "fail"]

    machine = ("--machine", FORMATS / "capture.tar.gz", "--profile", "training")
    [plan] = nodetune("plan", *machine)["hosts"].values()
    [baked] = nodetune("bake", "--root", node.root, *machine)["hosts"].values()
    assert baked["state"] == "changed"
    assert f"irqaffinity={plan['housekeeping']}" in node.read("/boot/grub/grub.cfg")
    assert failed_checks(expect=0) == []
    node.path("/etc/kubernetes/kubelet.conf.d/90-nodetune.conf").unlink()
    assert failed_checks(expect=1)
    assert [*nodetune("gpu", "diagnose", FORMATS / "trace.csv")["gpus"]] == ["GPU-a", "GPU-b"]


@pytest.mark.core
def test_every_kind_of_install_gives_one_zipapp_whatever_libraries_it_has(install, wheel, tmp_path):
    copy = tmp_path / "checkout"
    shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".*", "build", "tests"))
    install("tomlkit==0.13.0")
    script = "import sys, nodetune.fleet.bundle as b; sys.stdout.buffer.write(b.zipapp())"
    for source in ([wheel], [next(wheel.parent.glob("*.tar.gz"))], ["--editable", copy]):
        python = install(*source) / "python"
        assert subprocess.check_output([python, "-I", "-c", script]) == bundle.zipapp(), source


def test_it_plans_applies_and_verifies_a_node(install, wheel, lab):
    lab.program = (install(wheel) / "nodetune",)
    profile = ("--profile", "lowest-latency")
    assert lab.nodetune("plan", *profile)["housekeeping"] == "0-1"
    assert lab.nodetune("apply", *profile, "--reboot", "--yes")["state"] == "changed"
    [running] = [word for word in lab.run("cat /proc/cmdline").split() if "isolcpus" in word]
    assert running.startswith("isolcpus=domain")
    assert "pods" in lab.nodetune("verify")["measurements"]
