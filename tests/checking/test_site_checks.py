"""A site's own checks, run as `verify --checks` runs them. Their commands run in a real shell."""

import time
from textwrap import dedent

import pytest

from nodetune.checking import runner
from nodetune.cli.verify.html import report_page
from nodetune.cli.verify.report import junit
from nodetune.model.errors import InputError, Unreachable
from nodetune.node.probes import shell
from nodetune.node.snapshots import live
from tests.cli.verify.test_report import text

EXAMPLE = '''
def test_loader_avoids_isolated_cpus(host, tuned_node):
    """The loader stays off the isolated CPUs.

    Fix: Set AllowedCPUs= on it.
    """
    cpus = host.check_output("systemctl show -P AllowedCPUs loader")
    assert cpus and tuned_node.plan.isolated.isdisjoint(cpus)
'''


@pytest.fixture
def site(tmp_path):
    def collect(source, options=("--nodetune-quick",), **others):
        (folder := tmp_path / "site").mkdir()
        for name, content in {"test_site": source, **others}.items():
            (folder / f"{name}.py").write_text(dedent(content))
        return runner.SiteChecks(folder, options)

    return collect


@pytest.fixture
def verdicts(host, site):
    """Runs one of our checks and then the site's, and returns each status and detail by id."""
    host.answers[shell.run] = shell.run

    def run(source, **others):
        checks = host.verify("-k", "kubelet_is_healthy", site=site(source, **others))["checks"]
        assert (checks[0]["id"], checks[0]["status"]) == ("kubelet_is_healthy", "pass")
        assert len({check["id"] for check in checks}) == len(checks)
        return {check["id"]: (check["status"], check["detail"]) for check in checks[1:]}

    return run


def test_a_site_check_passes_or_fails_in_every_report(host, site):
    checks = site(EXAMPLE)
    host.answers[shell.run] = [0, "0 4\n", ""]
    assert host.failures(site=checks) == {}
    assert host.calls.count(live.snapshot) == 1
    host.answers[shell.run] = [0, "0-3\n", ""]
    results = {"a": host.verify(site=checks)}
    detail = results["a"]["checks"][-1]["detail"]
    assert ("CpuSet('1-3,5-7')" in detail, "Profile(" in detail) == (True, False)
    for report in (text(results), report_page(results), junit(results).decode()):
        assert ("loader_avoids_isolated_cpus" in report, "0-3" in report) == (True, True)
    for report in (text(results), report_page(results)):
        assert "Expected: The loader stays off the isolated CPUs." in report
        assert "Fix: Set AllowedCPUs= on it." in report


def test_commands_give_their_exit_status_and_exact_output(verdicts, tmp_path):
    (tmp_path / "a file").write_bytes(bytes(range(256)))
    found = verdicts(f"""
        def test_status(host):
            done = host.run("echo out; printf err >&2; exit 42")
            assert (done.rc, done.stdout, done.stderr) == (42, "out\\n", "err")
            assert host.run("no-such-program").rc == 127
            assert host.backend.get_hostname() == "stand-in"
        def test_file(host):
            assert host.file("{tmp_path}/a file").content == bytes(range(256))
            assert not host.file("{tmp_path}/absent").exists
        def test_topology(tuned_node):
            assert (str(tuned_node.topology.online), len(tuned_node.topology.cores)) == ("0-7", 4)
        def test_flood(host):
            host.run("yes")
    """)
    assert found.pop("flood") == ("fail", "`yes` printed over the limit of 8 MiB")
    assert found == dict.fromkeys(["status", "file", "topology"], ("pass", ""))


def test_each_check_has_an_id_of_its_own(verdicts):
    source = """
        import pytest
        def test_kubelet_is_healthy(host): assert False, "theirs"
        def test_twice(): pass
        @pytest.mark.parametrize("unit", ["a", "b"])
        def test_unit(host, unit): assert unit == "a"
    """
    found = verdicts(source, test_other="def test_twice(): pass")
    assert {name: status for name, (status, _) in found.items()} == {
        "test_site.py::kubelet_is_healthy": "fail",
        "test_site.py::twice": "pass",
        "test_other.py::twice": "pass",
        "unit[a]": "pass",
        "unit[b]": "fail",
    }


