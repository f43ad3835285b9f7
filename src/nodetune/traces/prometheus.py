"""Reads dcgm-exporter's series: from Prometheus, from its JSON, or from the exporter's text."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

import httpx2
import ijson
import numpy as np

from nodetune.model.errors import InputError, NodetuneError
from nodetune.node.gpu.diagnosis import episodes
from nodetune.traces import fields
from nodetune.traces.damage import MOST_STRAYS
from nodetune.traces.fields import Field
from nodetune.traces.json_limits import BoundedJson
from nodetune.traces.recording import MOST_GPUS, UNNAMED, GpuId, Recording, Series
from nodetune.traces.table import REMARK, SHELL_LINE, Array, Text

# Nothing here backtracks, so a line is read in one pass.
_QUOTED = r'(?:[^"\\]++|\\.)*+'
_LABEL = re.compile(rf'\b(\w++)\s*+=\s*+"({_QUOTED})"')
_LABELS = re.compile(rf'\{{\s*+(?:(?:\w++|"{_QUOTED}")\s*+=\s*+"{_QUOTED}"\s*+,?\s*+)*+\}}')
_SAMPLE = re.compile(r"((?=[\w{])[\w:]*+(?:\s*+\{.*\})?)\s++([^\s{]++)(?:\s++([\d.e+]++))?")
_EXPOSITION = re.compile(r"# (HELP|TYPE) \w+ |\w*\{.*\} +\S+( \d+)? *$|DCGM_\w+ \S+$")
# A comment or a code fence, with which no line of JSON starts.
_AROUND_JSON = re.compile(r"\n(//|#|```).*")
UTILIZATION = Field("gpu_busy")
TAKEN = "Its series do not name their metric, so they are taken as utilization in percent."
_HOSTS = ("hostname", "node", "instance")
_QUERY_S = 1800
_LATEST_S = 1e11  # a later time is in milliseconds
_MOST_HELD_SERIES, _MOST_HELD_SAMPLES = 2 * MOST_GPUS, 1 << 20


def query(
    url: str,
    window_s: int,
    until_s: float,
    matchers: str,
    token: str | None,
    timeout_s: int,
    proxy_for: Callable[[httpx2.URL], str | None],
) -> Recording:
    """Fetch the samples themselves, since a query at steps would repeat them across holes."""
    recording = Series(url, "a range of Prometheus", episodes.UTC)
    selector = f'{{__name__=~"{"|".join(fields.DCGM_METRICS)}",{matchers.strip("{} ")}}}'
    authorization = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        # The client's own reading of the environment would send loopback's requests to a proxy.
        transport = httpx2.HTTPTransport(proxy=proxy_for(httpx2.URL(url)))
        with httpx2.Client(
            headers=authorization, timeout=timeout_s, follow_redirects=True, transport=transport
        ) as http:
            for before_s in range(0, window_s, _QUERY_S):
                seconds = min(_QUERY_S, window_s - before_s)
                asked = {"query": f"{selector}[{seconds}s]", "time": f"{until_s - before_s:.3f}"}
                with http.stream("GET", f"{url.rstrip('/')}/api/v1/query", params=asked) as answer:
                    if not answer.is_success:
                        said = next(answer.iter_text(300), "").strip()
                        raise NodetuneError(f"{url} answers {answer.status_code}: {said}")
                    _add_json(recording, answer.iter_bytes(), "data.result.item", is_a_log=False)
    except (httpx2.InvalidURL, httpx2.UnsupportedProtocol) as error:
        raise InputError(f"{url} is not a URL of Prometheus: {error}") from None
    except httpx2.HTTPError as error:
        raise NodetuneError(f"cannot read {url}: {error}") from None
    recording.until_s = min(until_s, time.time())
    if not recording.gpus:
        raise NodetuneError(
            f"{url} has no series of dcgm-exporter in that range",
            hint="check --window, --until and --selector, and that it scrapes dcgm-exporter",
        )
    return recording


def read_json(text: Text) -> Recording | None:
    """Read answers to queries, or only their lists of series, as promtool and jq print them."""
    remarks = len([*takewhile(lambda line: _AROUND_JSON.match(f"\n{line}"), text.head)])
    start = "".join(text.head[remarks:])[: 1 << 16].lstrip()
    if not (
        re.match(r'[\[{\s]*\{\s*"\w+"\s*:', start) and re.search(r'"(metric|resultType)"', start)
    ):
        return None
    prefix = "item" if start[0] == "[" else "result.item" if '"result"' in start else ""
    recording = Series(text.path, "Prometheus's JSON", episodes.UTC)
    chunks = (_AROUND_JSON.sub("", block).encode() for block in text.blocks(remarks))
    _add_json(recording, chunks, f"data.{prefix}" if '"data"' in start else prefix, is_a_log=True)
    return recording


def read_exposition(text: Text) -> Recording | None:
    """Read one scrape after another. Without times, a scrape ends where a series comes again."""
    if not any(_EXPOSITION.match(line) for line in text.head[:50]):
        return None
    recording = Series(text.path, "an exporter's /metrics text")
    scrape, seen, line = 0, set[str](), 0
    spans: dict[GpuId, tuple[int, int]] = {}
    stamp_digits, intake = None, _Intake(recording)
    for block in text.blocks():
        points: dict[str, list[tuple[float, float]]] = defaultdict(list)
        last_line = line + block.count("\n") + 1
        for number, series, value, stamp in _samples(recording, block, line + 1):
            if number == last_line and stamp_digits not in (None, len(stamp)):
                recording.damage.show(f"line {number}", f"{value} {stamp}")  # it was cut short
                continue
            if series in seen:
                scrape, seen = scrape + 1, set()
            seen.add(series)
            try:
                points[series].append((float(stamp or scrape), float(value)))
            except ValueError:
                error = InputError(f"{text.path}, line {number}: {series:.60} is {value!r:.40}")
                recording.damage.add([number], error)
            else:
                recording.clock = episodes.UTC if stamp else episodes.UNTIMED
                stamp_digits = len(stamp)
        for series, found in points.items():
            labels = labels_of(series)
            intake.add(labels, np.array(found))
            gpu = gpu_of(labels)
            first, last = spans.get(gpu, (int(found[0][0]), 0))
            spans[gpu] = first, max(last, int(found[-1][0]))
        line = last_line - 1
        recording.damage.check(line)
    intake.flush()
    recording.find_gpus_that_left(spans, margin=1)
    return recording


def _samples(recording: Series, block: str, first_line: int) -> Iterator[tuple[int, str, str, str]]:
    """Yield the line, series, value and time of each sample of a metric that we know."""
    for number, line in enumerate(map(str.strip, block.split("\n")), first_line):
        if not line or line[0] == "#":
            continue
        sample = _SAMPLE.fullmatch(line)
        known = sample and _is_known(sample[1])
        # Where a recorder was cut off and started again, two lines have run together.
        if not sample or (known is None and line.count("{") > 1):
            if not (SHELL_LINE.match(line[:200]) or re.match(REMARK, line)):
                recording.damage.show(f"line {number}", line)
        elif known is None:
            raise InputError(
                f"{recording.source}, line {number}: the labels of {sample[1]!r:.60} are malformed",
                hint='write them like {gpu="0"}',
            )
        elif known:
            yield number, sample[1], sample[2], sample[3] or ""


@lru_cache(maxsize=1 << 14)
def _is_known(series: str) -> bool | None:
    """Return whether we read this series, or None if its labels are malformed."""
    name, brace, labels = series.partition("{")
    if brace and not _LABELS.fullmatch(brace + labels):
        return False if name and not fields.field_of(name) and "{" not in labels else None
    return bool(fields.field_of(labels_of(series).get("__name__", "")))


def _add_json(recording: Series, chunks: Iterable[bytes], prefix: str, *, is_a_log: bool) -> None:
    """Add answers. Those of a log were appended, so one that is cut short leaves the earlier."""
    bounded, intake = BoundedJson(recording.source, chunks), _Intake(recording)
    try:
        for series in ijson.items(
            ijson.from_iter(bounded), prefix, use_float=True, multiple_values=True
        ):
            labels = {name.lower(): str(value) for name, value in series["metric"].items()}
            points = series["values"] if "values" in series else [series["value"]]
            if not labels.keys() & {"uuid", *_HOSTS}:  # a sum or a mean, by its other labels
                others = sorted(labels.keys() - {"__name__", "gpu", "device", "gpu_i_id"})
                labels["instance"] = "/".join(labels[name] for name in others)
            intake.add(labels, np.array(points, float).reshape(-1, 2))
    except (ijson.JSONError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        if not (is_a_log and bounded.has_whole_value and isinstance(error, ijson.JSONError)):
            raise InputError(
                f"{recording.source} is not a whole answer of Prometheus: {cause}"
            ) from None
        recording.notes.append(f"It is read only up to an answer that is not whole: {cause}.")
    intake.flush()


class _HeldSeries(NamedTuple):
    gpu: GpuId
    metric: str | None  # any function of a query drops the name
    field: Field
    samples: Array  # a time and a value in each row


class _Intake:
    """Adds series to a recording, many at a time.

    Adding one costs far more than reading it. Since their GPUs are counted while they are held,
    a source that has too many is refused before that cost.
    """

    def __init__(self, recording: Series) -> None:
        self._recording = recording
        self._held: list[_HeldSeries] = []
        self._held_samples = 0

    def add(self, labels: Mapping[str, str], samples: Array) -> None:
        metric = labels.get("__name__")
        field = UTILIZATION if metric is None else fields.field_of(metric)
        if not field:
            return
        if metric is None and TAKEN not in self._recording.notes:
            self._recording.notes.append(TAKEN)
        gpu = gpu_of(labels)
        self._recording.count(gpu)
        self._recording.models.setdefault(gpu, labels.get("modelname", ""))
        self._held.append(_HeldSeries(gpu, metric, field, samples))
        self._held_samples += len(samples)
        if len(self._held) >= _MOST_HELD_SERIES or self._held_samples >= _MOST_HELD_SAMPLES:
            self.flush()

    def flush(self) -> None:
        for series in self._held:
            _add(self._recording, series)
        self._held, self._held_samples = [], 0


def _add(recording: Series, series: _HeldSeries) -> None:
    gpu, metric, field, samples = series
    at_s, values = samples.T
    if metric is None and not _may_be_percentages(values):
        raise InputError(
            f"{recording.source} has a series with no metric name, and values that "
            "may not be percentages",
            hint="query DCGM_FI_DEV_GPU_UTIL itself",
        )
    if not np.isfinite(at_s).all():
        raise InputError(f"{recording.source} has a time that is not a number")
    at_s = np.where(at_s > _LATEST_S, at_s / 1000, at_s)
    converted = field.convert(values)
    recording.add(gpu, at_s, {field.column: converted})
    if len(wrong := values[np.isnan(converted) & (values < fields.DCGM_BLANK)]):
        place = f"{metric or field.column:.60} of GPU {gpu.name!r:.60} where it is out of range"
        recording.damage.show(place, f"{wrong[0]:g}")


def _may_be_percentages(values: Array) -> bool:
    too_high = int(np.count_nonzero(values > 100))
    return too_high <= MOST_STRAYS * len(values) and not fields.may_be_ratios(values)


def gpu_of(labels: Mapping[str, str]) -> GpuId:
    """Name a GPU by its UUID, or else by its host and index. A MIG instance counts as a GPU."""
    host = next(filter(None, map(labels.get, _HOSTS)), "")
    name = labels.get("uuid") or labels.get("gpu") or labels.get("device") or UNNAMED
    part = f"/{labels['gpu_i_id']}" if labels.get("gpu_i_id") else ""
    return GpuId("" if labels.get("uuid") else host, name + part)


@lru_cache(maxsize=1 << 14)
def labels_of(series: str) -> dict[str, str]:
    """Parse `name{label="value"}`. Labels are in lower case, since exporters differ in that."""
    labels = {name.lower(): value for name, value in _LABEL.findall(series)}
    name = series.partition("{")[0].strip()
    named = name and ("{" in series or re.fullmatch(r"DCGM_\w+", name))
    return {"__name__": name, **labels} if named else labels
