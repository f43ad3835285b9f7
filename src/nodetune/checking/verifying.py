"""Verifies a fleet: runs the suite on each host, and says meanwhile what the hosts are doing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from nodetune.checking import runner
from nodetune.checking.probe_cordon import ProbeCordons
from nodetune.checking.results import HostChecks, Results
from nodetune.checking.summary import tally
from nodetune.fleet.hosts import Fleet
from nodetune.fleet.remote import Remote
from nodetune.model.check_result import CheckResult
from nodetune.model.errors import NodetuneError

# With more hosts than this, a line for each step of each host would bury the report.
_MOST_NAMED_HOSTS = 4


def verify(
    fleet: Fleet,
    *,
    profile_file: Path | None,
    site_folder: Path | None,
    quick: bool,
    gpu_test: bool,
    allow_skip: Sequence[str],
    baseline: Path | None,
) -> Results:
    """Return each host's checks. One that cannot be examined fails the check that says so."""
    options = [f"--nodetune-allow-skip={probe}" for probe in allow_skip]
    if quick:
        options.append("--nodetune-quick")
    site = runner.SiteChecks(site_folder, options) if site_folder else None
    if baseline:
        options = [*options, f"--baseline={baseline}"]
    if gpu_test:
        options = [*options, "--gpu-test"]
    configs = fleet.configs(profile_file)
    activity = _Activity(fleet)
    cordons = ProbeCordons()
    cordons_left: dict[str, str] = {}

    def examine(remote: Remote) -> HostChecks:
        under_cordon = partial(
            cordons.run,
            say=lambda message: fleet.progress(f"{remote.name}: {message}"),
            on_left=lambda message: cordons_left.update({remote.name: message}),
        )
        try:
            return runner.verify(
                remote,
                configs[remote.name].profile,
                options,
                site,
                on_activity=partial(activity.begin, remote.name),
                on_check=activity.finished[remote.name].append,
                under_cordon=under_cordon,
            )
        finally:
            activity.end(remote.name)

    # Probes load a node, so fewer hosts run them at once than are read.
    at_once = None if quick else runner.MOST_FORKS
    results = {}
    for name, found in (
        replace(fleet, progress=activity.report).each(examine, at_once=at_once).items()
    ):
        if isinstance(found, NodetuneError):
            found = runner.failed(found, activity.finished[name])
        results[name] = found
    for name, message in cordons_left.items():
        results[name]["checks"].append(runner.cordon_left(message))
    return results


class _Activity:
    """What each host is doing, and the checks that it has finished."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._doing: dict[str, str] = {}
        self.finished: dict[str, list[CheckResult]] = {name: [] for name in fleet.names}

    def begin(self, host: str, activity: str) -> None:
        if self._doing.get(host) != activity and len(self._fleet.remotes) <= _MOST_NAMED_HOSTS:
            self._fleet.progress(f"{host}: {activity}")
        self._doing[host] = activity

    def end(self, host: str) -> None:
        self._doing.pop(host, None)

    def report(self, hosts_done: str) -> None:
        counts = Counter(self._doing.values())
        counts.update("failing" for checks in self.finished.values() if tally(checks)["fail"])
        self._fleet.progress(
            "; ".join([hosts_done, *(f"{n} {what}" for what, n in counts.items())])
        )
