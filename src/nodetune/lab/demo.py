"""Plans, applies and verifies on a lab node, with the commands that a user would type."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from nodetune.checking.summary import tally
from nodetune.cli.terminal import plain
from nodetune.cli.verify.report import show_checks
from nodetune.lab.access import HOST
from nodetune.lab.tools import Progress
from nodetune.lab.vm import Lab
from nodetune.model.errors import NodetuneError


def run_demo(out: Console, progress: Progress, *, may_install: bool) -> None:
    lab = Lab(Path(tempfile.mkdtemp(prefix="nodetune-demo-")))

    def nodetune(command: str, *options: str, expect: int = 0) -> Any:
        out.print(plain(" ".join(["\n$ nodetune", command, "inventory.py", *options]), "bold"))
        done = subprocess.run(
            [sys.executable, "-m", "nodetune.cli", command, str(lab.inventory), *options],
            stdout=subprocess.PIPE if "--json" in options else None,
        )
        result = json.loads(done.stdout)["hosts"][HOST] if done.stdout else None
        if command == "verify" and result:
            show_checks(out, {HOST: result})
        if done.returncode != expect:
            raise NodetuneError(f"{command} exited with {done.returncode}, where {expect} was due")
        return result

    with lab.running(progress, may_install=may_install):
        nodetune("plan")
        before = nodetune("verify", "--json", expect=1)
        nodetune("apply", "--reboot", "--yes")
        after = nodetune("verify", "--json")
        again = nodetune("apply", "--reboot", "--yes", "--json")
        out.print(f"{HOST}: {again['state']}")
        if again["state"] != "unchanged":
            raise NodetuneError(f"a second apply made changes: {again['changes']}")
    out.print(comparison(before, after))
    out.print("The lab node is removed.")


def comparison(before: dict[str, Any], after: dict[str, Any]) -> Table:
    """Return a table of the figures that both runs of `verify` measured."""
    table = Table("", "Before", "After", title="The lab node")
    for name, figure in _FIGURES.items():
        cells = [_measured(figure, result) for result in (before, after)]
        if all(cells):
            table.add_row(name, *cells)
    return table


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
    "Failed checks": lambda result: str(tally(result["checks"])["fail"]),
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
