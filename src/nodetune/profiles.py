"""Reads profiles as people write them, and refuses the rest with the source, key and cause."""

import codecs
import difflib
import ipaddress
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from nodetune.errors import InputError
from nodetune.model import documents
from nodetune.model.cpuset import MAX_CPUS, CpuSet
from nodetune.model.profile import Profile
from nodetune.resources import shipped

Layer = dict[str, dict[str, Any]]

_MAX_BYTES = 1 << 20
_ADAPTER = TypeAdapter(Profile)
_KEYS = {table.name: [key.name for key in fields(table.default)] for table in fields(Profile)}  # type: ignore[arg-type]
# Two ways to say one thing: a later layer's choice replaces an earlier layer's.
_ALTERNATIVES = ("housekeeping", "housekeeping_cores")


def read_file(path: Path) -> Layer:
    """A bare name that is no file here means the shipped profile of that name."""
    named = shipped("inventory") / "profiles" / f"{path}.toml"
    if len(path.parts) == 1 and not path.is_file() and named.is_file():
        path = named
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the profile {path}: {error.strerror}") from None
    if len(content) > _MAX_BYTES:
        raise InputError(f"{path} is over the limit of 1 MiB for a profile")
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if utf16 else "utf-8-sig")
        return check(tomllib.loads(re.sub(r"\r\n?", "\n", text)), str(path))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text", hint="save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def check(data: object, source: str) -> Layer:
    if not isinstance(data, Mapping):
        raise InputError(f"{source}: a profile is a table of tables, such as [cpus]")
    layer: Layer = {}
    problems = []
    for table, values in data.items():
        if table == "version":
            if values != documents.VERSION:
                problems.append(f"version: this release reads {documents.VERSION}, not {values!r}")
        elif table not in _KEYS:
            problems.append(_unknown(str(table)))
        elif not isinstance(values, Mapping):
            problems.append(f"{table}: must be a table")
        else:
            layer[table] = {}
            for key, value in values.items():
                try:
                    layer[table][key] = _clean(table, key, value)
                except InputError as error:
                    problems.append(str(error))
    if set(_ALTERNATIVES) <= set(layer.get("cpus", {})):
        problems.append("cpus: give housekeeping or housekeeping_cores, not both")
    if problems:
        raise InputError("\n".join(f"{source}: {problem}" for problem in problems))
    return layer


def merge(layers: Iterable[Layer]) -> Profile:
    merged: Layer = {table: {} for table in _KEYS}
    for layer in layers:
        if set(_ALTERNATIVES) & set(layer.get("cpus", {})):
            merged["cpus"] |= dict.fromkeys(_ALTERNATIVES)
        for table, values in layer.items():
            merged[table] |= values
    profile = _ADAPTER.validate_python(merged)
    metrics = profile.metrics
    if (
        metrics.port
        and not metrics.token_file
        and not ipaddress.ip_address(metrics.address).is_loopback
    ):
        raise InputError(
            f"metrics.address {metrics.address} is not loopback", hint="also set metrics.token_file"
        )
    return profile


def _clean(table: str, key: str, value: Any) -> Any:
    if key not in _KEYS[table]:
        raise InputError(_unknown(f"{table}.{key}"))
    try:
        value = _CLEANERS[key](value) if key in _CLEANERS else value
        return getattr(getattr(_ADAPTER.validate_python({table: {key: value}}), table), key)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].replace("Input should", f"{value!r:.60} should")
        raise InputError(f"{table}.{key}: {cause}") from None
    except InputError as error:
        raise InputError(f"{table}.{key}: {error}") from None


def _unknown(name: str) -> str:
    known = [*_KEYS, *(f"{table}.{key}" for table, keys in _KEYS.items() for key in keys)]
    misplaced = [full for full in known if full.split(".")[-1] == name.lower().split(".")[-1]]
    nearest = misplaced or difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
    return f"unknown key {name!r:.60}; did you mean {nearest[0]}?"


def _cpu_list(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InputError(f'{value!r:.60} is not a CPU list; write it like "0-1,64-65"')
    text = str(value)
    cpus = CpuSet.parse(text, last=MAX_CPUS - 1)
    if not cpus:
        raise InputError("names no CPU", hint="leave the key out to have them planned")
    # N is the machine's last CPU, so such a list stays as it is until there is a machine.
    return " ".join(text.upper().split()) if "N" in text.upper() else str(cpus)


def _choice(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _number(low: int, high: int) -> Callable[[object], int]:
    def clean(value: object) -> int:
        if (
            not re.fullmatch(r"[0-9]{1,9}", str(value).strip())
            or not low <= int(str(value)) <= high
        ):
            raise InputError(f"{value!r:.60} should be a whole number from {low} to {high}")
        return int(str(value))

    return clean


def _matching(pattern: str, what: str) -> Callable[[object], str]:
    def clean(value: object) -> str:
        if not (isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII)):
            raise InputError(f"{value!r:.60} is not {what}")
        return value

    return clean


def _namespaces(value: object) -> list[str]:
    if not isinstance(value, list | tuple):
        raise InputError(f'{value!r:.60} should be a list, such as ["jobs", "team-*"]')
    return [_matching(r"[a-z0-9*-]{1,63}", "a namespace")(name) for name in value]


def _address(value: object) -> str:
    try:
        return str(ipaddress.ip_address(_matching(r"[0-9a-fA-F.:]+", "an IP address")(value)))
    except ValueError:
        raise InputError(f"{value!r:.60} is not an IP address") from None


_CLEANERS: dict[str, Callable[[Any], object]] = {
    "housekeeping": _cpu_list,
    "housekeeping_cores": _number(1, MAX_CPUS),
    "isolation": _choice,
    "gate": _choice,
    "gpu_pods": _choice,
    "label": _matching(r"([a-z0-9.-]{1,253}/)?[\w.-]{1,63}", "a label's key"),
    "critical_namespaces": _namespaces,
    "batch_namespaces": _namespaces,
    "system_namespaces": _namespaces,
    "may_claim_critical": _namespaces,
    "timer_p99_us": _number(1, 10**9 - 1),
    "timer_max_us": _number(1, 10**9 - 1),
    "gap_max_us": _number(1, 10**9 - 1),
    "address": _address,
    "port": _number(0, 65535),
    "token_file": _matching(r"/[\w./-]+", "an absolute path of plain characters"),
}
