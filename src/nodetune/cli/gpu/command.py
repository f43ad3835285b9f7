"""`nodetune gpu`. Neither command changes a node."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
from rich.live import Live

from nodetune.cli import shared
from nodetune.cli.gpu.report import fleet_view, show_diagnoses
from nodetune.cli.terminal import console, plain
from nodetune.cli.why.command import ask
from nodetune.fleet import interrupt
from nodetune.fleet.host_config import require_root
from nodetune.model import documents
from nodetune.model.errors import InputError, NodetuneError
from nodetune.model.gpu import Gpu, read_gpus
from nodetune.node.gpu import on_demand
from nodetune.node.gpu.diagnosis import advice, diagnosing
from nodetune.node.gpu.diagnosis.episodes import UNTIMED
from nodetune.node.gpu.health.faults import invisible, nvidia_addresses
from nodetune.node.gpu.sampler import HISTORY, NO_GPU_PODS, WAITING
from nodetune.node.recorder.attribution import text
from nodetune.node.recorder.attribution.question import Question
from nodetune.traces import own_format

if TYPE_CHECKING:
    from nodetune.fleet.remote import Remote
    from nodetune.traces.recording import Recording

_WINDOW_S, _VISIT_S, _TOP_WINDOW_S, _TOP_VISIT_S, _REFRESH_S = 600, 20, 300, 5, 2
_PROMETHEUS_WINDOW_S, _LONGEST_WINDOW_S = 3600, 366 * 86400
_CULPRITS_WATCH_S = 5
_LONGEST_SKIP_S = 300
_NO_GPU = "it has no NVIDIA GPU"


@click.group()
def gpu() -> None:
    """See what GPUs are doing, and why not more."""


@gpu.command()
@click.argument("source", metavar="[INVENTORY | RECORDING]", required=False)
@shared.limit_option
@click.option(
    "--window",
    type=click.IntRange(5, _LONGEST_WINDOW_S),
    metavar="SECONDS",
    help=f"Default: a node's last {_WINDOW_S} s, or its next {_VISIT_S} s where no sampler runs; "
    f"all of a recording; {_PROMETHEUS_WINDOW_S} s of Prometheus.",
)
@click.option("--prometheus", "url", metavar="URL", help="Read dcgm-exporter's series from it.")
@click.option("--until", metavar="TIME", help="The end of its window, in RFC 3339. Default: now.")
@click.option("--selector", metavar="MATCHERS", help='Only its series with, say, pod="a".')
@shared.file_option("--source-token-file", "token_file", help="A bearer token for it.")
@shared.output_option("--record", help="Save the samples as a trace.")
@shared.timeout_option
@shared.json_option
def diagnose(
    source: str | None,
    limit: Sequence[str],
    window: int | None,
    url: str | None,
    until: str | None,
    selector: str | None,
    token_file: Path | None,
    record: Path | None,
    timeout_s: int,
    as_json: bool,
) -> int:
    """Say what limits each GPU, with the evidence and the next step.

    A RECORDING is a trace, or the output of nvidia-smi, DCGM, Prometheus or Grafana.
    """
    if bool(source) == bool(url):
        raise click.UsageError("give one of an inventory, a recording and --prometheus")
    if source and (until or selector or token_file):
        raise click.UsageError("--until, --selector and --source-token-file need --prometheus")
    if source and not _is_recording(source):
        found = _from_fleet(source, limit, timeout_s, window, record)
    elif source:
        from nodetune.traces import formats

        found = _from_recording(formats.read(Path(source)), window, record)
    else:
        from nodetune.cluster.fetching import read_token
        from nodetune.kube.tokens import require_safe_url
        from nodetune.kube.transport import proxy_of_environment
        from nodetune.traces import formats, prometheus

        require_safe_url(url or "", has_token=bool(token_file))
        token = read_token(token_file) if token_file else None
        span = window or _PROMETHEUS_WINDOW_S, _moment(until)
        series = prometheus.query(
            url or "", *span, selector or "", token, timeout_s, proxy_of_environment
        )
        found = _from_recording(formats.usable(series), None, record)
    if as_json:
        click.echo(documents.dump(found._asdict()), nl=False)
    else:
        show_diagnoses(console(), found.gpus)
        for name, message in (found.notes | found.errors).items():
            console().print(plain(f"{name}: {message}", "red" if name in found.errors else ""))
    return int(bool(found.errors) or not all(map(_was_read, found.gpus.values())))


def _was_read(gpu: dict[str, Any]) -> bool:
    """Return whether a GPU gave readings of its utilization, up to the end of the window."""
    return gpu["mean_busy_percent"] is not None and gpu["advice"] != advice.STOPPED


class _Findings(NamedTuple):
    gpus: dict[str, dict[str, Any]]
    notes: dict[str, str]
    errors: dict[str, str]


def _from_fleet(
    inventory: str, limit: Sequence[str], timeout_s: int, window: int | None, record: Path | None
) -> _Findings:
    if window and window > HISTORY:
        raise click.UsageError(f"--window is over the {HISTORY} s that a node keeps")
    remotes = shared.connect(inventory, limit, timeout_s)
    fleet = _Fleet(remotes)
    hosts = fleet.sample(window or _WINDOW_S, window or _VISIT_S, without_pods=True)
    samples = {g.uuid: g.samples_of_its_pods for gpus in hosts.values() for g in gpus}
    found = {
        g.uuid: {
            **diagnosing.diagnose(samples[g.uuid])._asdict(),
            "host": host,
            "culprits": [],
            "pods": sorted({f"{pod.namespace}/{pod.name}" for pod in g.pods}),
            "may_be_held": g.may_be_held,
        }
        for host, gpus in hosts.items()
        for g in gpus
    }
    starved = [gpu for gpu in found.values() if gpu["verdict"] == diagnosing.CPU_STARVED]
    _name_culprits(starved, remotes, window or _WINDOW_S)
    if record and samples:
        with shared.replacing(record) as new:
            own_format.write(
                new, samples, min((s[0].time_s for s in samples.values() if s), default=0)
            )
    elif record:
        fleet.errors[str(record)] = "there are no samples, so it was not written"
    return _Findings(found, fleet.notes, fleet.errors)


def _name_culprits(gpus: list[dict[str, Any]], remotes: "list[Remote]", window_s: int) -> None:
    """Add its pods' worst episode to each GPU's diagnosis."""
    hosts = {gpu["host"] for gpu in gpus}
    asked = Question(pod=None, seconds=window_s, end_s=None, watch_s=None)
    answers = ask([remote for remote in remotes if remote.name in hosts], asked, _CULPRITS_WATCH_S)
    for gpu in gpus:
        episodes = (e for e in answers[gpu["host"]]["episodes"] if e["pod"] in gpu["pods"])
        if (worst := next(episodes, None)) and worst["culprits"]:
            weaker = f" {text.WEAKER}" if worst["from_counters"] else ""
            gpu["evidence"] += f" The time went to: {text.culprits(worst)}.{weaker}"
            gpu["culprits"], gpu["advice"] = worst["culprits"], worst["advice"]


def _from_recording(recording: "Recording", window: int | None, record: Path | None) -> _Findings:
    from nodetune.traces import verdicts

    with contextlib.closing(recording):
        if window and recording.clock is UNTIMED:
            raise InputError(f"{recording.source} has no times", hint="leave out --window")
        gpus = recording.gpus
        found = {name: d._asdict() for name, d in verdicts.diagnose(recording, window).items()}
        if record:
            samples = {name: recording.samples(gpu, window) for name, gpu in gpus.items()}
            with shared.replacing(record) as new:
                own_format.write(new, samples, recording.start_s)
    note = " ".join([*recording.notes, *recording.damage.notes])
    return _Findings(found, {"recording": note} if note else {}, {})


@gpu.command()
@click.argument("inventory")
@shared.limit_option
@click.option("--once", is_flag=True, help="Print one view, as it does without a terminal.")
@shared.timeout_option
def top(inventory: str, limit: Sequence[str], once: bool, timeout_s: int) -> int:
    """Watch every GPU's pod, tier, utilization and verdict."""
    fleet, out = _Fleet(shared.connect(inventory, limit, timeout_s)), console()
    out.soft_wrap = False

    def view() -> Any:
        hosts = fleet.sample(_TOP_WINDOW_S, _TOP_VISIT_S, without_pods=False)
        return fleet_view(hosts, fleet.notes | fleet.errors)

    if once or not out.is_terminal:
        out.print(view())
        return int(bool(fleet.errors))
    with Live(plain("Connecting"), console=out, auto_refresh=False) as live, fleet.connected():
        while True:
            latest = view()
            if interrupt.requested.is_set():  # the last whole view stays on the screen
                break
            live.update(latest, refresh=True)
            time.sleep(_REFRESH_S)
    return int(bool(fleet.not_closed))


