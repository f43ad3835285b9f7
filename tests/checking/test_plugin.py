"""The pytest plugin in a user's own pytest, loaded by the entry point that pyproject.toml gives."""

import os
import subprocess
import sys
import tomllib

import pytest

from nodetune import pytest_plugin
from nodetune.files.resources import PACKAGE, shipped
from nodetune.model.errors import NodetuneError


@pytest.fixture
def run_pytest(tmp_path):
    project = tomllib.loads((PACKAGE.parents[1] / "pyproject.toml").read_text())["project"]
    [(name, module)] = project["entry-points"]["pytest11"].items()
    (installed := tmp_path / "installed/plugin-1.dist-info").mkdir(parents=True)
    (installed / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[pytest11]\n{name} = {module}\n")
    path = os.pathsep.join([str(PACKAGE.parent), str(installed.parent)])

    def run(*arguments, source="", **environment):
        (tmp_path / "test_own.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
        environment = os.environ | {"PYTHONPATH": path} | environment
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        return (done.stdout + done.stderr).decode()

    return run


def test_it_imports_almost_nothing_and_leaves_other_tests_alone(run_pytest):
    source = """
import pytest, sys
@pytest.fixture
def pod_probe(): pass
def test_imports(pod_probe):
    loaded = {name for name in sys.modules if name.startswith(("nodetune.", "gevent"))}
    modules = {name for name in loaded if not hasattr(sys.modules[name], "__path__")}
    assert modules == {
        "nodetune.model.errors", "nodetune.node.probes.results", "nodetune.pytest_plugin"
    }
def test_no_gevent_once_in_use():
    import nodetune.checking.context, nodetune.checking.relay
    assert "gevent" not in sys.modules
"""
    assert "2 passed" in run_pytest("--nodetune-quick", source=source)


def test_it_refuses_the_implicit_local_host(run_pytest):
    names = ("tuned_node", "jitter_probe", "pod_probe")
    said = run_pytest(source="".join(f"def test_{name}({name}): pass\n" for name in names))
    assert ("3 errors" in said, "name the nodes to check" in said) == (True, True)


@pytest.mark.parametrize("environment", [{}, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}])
def test_the_suite_takes_the_plugins_options_with_and_without_autoload(run_pytest, environment):
    suite = [
        shipped("verify"),
        "--collect-only",
        "--hosts=ssh://127.0.0.1",
        "--nodetune-allow-skip=pods",
    ]
    said = run_pytest(*suite, "--nodetune-quick", "--nodetune-profile=training", **environment)
    assert ("test_kubelet_is_healthy" in said, "noisy_control" in said) == (True, False), said
    assert "absent.toml" in run_pytest(*suite, "--nodetune-profile=absent.toml", **environment)


def test_a_probe_that_cannot_run_advises_an_option_that_pytest_takes(pytestconfig):
    def probe():
        raise NodetuneError("it needs root")

    with pytest.raises(pytest.fail.Exception, match=r"\(--nodetune-allow-skip jitter accepts"):
        pytest_plugin._measure(probe, "jitter", pytestconfig)
