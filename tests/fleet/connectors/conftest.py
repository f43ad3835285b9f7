import pytest

from tests.stand_ins.pod_api import StandInPodApi

NODES = {
    "gpu-0": {"gpu": "true", "pool": "canary"},
    "gpu-1": {"gpu": "true", "pool": "main"},
    "cpu-0": {"pool": "canary"},
    "control": {"pool": "canary", "node-role.kubernetes.io/control-plane": ""},
}


@pytest.fixture
def api(tmp_path, monkeypatch):
    """A stand-in API server, which the test's child processes use."""
    with StandInPodApi(tmp_path, NODES) as api:
        monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig))
        monkeypatch.chdir(tmp_path)
        yield api
