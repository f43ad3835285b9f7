"""nodetune as users install it, run from outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nodetune.fleet import bundle

CHECKOUT = Path(__file__).parents[2]


def wheel_through_sdist(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize(
    ("source", "profile", "argument"),
    [
        (wheel_through_sdist, "lowest-latency", "isolcpus=domain"),
        (git_url, "inference", "isolcpus=managed_irq"),
    ],
)
def test_it_plans_applies_and_verifies(lab, tmp_path, source, profile, argument):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "-q", source(tmp_path)], check=True)
    lab.program = (tmp_path / "venv/bin/nodetune",)
    assert lab.nodetune("plan", "--profile", profile)["housekeeping"] == "0-1"
    assert lab.nodetune("apply", "--profile", profile, "--reboot", "--yes")["state"] == "changed"
    [running] = [word for word in lab.run("cat /proc/cmdline").split() if "isolcpus" in word]
    assert running.startswith(argument)
    assert "pods" in lab.nodetune("verify")["measurements"]


@pytest.mark.core
def test_every_kind_of_install_gives_one_zipapp_whatever_libraries_it_has(tmp_path):
    copy = tmp_path / "checkout"
    shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".*", "build", "tests"))
    wheel = wheel_through_sdist(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    install = [python, "-I", "-m", "pip", "install", "-q", "--no-deps", "--force-reinstall"]
    subprocess.run([*install, "tomlkit==0.13.0"], check=True)
    script = "import sys, nodetune.fleet.bundle as b; sys.stdout.buffer.write(b.zipapp())"
    for source in ([wheel], [next(tmp_path.glob("*.tar.gz"))], ["--editable", copy]):
        subprocess.run([*install, *source], check=True)
        assert subprocess.check_output([python, "-I", "-c", script]) == bundle.zipapp(), source
