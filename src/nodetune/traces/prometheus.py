"""Reads dcgm-exporter's series: from Prometheus, from its JSON, or from the exporter's text."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import httpx2
import ijson
import numpy as np

from nodetune.diagnosis import episodes
from nodetune.errors import InputError, NodetuneError
from nodetune.traces import fields
from nodetune.traces.fields import Field
from nodetune.traces.recording import UNNAMED, Gpu, Recording, Series
from nodetune.traces.table import Array, Text

_LABEL = re.compile(r'(\w+)\s*=\s*"((?:[^"\\]|\\.)*)"')
_SAMPLE = re.compile(
    r"^[ \t]*((?=[\w{])[\w:]*(?:\{.*\})?)[ \t]+(\S+)(?:[ \t]+([\d.e+]+))?[ \t]*$", re.M
)
_EXPOSITION = re.compile(r"# (HELP|TYPE) \w+ |\w*\{.*\} +\S+( \d+)? *$|DCGM_\w+ \S+$")
UTILIZATION = Field("gpu_busy")
TAKEN = "Its series do not name their metric, so they are taken as utilization in percent."
_HOSTS = ("hostname", "node", "instance")
_QUERY_S = 1800
_LATEST_S = 1e11  # a later time is in milliseconds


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
                    _add_json(recording, answer.iter_bytes(), "data.result.item")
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
    start = "".join(text.head)[: 1 << 16].lstrip()
    if not (
        re.match(r'[\[{\s]*\{\s*"\w+"\s*:', start) and re.search(r'"(metric|resultType)"', start)
    ):
        return None
    prefix = "item" if start[0] == "[" else "result.item" if '"result"' in start else ""
    recording = Series(text.path, "Prometheus's JSON", episodes.UTC)
    chunks = (block.encode() for block in text.blocks())
    _add_json(recording, chunks, f"data.{prefix}" if '"data"' in start else prefix)
    return recording


def read_exposition(text: Text) -> Recording | None:
    """Read one scrape after another. Without times, a scrape ends where a series comes again."""
    if not any(_EXPOSITION.match(line) for line in text.head[:50]):
        return None
    recording = Series(text.path, "an exporter's /metrics text")
    scrape, seen = 0, set[str]()
    for block in text.blocks():
        points: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for series, value, stamp in _SAMPLE.findall(block):
            if not fields.field_of(labels_of(series).get("__name__", "")):
                continue
            if series in seen:
                scrape, seen = scrape + 1, set()
            seen.add(series)
            recording.clock = episodes.UTC if stamp else episodes.UNTIMED
            try:
                points[series].append((float(stamp or scrape), float(value)))
            except ValueError:
                raise InputError(f"{text.path}: {series:.60} is {value!r:.40}") from None
        for series, found in points.items():
            _add(recording, labels_of(series), *np.array(found).T)
    return recording


def _add_json(recording: Series, chunks: Iterable[bytes], prefix: str) -> None:
    try:
        for series in _items(chunks, prefix):
            labels = {name.lower(): str(value) for name, value in series["metric"].items()}
            points = series["values"] if "values" in series else [series["value"]]
            at_s, values = np.array(points, float).reshape(-1, 2).T
            if not labels.keys() & {"uuid", *_HOSTS}:  # a sum or a mean, by its other labels
                others = sorted(labels.keys() - {"__name__", "gpu", "device", "gpu_i_id"})
                labels["instance"] = "/".join(labels[name] for name in others)
            if "__name__" not in labels:  # any function drops the name
                if (values > 100).any() or (not (values > 1).any() and (values % 1 > 0).any()):
                    raise InputError(
                        f"{recording.source} has a series with no metric name, and values that "
                        "may not be percentages",
                        hint="query DCGM_FI_DEV_GPU_UTIL itself",
                    )
                labels["__name__"] = UTILIZATION.column
                recording.notes[:] = [TAKEN]
            _add(recording, labels, at_s, values)
    except (ijson.JSONError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{recording.source} is not a whole answer of Prometheus: {cause}"
        ) from None


def _items(chunks: Iterable[bytes], prefix: str) -> Iterator[Any]:
    source = ijson.from_iter(filter(None, chunks))
    yield from ijson.items(source, prefix, use_float=True, multiple_values=True)


def _add(recording: Series, labels: Mapping[str, str], at_s: Array, values: Array) -> None:
    if field := fields.field_of(labels["__name__"]):
        if not np.isfinite(at_s).all():
            raise InputError(f"{recording.source} has a time that is not a number")
        at_s = np.where(at_s > _LATEST_S, at_s / 1000, at_s)
        recording.add(gpu_of(labels), at_s, {field.column: field.convert(values)})


def gpu_of(labels: Mapping[str, str]) -> Gpu:
    """Name a GPU by its UUID, or else by its host and index. A MIG instance counts as a GPU."""
    host = next(filter(None, map(labels.get, _HOSTS)), "")
    name = labels.get("uuid") or labels.get("gpu") or labels.get("device") or UNNAMED
    part = f"/{labels['gpu_i_id']}" if labels.get("gpu_i_id") else ""
    return Gpu("" if labels.get("uuid") else host, name + part)


@lru_cache(maxsize=1 << 14)
def labels_of(series: str) -> dict[str, str]:
    """Parse `name{label="value"}`. Labels are in lower case, since exporters differ in that."""
    labels = {name.lower(): value for name, value in _LABEL.findall(series)}
    name = series.partition("{")[0].strip()
    named = name and ("{" in series or re.fullmatch(r"DCGM_\w+", name))
    return {"__name__": name, **labels} if named else labels
