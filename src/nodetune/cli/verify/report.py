"""Verify results as text and as JUnit."""

import textwrap
from xml.etree import ElementTree

from rich.console import Console

from nodetune.checking import summary
from nodetune.checking.results import Results
from nodetune.checking.summary import FailureGroup, tally
from nodetune.cli.terminal import heading, plain, printable
from nodetune.fleet.groups import count, first

_STYLES = {"pass": "green", "fail": "bold red", "skip": "yellow"}
_WIDTH = 100
_MOST_DETAILS, _MOST_FAILED_HOSTS = 3, 50
_INDENT = " " * 7


def show_checks(out: Console, results: Results) -> None:
    """Print the failures, then what the hosts run, then each check once, then the totals."""
    out.print(plain(heading(), "dim"))
    groups = summary.failure_groups(results)
    for group in groups:
        _show_failures(out, group)
    if setups := summary.setups(results):
        out.print()
    for setup, hosts in setups:
        out.print(plain(first(hosts), "bold"))
        _wrap(out, "; ".join(f"{name} {value}" for name, value in setup.items()), "  ")
    out.print()
    for total in summary.check_totals(results):
        if total.status == "fail" and len(results) == 1:
            continue  # it is shown above
        counts = ", ".join(f"{n} {status}" for status, n in total.counts.items())
        said = counts if len(total.counts) > 1 or total.status == "fail" else total.detail
        status = plain(f"  {total.status}", _STYLES[total.status])
        out.print(status, plain(f"{total.id}: {said}" if said else total.id))
        if total.status != "skip":
            _wrap(out, total.proves, _INDENT, "dim")
    out.print()
    if left := summary.interrupted(results):
        out.print(plain(f"Interrupted, with {count(len(left), 'host')} left to verify:", "bold"))
        _wrap(out, first(left, _MOST_FAILED_HOSTS), "  ")
    out.print(plain(_totals(results, groups, left), _STYLES["fail"] if groups or left else "bold"))


def _show_failures(out: Console, group: FailureGroup) -> None:
    out.print()
    hosts = first(group.hosts, _MOST_FAILED_HOSTS)
    title = f"{hosts} failed" if len(group.hosts) == 1 else f"{len(group.hosts)} hosts fail alike"
    out.print(plain(title, _STYLES["fail"]))
    if len(group.hosts) > 1:
        _wrap(out, hosts, "  ")
    for index, failure in enumerate(group.failures):
        if index == 1 and group.leads_with_a_cause:
            out.print(plain("  Fix that first, since these may follow from it:", "bold"))
        details = list(failure.hosts_by_detail.items())
        name = f"{failure.id} (workload)" if failure.scope == "workload" else failure.id
        status = plain("  fail", _STYLES["fail"])
        if len(details) == 1:
            out.print(status, plain(f"{name}: {details[0][0]}"))
        else:
            out.print(status, plain(name))
            for detail, named in details[:_MOST_DETAILS]:
                out.print(plain(f"{_INDENT}{first(named)}: {detail}"))
            if rest := sum(len(named) for _, named in details[_MOST_DETAILS:]):
                _wrap(out, f"and {count(rest, 'other host')}; see --json or --html", _INDENT)
        if failure.also:
            _wrap(out, f"For the same reason: {', '.join(failure.also)}", _INDENT)
        for label, text in (("Expected", failure.proves), ("Fix", failure.fix)):
            if text:
                _wrap(out, f"{label}: {text}", _INDENT, "dim")


def _totals(results: Results, groups: list[FailureGroup], left: list[str]) -> str:
    if len(results) == 1:
        [(host, result)] = results.items()
        counts = tally(summary.verdicts(result))
        line = f"{host}: {counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped"
        line += ", and then interrupted" if left else ""
    else:
        failed = {host for group in groups for host in group.hosts}.difference(left)
        passed = len(results) - len(failed) - len(left)
        line = f"{count(len(results), 'host')}: {passed:,} passed, {len(failed):,} failed"
        line += f", {len(left):,} interrupted" if left else ""
    return f"{line}. Start with {groups[0].failures[0].id}." if groups else line


def _wrap(out: Console, text: str, indent: str, style: str = "") -> None:
    """Break at spaces only, so that every name can be searched for."""
    width = max(min(out.width, _WIDTH) - len(indent), 20)
    for line in textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False):
        out.print(plain(indent + line, style))


def junit(results: Results) -> bytes:
    suites = ElementTree.Element("testsuites", name="nodetune verify")
    for host, result in results.items():
        counts, name = tally(result["checks"]), printable(host)
        totals = {"tests": counts.total(), "failures": counts["fail"], "skipped": counts["skip"]}
        suite = ElementTree.SubElement(
            suites, "testsuite", {key: str(n) for key, n in totals.items()}, name=name
        )
        for check in result["checks"]:
            classname = f"{name}.{check['scope']}"
            case = ElementTree.SubElement(suite, "testcase", classname=classname, name=check["id"])
            if tag := {"fail": "failure", "skip": "skipped"}.get(check["status"]):
                ElementTree.SubElement(case, tag, message=printable(check["detail"]))
    return bytes(ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True))