def test_a_sites_conftest_serves_its_checks_and_cannot_skip_ours(verdicts):
    conftest = """
        import pytest
        pytest_plugins = ["nodetune.pytest_plugin"]
        def pytest_addoption(parser): parser.addoption("--quick")
        def pytest_collection_modifyitems(items):
            for item in items:
                if "site" not in item.name: item.add_marker(pytest.mark.skip("not wanted"))
        @pytest.fixture
        def context():
            yield 7
            raise OSError("in teardown")
    """
    source = """
        def test_site_fixture(context): assert context == 7
        def test_site_typo(tuned_nod): pass
        def test_other(): pass
    """
    assert verdicts(source, conftest=conftest) == {
        "site_fixture": ("fail", "unexpected OSError: in teardown"),
        "site_typo": ("fail", "there is no fixture tuned_nod"),
        "other": ("skip", "not wanted"),
    }


def test_a_check_that_hangs_fails_alone(host, verdicts, tmp_path):
    host.timeout_s = 1
    found = verdicts(f"""
        import contextlib, time
        def test_sleeps(): time.sleep(600)
        def test_waits(host): host.run("sleep 2; touch {tmp_path}/late")
        def test_polls(host):
            while True:
                with contextlib.suppress(Exception): host.check_output("false")
        def test_next(host): assert host.run("true").succeeded
    """)
    assert found.pop("next") == ("pass", "")
    assert {(status, detail[:28]) for status, detail in found.values()} == {
        ("fail", "it did not finish within 1 s")
    }
    time.sleep(1)
    assert (len(found), (tmp_path / "late").exists()) == (3, False)


@pytest.mark.parametrize("ending", ["os._exit(0)", "pytest.exit('', 0)", "sum(range(10**15))"])
def test_checks_that_stop_early_fail_the_host_and_keep_the_earlier_results(host, verdicts, ending):
    host.timeout_s = 1
    found = verdicts(f"import os, pytest\ndef test_a(): pass\ndef test_b(): {ending}")
    statuses = {name: status for name, (status, _) in found.items()}
    assert statuses == {"a": "pass", "site_checks_ran_to_the_end": "fail"}


def test_a_probe_runs_once_for_our_checks_and_the_sites(host, site):
    commands = []

    def run(command, takes_s):
        commands.append(command)
        return False, "", "no room"

    host.run = run
    checks = site("def test_quiet(jitter_probe): pass", options=[])
    *_, ours, theirs = runner.verify(host, None, ["-k", "noisy_control"], checks)["checks"]
    assert (ours["detail"], "no room" in theirs["detail"]) == (theirs["detail"], True)
    assert len(commands) == 1


def test_an_unreachable_host_is_one_failure(host, site):
    host.answers[live.snapshot] = Unreachable("no route")
    assert host.failures(site=site(EXAMPLE)) == {"node_can_be_examined": "no route"}


@pytest.mark.parametrize(
    ("source", "others", "cause"),
    [
        ("def check(): pass", {}, "holds no check"),
        ("def test_slow(pod_probe): pass", {}, "holds no check"),
        ("def test_a(:", {}, "SyntaxError"),
        (EXAMPLE, {"test_b": "import unheard_of"}, "No module named 'unheard_of'"),
        (EXAMPLE, {"conftest": "1 / 0"}, "ZeroDivisionError"),
    ],
)
def test_a_folder_that_gives_no_checks_is_refused_with_the_cause(site, source, others, cause):
    with pytest.raises(InputError, match=cause):
        site(source, **others)


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"no folder of checks .*absent"):
        runner.SiteChecks(tmp_path / "absent", [])


def test_a_service_is_judged_by_the_exit_status_of_systemctl(verdicts, tmp_path, monkeypatch):
    (programs := tmp_path / "bin").mkdir()
    stand_ins = {
        "systemctl": 'case "$*" in *loader*) echo active ;; *) echo inactive; exit 3 ;; esac',
        "readlink": "echo /usr/lib/systemd/systemd",
    }
    for name, script in stand_ins.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}:/usr/bin:/bin")
    assert verdicts("""
        def test_services(host):
            assert host.service("loader").is_running
            assert not host.service("other").is_running
    """) == {"services": ("pass", "")}


def test_a_site_check_can_give_its_scope_and_a_figure(host, site):
    source = """
        import pytest
        @pytest.mark.workload
        def test_queue(record_property): record_property("detail", "7 jobs")
    """
    check = host.verify("-k", "kubelet_is_healthy", site=site(source))["checks"][-1]
    assert (check["status"], check["scope"], check["detail"]) == ("pass", "workload", "7 jobs")


def test_a_folder_whose_import_hangs_is_refused(site, monkeypatch):
    monkeypatch.setattr(runner, "_COLLECTION_S", 1)
    with pytest.raises(InputError, match=r"cannot collect .* hung"):
        site("import time; time.sleep(600)")
