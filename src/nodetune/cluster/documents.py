"""Reads the YAML and JSON files that people keep Kubernetes objects in."""

import contextlib
import json
import math
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from nodetune.cluster.objects import MALFORMED
from nodetune.errors import InputError
from nodetune.text_files import read_text

_LARGEST_MIB, _DEEPEST, _MOST_REPEATED = 64, 100, 1_000_000
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def load(path: Path) -> list[Any]:
    """Return every object in the file, including the items of lists."""
    content = read_text(path, _LARGEST_MIB)
    try:
        queue = _parse(content, path)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {min(mark.line + 1, len(content.splitlines()))}" if mark else ""
        cause = getattr(error, "problem", None) or type(error).__name__
        raise InputError(f"{path}{where} is not valid YAML: {cause}") from None
    found = []
    for document in queue:
        items = document.get("items") if isinstance(document, dict) else document
        found += items if isinstance(items, list) else [document]
    return [document for document in found if isinstance(document, dict)]


@contextlib.contextmanager
def reading(path: Path, name: object) -> Iterator[None]:
    """Report a malformed object as an InputError that names it."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        cause = f"has {reprlib.repr(first['input'])} for {key or 'an entry'} ({first['msg']})"
        cause = f"lacks {key!r}" if first["type"] == "missing" else cause
        raise InputError(f"{path}: {name} {cause}") from None
    except RecursionError:
        raise InputError(f"{path}: {name} is nested too deeply") from None
    except KeyError as error:
        raise InputError(f"{path}: {name} lacks {error}") from None
    except MALFORMED as error:
        raise InputError(f"{path}: {name} has a value of the wrong form ({error})") from None


def _parse(content: str, path: Path) -> list[Any]:
    if content.lstrip()[:1] in "{[":
        with contextlib.suppress(ValueError, RecursionError):
            return [json.loads(content)]
        content = content.replace("\t", " ")  # YAML forbids the tabs that JSON is indented with
    _check_size(content, path)
    return list(yaml.load_all(content, _LOADER))


def _check_size(content: str, path: Path) -> None:
    """Refuse YAML that nests too deeply, or whose aliases stand for too much, before loading it."""
    size, repeated = 0, 0
    sizes: dict[str | None, float] = {}
    starts: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, _LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            starts.append((event.anchor, size))
            sizes[event.anchor] = math.inf  # an alias inside it would never end
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = starts.pop()
            sizes[anchor] = size - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value)
            size += 1 + len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            added = int(min(sizes.get(event.anchor, 0), _MOST_REPEATED + 1))
            size, repeated = size + added, repeated + added
        if repeated > _MOST_REPEATED:
            raise InputError(f"{path} has aliases that repeat over {_MOST_REPEATED:,} characters")
        if len(starts) > _DEEPEST:
            raise InputError(f"{path} is nested over {_DEEPEST} levels deep")
