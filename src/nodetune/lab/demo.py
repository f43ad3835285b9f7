"""Plans, applies and verifies on a lab node, with the commands that a user would type."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nodetune.lab.access import HOST
from nodetune.lab.vm import Lab
from nodetune.model.errors import NodetuneError


@dataclass(frozen=True)
class Figure:
    """One thing that `verify` measured, before and after tuning."""

    name: str
    before: str
    after: str


def run_demo(
    lab: Lab,
    on_command: Callable[[str, tuple[str, ...]], None],
    on_result: Callable[[str, Any], None],
) -> list[Figure]:
    """Tune a running node that is untuned, and return what that changed.

    Each command and its options go to `on_command` before it runs. The command prints for itself,
    unless it is run with --json: then it goes to `on_result`, with the node's part of its output.
    """

    def nodetune(command: str, *options: str, expect: int = 0) -> Any:
        on_command(command, options)
        done = subprocess.run(
            [sys.executable, "-m", "nodetune.cli", command, str(lab.inventory), *options],
            stdout=subprocess.PIPE if "--json" in options else None,
        )
        result = json.loads(done.stdout)["hosts"][HOST] if done.stdout else None
        if result:
            on_result(command, result)
        if done.returncode != expect:
            raise NodetuneError(f"{command} exited with {done.returncode}, where {expect} was due")
        return result

    nodetune("plan")
    before = nodetune("verify", "--json", expect=1)
    nodetune("apply", "--reboot", "--yes")
    after = nodetune("verify", "--json")
    again = nodetune("apply", "--reboot", "--yes", "--json")
    if again["state"] != "unchanged":
        raise NodetuneError(f"a second apply made changes: {again['changes']}")
    return comparison(before, after)


def comparison(before: dict[str, Any], after: dict[str, Any]) -> list[Figure]:
    """Return the figures that both runs of `verify` measured."""
    figures = []
    for name, figure in _FIGURES.items():
        untuned, tuned = _measured(figure, before), _measured(figure, after)
        if untuned and tuned:
            figures.append(Figure(name, untuned, tuned))
    return figures


def _failed_checks(result: dict[str, Any]) -> str:
    return str(sum(check["status"] == "fail" for check in result["checks"]))


def _measured(figure: Callable[[dict[str, Any]], str], result: dict[str, Any]) -> str | None:
    try:
        return figure(result)
    except (KeyError, ZeroDivisionError):
        return None


def _isolated_rate(result: dict[str, Any], count: Callable[[dict[str, Any]], int]) -> str:
    runs = [run for run in result["measurements"]["jitter"]["runs"] if run["role"] == "isolated"]
    return f"{sum(map(count, runs)) / sum(run['seconds'] for run in runs):.1f}"


def _pod(result: dict[str, Any], role: str) -> Any:
    return result["measurements"]["pods"]["pods"][role]


def _critical_share(result: dict[str, Any]) -> str:
    critical, batch = (_pod(result, role)["pod"]["usage_usec"] for role in ("critical", "batch"))
    return f"{100 * critical / (critical + batch):.0f}%"


_FIGURES: dict[str, Callable[[dict[str, Any]], str]] = {
    "Failed checks": _failed_checks,
    "Ticks/s on a busy isolated CPU": lambda result: _isolated_rate(
        result, lambda run: run["ticks"]
    ),
    "Device interrupts/s there": lambda result: _isolated_rate(
        result, lambda run: sum(irq["count"] for irq in run["irqs"])
    ),
    "A Guaranteed pod's CPUs": lambda result: _pod(result, "guaranteed")["cpuset"],
    "A Guaranteed pod's throttled periods": lambda result: str(
        max(_pod(result, "guaranteed")[level]["nr_throttled"] for level in ("pod", "container"))
    ),
    "A critical pod's share against batch": _critical_share,
}
