"""The text and HTML reports, and the progress lines."""

import ast
import io
import re

import pytest
from rich.console import Console

from nodetune.checking import runner
from nodetune.checking.summary import CAUSES
from nodetune.cli.verify.html import report_page
from nodetune.cli.verify.report import show_checks
from nodetune.files.resources import shipped
from nodetune.fleet.interrupt import Interrupted

IDS = ["node_can_be_examined", "irqs_are_on_housekeeping_cpus", "kubelet_is_healthy"]


def result(kernel="6.12.0", **failed):
    checks = [
        {"id": name, "scope": "node", "status": "fail" if name in failed else "pass"}
        | {"detail": failed.get(name, ""), "proves": f"Proof of {name}.", "fix": f"Repair {name}."}
        for name in IDS
    ]
    node = {"profile": "training", "kernel": kernel, "kubelet": "v1.34.3"}
    cpus = {"housekeeping": "0-1", "isolated": "2-7"}
    return {"checks": checks, "measurements": {"node": node, "cpus": cpus}}


def text(results):
    out = Console(file=io.StringIO(), width=100, soft_wrap=True)
    show_checks(out, results)
    return out.file.getvalue()


def test_every_check_is_explained():
    sources = "".join(path.read_text() for path in shipped("verify").glob("test_*.py"))
    docstrings = {
        function.name.removeprefix("test_"): ast.get_docstring(function) or ""
        for function in ast.parse(sources).body
        if getattr(function, "name", "").startswith("test_")
    }
    ids = set(docstrings)
    assert [name for name in ids if "\n\nFix: " not in docstrings[name]] == []
    assert set(CAUSES) <= ids


@pytest.mark.parametrize("report", [text, report_page])
def test_a_report_gives_the_profile_cpus_versions_date_and_explanations(report):
    said = report({"gpu-1": result(kubelet_is_healthy="refused")})
    for fact in ("training", "0-1", "2-7", "6.12.0", "v1.34.3", "Repair kubelet_is_healthy."):
        assert fact in said
    assert re.search(r"nodetune \d\S*, \d{4}-\d\d-\d\d \d\d:\d\d UTC", said)
    assert "Proof of irqs_are_on_housekeeping_cpus." in said


@pytest.mark.parametrize("report", [text, report_page])
def test_a_report_leads_with_the_cause(report):
    said = report({"a": result(irqs_are_on_housekeeping_cpus="IRQ 9", kubelet_is_healthy="down")})
    assert said.index("kubelet_is_healthy") < said.index("may follow") < said.index("IRQ 9")


def test_hosts_that_fail_alike_are_reported_once():
    results = {f"gpu-{n}": result() for n in range(200)}
    for n in range(40):
        results[f"gpu-{n}"] = result(irqs_are_on_housekeeping_cpus=f"IRQ {n}")
    results["gpu-199"] = result("6.1.0", kubelet_is_healthy="refused")
    said = text(results)
    assert len(said.splitlines()) < 40
    assert ("40 hosts fail alike" in said, "gpu-39" in said, "6.1.0" in said) == (True,) * 3
    assert "200 hosts: 159 passed, 41 failed" in said.splitlines()[-1]
    page = report_page(results)
    assert (page.count("<section"), "41 of 200 hosts failed" in page) == (2, True)


def test_the_page_gives_each_skip_once_with_its_hosts():
    results = {f"gpu-{n}": result() for n in range(5)}
    for name, own in results.items():
        why = "no second NIC" if name == "gpu-4" else "no RDMA device"
        own["checks"].append({"id": "rdma_works", "scope": "node", "status": "skip", "detail": why})
    fleet, hosts = report_page(results).split("<h2>Hosts</h2>")
    assert (fleet.count("no RDMA device"), fleet.count("no second NIC")) == (1, 1)
    assert "gpu-4" in fleet.split("no second NIC")[1].split("<td")[0]
    assert ("rdma_works" in hosts, hosts.count("1 skipped")) == (False, 5)


def test_an_interrupted_host_keeps_its_real_failures_and_counts_once():
    stopped = Interrupted("interrupted")
    failing = result(kubelet_is_healthy="refused")["checks"]
    results = {"a": result(), "b": runner.failed(stopped, failing)}
    results["c"] = runner.failed(stopped, [])
    said = text(results)
    assert ("refused" in said, "fail node_can_be_examined" in said) == (True, False)
    assert "3 hosts: 1 passed, 0 failed, 2 interrupted" in said


def test_checks_that_lack_the_same_reading_give_the_reason_once():
    failed = dict.fromkeys(IDS[1:], "no answer within 120 s")
    said = text({"a": result(**failed)})
    assert (said.count("no answer"), all(name in said for name in failed)) == (1, True)


def test_what_a_node_says_stays_text():
    results = {"a": result("<script>", kubelet_is_healthy="`<script>`\x1b[2J")}
    assert "<script>" not in report_page(results)
    assert "\x1b" not in text(results)
