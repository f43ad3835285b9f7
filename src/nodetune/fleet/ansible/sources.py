"""Refuses an inventory that Ansible would misread, or would take minutes to read."""

import codecs
import os
import re
import string
from pathlib import Path

from nodetune.model.errors import InputError, failing_as

LIMIT_MIB = 16
MOST_HOSTS_IN_RANGES = 100_000
_YAML = (".yml", ".yaml", ".json")
_VARIABLE_FOLDERS = ("group_vars", "host_vars")
_RANGE = re.compile(r"\[([0-9]{0,30}|[a-zA-Z]):([0-9]{1,30}|[a-zA-Z])(?::([0-9]{1,30}))?\]")
# A host is the first word of its line, in INI and YAML. A later word may be a template's slice.
_HOST_WITH_RANGE = re.compile(r"""\n[ \t]*+["']?([\w.-]*+\[[\w.:\[\]-]*+)""")


def require_readable(source: Path) -> None:
    """Raise InputError unless the inventory, a file or a folder, is within the limits."""
    if not source.exists():
        raise InputError(f"there is no inventory {source}")
    folder = source if source.is_dir() else source.parent
    patterns: set[str] = set()
    with failing_as(f"cannot read {source}"):
        for name in _VARIABLE_FOLDERS:
            for path in filter(Path.is_file, (folder / name).rglob("*")):
                _require_small(path)
        for path in filter(Path.is_file, source.glob("[!.]*") if source.is_dir() else [source]):
            patterns |= _host_ranges(path)
    if sum(map(_count_hosts, patterns)) > MOST_HOSTS_IN_RANGES:
        raise InputError(
            f"the ranges in {source} are over the limit of {MOST_HOSTS_IN_RANGES:,} hosts",
            hint=f"the largest is {max(patterns, key=_count_hosts)[:80]}",
        )


def _require_small(path: Path) -> None:
    if path.stat().st_size > LIMIT_MIB << 20:
        raise InputError(f"{path} is over the limit of {LIMIT_MIB} MiB for an Ansible inventory")


def _host_ranges(path: Path) -> set[str]:
    """Return the hosts that a file writes as ranges, such as gpu-[01:16]."""
    if os.access(path, os.X_OK) and path.stat().st_size > LIMIT_MIB << 20:
        return set()  # a program, whose output is the inventory
    _require_small(path)
    content = path.read_bytes()
    # In an INI file, Ansible takes the mark for the start of a host's name.
    is_marked_ini = content.startswith(codecs.BOM_UTF8) and path.suffix not in _YAML
    if is_marked_ini or content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(
            f"{path} starts with a byte order mark, which Ansible misreads",
            hint="save it as UTF-8 without one",
        )
    words = _HOST_WITH_RANGE.findall("\n" + content.decode(errors="replace"))
    return set(filter(_RANGE.search, words))


def _count_hosts(pattern: str) -> float:
    count = 1.0
    for first, last, step in _RANGE.findall(pattern):
        span = max(_position(last) - _position(first), 0)
        count *= span // (int(step or 1) or 1) + 1
    return count


def _position(bound: str) -> int:
    return string.ascii_letters.index(bound) if bound.isalpha() else int(bound or 0)
