"""Verify results as text and as JUnit."""

from collections import Counter
from typing import Any
from xml.etree import ElementTree

from rich.console import Console

from nodetune.report.text import plain, printable

Results = dict[str, dict[str, Any]]  # by host: "checks" and "measurements"
_STYLES = {"pass": "green", "fail": "bold red", "skip": "yellow"}


def tally(checks: list[dict[str, str]]) -> Counter[str]:
    return Counter(check["status"] for check in checks)


def show_checks(out: Console, results: Results) -> None:
    for host, result in results.items():
        counts = tally(result["checks"])
        summary = f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped"
        out.print(plain(f"{host}: {summary}", "bold"))
        for check in result["checks"]:
            detail = f": {check['detail']}" if check["detail"] else ""
            status = plain(f"  {check['status']}", _STYLES[check["status"]])
            out.print(status, plain(f"{check['id']}{detail}"))


def junit(results: Results) -> bytes:
    suites = ElementTree.Element("testsuites", name="nodetune verify")
    for host, result in results.items():
        counts, name = tally(result["checks"]), printable(host)
        totals = {"tests": counts.total(), "failures": counts["fail"], "skipped": counts["skip"]}
        suite = ElementTree.SubElement(
            suites, "testsuite", {key: str(count) for key, count in totals.items()}, name=name
        )
        for check in result["checks"]:
            classname = f"{name}.{check['scope']}"
            case = ElementTree.SubElement(suite, "testcase", classname=classname, name=check["id"])
            if tag := {"fail": "failure", "skip": "skipped"}.get(check["status"]):
                ElementTree.SubElement(case, tag, message=printable(check["detail"]))
    return bytes(ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True))
