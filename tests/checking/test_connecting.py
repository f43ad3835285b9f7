"""How plain pytest reaches hosts."""

import os
import socket
import subprocess
import sys

import pytest

from tests.stand_ins.pod_api import StandInPodApi

NODES = {"gpu-0": {"gpu": "true", "pool": "canary"}, "gpu-1": {"gpu": "true", "pool": "main"}}


@pytest.fixture
def api(tmp_path, monkeypatch):
    with StandInPodApi(tmp_path, NODES) as api:
        monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig))
        yield api


@pytest.fixture
def run(tmp_path):
    def run_one(hosts, check="def test_it(host): assert host.run('true').succeeded"):
        (tmp_path / "test_site.py").write_text(check)
        command = [sys.executable, "-m", "pytest", "-c", os.devnull, "-pno:cacheprovider"]
        done = subprocess.run(
            [*command, f"--hosts={hosts}", "test_site.py"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        return done.returncode, done.stdout + done.stderr

    return run_one


def test_a_selector_keeps_its_commas(api, run):
    status, said = run("@kubernetes/gpu=true,pool=canary")
    assert [pod["spec"]["nodeName"] for pod in api.created] == ["gpu-0"]
    assert (status, api.pods) == (0, {}), said


def test_a_pod_that_cannot_be_removed_fails_the_run(api, run):
    api.before = lambda method, name: 403 if method == "DELETE" else None
    status, said = run("@kubernetes/gpu-0")
    [name] = api.pods
    assert (status, f"kube-system/{name} may remain" in said) == (1, True)


def test_a_backend_that_checks_no_host_key_is_refused(run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, said = run(f"127.0.0.1:{deaf.getsockname()[1]}", "def test_it(tuned_node): pass")
    assert (status, "checks no host key" in said) == (1, True)
