"""Reads a cgroup's counters, pressure and CPU limit. None means that the kernel does not say."""

from __future__ import annotations

from nodetune.node.linux import files


def cpu_stat(folder: str) -> dict[str, int]:
    rows = (line.split() for line in files.read_line(f"{folder}/cpu.stat").splitlines())
    return {name: int(value) for name, value in rows}


def used_us(folder: str) -> int | None:
    return counter(files.read_line(f"{folder}/cpu.stat"), "usage_usec")


def throttled_us(folder: str) -> int | None:
    return counter(files.read_line(f"{folder}/cpu.stat"), "throttled_usec")


def counter(text: str, name: str) -> int | None:
    """Return one row of a file such as cpu.stat, without the cost of parsing the others."""
    return _number_after(f"\n{name} ", f"\n{text}")


def pressure_us(folder: str, resource: str = "cpu", *, full: bool = False) -> int | None:
    """Return the time in which some of its tasks waited for a resource, or if `full`, all did."""
    some, _, every = files.read_line(f"{folder}/{resource}.pressure").partition("\n")
    return _number_after("total=", every if full else some)


def cpu_limit(folder: str) -> float | None:
    """Return its limit in CPUs, or None if it has none."""
    quota, _, period = files.read_line(f"{folder}/cpu.max").partition(" ")
    return int(quota) / int(period) if quota.isdigit() else None


def _number_after(prefix: str, text: str) -> int | None:
    number = text.partition(prefix)[2].partition("\n")[0]
    return int(number) if number else None
