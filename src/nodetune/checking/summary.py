"""A fleet's verify results, grouped so that hosts which are alike are reported once."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from nodetune.checking.results import HostChecks, Results
from nodetune.fleet.groups import grouped
from nodetune.model.check_result import CheckResult

# A failure of one of these can fail other checks too. Reports show them first, in this order.
CAUSES = (
    "node_can_be_examined",
    "plan_is_in_force",
    "node_matches_its_plan",
    "no_reboot_is_pending",
    "no_cpu_limit_is_set_above_pods",
    "kubelet_is_healthy",
    "agent_is_running",
    "every_pci_gpu_is_visible_to_nvml",
    "jitter_probe_sees_the_noisy_control",
    "pod_probe_sees_the_limited_control_throttled",
    "image_holds_a_plan",
)


@dataclass(frozen=True)
class Failure:
    id: str
    scope: str
    hosts_by_detail: dict[str, list[str]]
    also: list[str]  # other checks that failed in the same words, as for one missing reading
    proves: str
    fix: str


@dataclass(frozen=True)
class FailureGroup:
    """Hosts that fail the same checks. A failure that can cause others comes first."""

    hosts: list[str]
    failures: list[Failure]

    @property
    def leads_with_a_cause(self) -> bool:
        return len(self.failures) > 1 and self.failures[0].id in CAUSES


@dataclass(frozen=True)
class CheckTotal:
    """One check over all the hosts."""

    id: str
    counts: Counter[str]
    detail: str  # empty unless every host gave the same
    proves: str

    @property
    def status(self) -> str:
        return next(status for status in ("fail", "pass", "skip") if self.counts[status])


def tally(checks: list[CheckResult]) -> Counter[str]:
    return Counter(check["status"] for check in checks)


def fail_the_gate(results: Results, gate: str) -> bool:
    """Return whether any check of the scope `gate` failed. With `all`, each scope counts."""
    return any(
        check["status"] == "fail" and gate in ("all", check["scope"])
        for result in results.values()
        for check in result["checks"]
    )


def interrupted(results: Results) -> list[str]:
    return [host for host, result in results.items() if result.get("interrupted")]


def verdicts(result: HostChecks) -> list[CheckResult]:
    """A host's checks, without the failure that only marks an interruption."""
    return list(result["checks"][1:] if result.get("interrupted") else result["checks"])


def failure_groups(results: Results) -> list[FailureGroup]:
    """The largest group comes first."""
    alike = grouped(
        (host, tuple(check["id"] for check in verdicts(result) if check["status"] == "fail"))
        for host, result in results.items()
    )
    return [FailureGroup(hosts, _failures(results, hosts)) for ids, hosts in alike.items() if ids]


def setups(results: Results) -> list[tuple[dict[str, str], list[str]]]:
    """Each distinct profile, CPU split and set of versions, with the hosts that have it."""
    alike = grouped((host, tuple(setup_of(result).items())) for host, result in results.items())
    return [(dict(setup), hosts) for setup, hosts in alike.items() if setup]


def setup_of(result: HostChecks) -> dict[str, str]:
    """Empty for an image, and for a host that could not be examined."""
    node, cpus = result["measurements"].get("node"), result["measurements"].get("cpus")
    if not node:
        return {}
    return {
        "profile": node["profile"],
        "housekeeping CPUs": cpus["housekeeping"] if cpus else "unknown",
        "isolated CPUs": (cpus["isolated"] or "none") if cpus else "unknown",
        "kernel": node["kernel"],
        "kubelet": node["kubelet"],
    }


def check_totals(results: Results) -> list[CheckTotal]:
    """Hosts that could not be examined count only for the check that says so."""
    by_id = defaultdict(list)
    for result in results.values():
        for check in verdicts(result):
            by_id[check["id"]].append(check)
            if (check["id"], check["status"]) == ("node_can_be_examined", "fail"):
                break
    return [
        CheckTotal(
            check_id,
            Counter(check["status"] for check in checks),
            checks[0]["detail"] if len({check["detail"] for check in checks}) == 1 else "",
            checks[0].get("proves", ""),
        )
        for check_id, checks in by_id.items()
    ]


def _failures(results: Results, hosts: list[str]) -> list[Failure]:
    by_id: dict[str, Failure] = {}
    for host in hosts:
        for check in verdicts(results[host]):
            if check["status"] == "fail":
                explained = check.get("proves", ""), check.get("fix", "")
                new = Failure(check["id"], check["scope"], {}, [], *explained)
                failure = by_id.setdefault(check["id"], new)
                failure.hosts_by_detail.setdefault(check["detail"], []).append(host)
    failures: list[Failure] = []
    for check_id in [*(i for i in CAUSES if i in by_id), *(i for i in by_id if i not in CAUSES)]:
        failure = by_id[check_id]
        same = (known for known in failures if known.hosts_by_detail == failure.hosts_by_detail)
        if first := next(same, None):
            first.also.append(check_id)
        else:
            failures.append(failure)
    return failures