class _Failure(NamedTuple):
    message: str
    since_s: float
    retry_at_s: float


class _Fleet:
    def __init__(self, remotes: "list[Remote]") -> None:
        self._remotes = remotes
        self._addresses: dict[str, list[str]] = {}
        self.notes: dict[str, str] = {}
        self.errors: dict[str, str] = {}
        self.not_closed: dict[str, NodetuneError] = {}
        self._keep_open = False
        self._failures: dict[str, _Failure] = {}

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Keep the connections between samples, and so each connector's pod."""
        from nodetune.fleet.parallel import close_all

        self._keep_open = True
        try:
            yield
        finally:
            self.not_closed = close_all(self._remotes)
            shared.print_errors(self.not_closed)

    def sample(self, history_s: int, sample_s: int, *, without_pods: bool) -> dict[str, list[Gpu]]:
        from nodetune.fleet.parallel import PARALLEL, each

        def ask(remote: "Remote") -> list[Gpu]:
            if remote.name not in self._addresses:
                node = remote.snapshot()
                require_root(node)
                self._addresses[remote.name] = nvidia_addresses(node.machine, node.snapshot)
            report = remote.call(on_demand.samples, history_s, sample_s, without_pods)
            gpus = read_gpus(report)
            self._note(remote.name, gpus, report["problem"])
            return gpus

        def ask_and_stay(remote: "Remote") -> list[Gpu] | str:
            """Return a failure as its message, since `each` would remove a failed host's pod."""
            found = self._attempt(remote, ask)
            if isinstance(found, str) or len(self._remotes) > PARALLEL:
                remote.suspend()
            return found

        self.notes, self.errors = {}, {}
        hosts = {}
        work = ask_and_stay if self._keep_open else ask
        for name, found in each(self._remotes, work, keep_open=self._keep_open).items():
            if isinstance(found, list):
                hosts[name] = found
            else:
                self.errors[name] = str(found)
        return hosts

    def _attempt(self, remote: "Remote", ask: "Callable[[Remote], list[Gpu]]") -> list[Gpu] | str:
        """Leave a host alone for as long as it has been failing: each try may take a new pod."""
        last = self._failures.get(remote.name)
        if last and time.monotonic() < last.retry_at_s:
            return last.message
        try:
            gpus = ask(remote)
        except NodetuneError as error:
            now = time.monotonic()
            since_s = last.since_s if last else now
            retry_at_s = now + min(now - since_s, _LONGEST_SKIP_S)
            self._failures[remote.name] = _Failure(str(error), since_s, retry_at_s)
            return str(error)
        self._failures.pop(remote.name, None)
        return gpus

    def _note(self, host: str, gpus: list[Gpu], problem: str | None) -> None:
        addresses = self._addresses[host]
        if not (gpus or addresses):
            self.notes[host] = _NO_GPU
        elif problem == NO_GPU_PODS or (problem == WAITING and gpus):
            self.notes[host] = problem
        elif fault := next(iter(invisible(addresses, gpus, problem)), problem):
            self.errors[host] = fault


def _is_recording(source: str) -> bool:
    path = Path(source)
    is_file = path.exists() and not path.is_dir()
    return path.suffix.lower() in (".csv", ".tsv", ".txt", ".json") or (
        is_file and path.suffix != ".py"
    )


def _moment(written: str | None) -> float:
    """Parse a time. One without a zone is local."""
    try:
        return datetime.fromisoformat(written).timestamp() if written else time.time()
    except ValueError:
        raise InputError(
            f"--until is {written!r}", hint="write it like 2025-01-31T18:17:03Z"
        ) from None
