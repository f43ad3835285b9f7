"""GPUs and their verdicts, for a terminal and as JSON."""

from rich.console import Console, Group
from rich.table import Table

from nodetune.cli.terminal import plain
from nodetune.fleet.gpus.diagnosis import judge
from nodetune.fleet.gpus.findings import GpuFindings, GpuUsers
from nodetune.fleet.gpus.sampling import FleetSamples
from nodetune.model import documents
from nodetune.model.gpu import Sample
from nodetune.node.gpu.diagnosis import diagnosing

_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH, _SECONDS_A_BAR = 20, 3
_STYLES = {
    **dict.fromkeys([*diagnosing.GPU_IS_NOT_THE_LIMIT, diagnosing.CLOCK_LIMITED], "red"),
    **dict.fromkeys([diagnosing.COMPUTE_BOUND, diagnosing.MEMORY_BOUND], "green"),
    diagnosing.IDLE: "yellow",
}


def fleet_view(samples: FleetSamples) -> Group:
    table = Table("Host", "GPU", "Pod", "Tier", "Last minute", "Busy", "Verdict", box=None)
    for column in table.columns:
        column.no_wrap = column.header not in ("Host", "Pod")
        column.overflow = "fold"
    for host, gpus in samples.gpus.items():
        for gpu in gpus:
            verdict = judge(gpu).verdict
            busy = diagnosing.mean(gpu.samples[-_SECONDS_A_BAR:], "gpu_busy")
            pods = {f"{pod.namespace}/{pod.name}": pod.tier or "-" for pod in gpu.pods}
            names = "\n".join(pods) or ("unknown" if gpu.may_be_held else "-")
            tiers = "\n".join(pods.values()) or "-"
            percent = "?" if busy is None else f"{busy:.0f}%"
            cells = [host, gpu.index, names, tiers, sparkline(gpu.samples), percent]
            table.add_row(*map(plain, cells), plain(verdict, _STYLES.get(verdict, "")))
    problems = samples.notes | samples.errors
    notes = [plain(f"{host}: {problem}", "yellow") for host, problem in problems.items()]
    return Group(table, *notes) if table.rows else Group(*notes)


def sparkline(samples: list[Sample]) -> str:
    """Draw GPU utilization as bars. Each is a peak, so that bursts show; a gap is unknown."""
    peaks: dict[int, float] = {}
    for sample in samples:
        if sample.gpu_busy is not None:
            age = int((samples[-1].time_s - sample.time_s) // _SECONDS_A_BAR)
            peaks[age] = max(peaks.get(age, 0), sample.gpu_busy)
    return "".join(
        _BARS[round(min(peaks[age], 100) / 100 * (len(_BARS) - 1))] if age in peaks else " "
        for age in reversed(range(_SPARK_WIDTH))
    )


def show_findings(out: Console, findings: GpuFindings) -> None:
    for name, gpu in findings.gpus.items():
        found = gpu.diagnosis
        style = f"bold {_STYLES.get(found.verdict, '')}"
        out.print(plain(f"GPU {name}{_where(gpu.users)}: {found.verdict}", style))
        out.print(plain(f"  {found.evidence}\n  {found.advice}"))
    for name, message in (findings.notes | findings.errors).items():
        out.print(plain(f"{name}: {message}", "red" if name in findings.errors else ""))


def as_document(findings: GpuFindings) -> str:
    gpus = {}
    for name, gpu in findings.gpus.items():
        gpus[name] = gpu.diagnosis._asdict() | (vars(gpu.users) if gpu.users else {})
    return documents.dump({"gpus": gpus, "notes": findings.notes, "errors": findings.errors})


def _where(users: GpuUsers | None) -> str:
    if not users:
        return ""
    processes = [f"process {named}" for named in users.processes]
    nobody = "its pod is unknown" if users.may_be_held else "no pod"
    return f" on {users.host} ({', '.join([*users.pods, *processes]) or nobody})"
