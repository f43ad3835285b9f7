"""Finds and reads the kubelet's YAML and JSON files."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

from nodetune.model.errors import NodetuneError
from nodetune.model.snapshot import Snapshot
from nodetune.node.linux.collecting import add_files
from nodetune.node.linux.tree import Tree


def collect_drop_ins(snapshot: Snapshot, tree: Tree, folder: str) -> None:
    """Add each *.conf below the folder. The kubelet follows links to files, but not to folders."""
    for path in tree.glob(f"{folder}/*"):
        if path.endswith(".conf"):
            add_files(snapshot, tree, path)
        if "*" not in path and tree.link(path) is None:
            collect_drop_ins(snapshot, tree, path)


def drop_ins_below(snapshot: Snapshot, folder: str) -> list[str]:
    prefix = f"{folder}/"
    return [p for p in snapshot.files if p.endswith(".conf") and p.startswith(prefix)]


def read_yaml(snapshot: Snapshot, path: str) -> dict[str, Any]:
    """Return the file's table, which the caller must not change."""
    # YAML forbids the tabs that JSON files are often indented with.
    return read_json(snapshot, path) or _parse_yaml(snapshot.files.get(path, ""), path)


@lru_cache(maxsize=64)  # a fleet's hosts repeat the same few files
def _parse_yaml(text: str, path: str) -> dict[str, Any]:
    # Imported late: a snapshot imports the flavours on nodes that have no libraries.
    import yaml

    try:
        # Go's reader stops after the first document.
        document = next(yaml.safe_load_all(text), None) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The error's own text quotes the line, which can hold a token.
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise NodetuneError(f"{path} is not valid YAML, at line {line}") from None
    if not isinstance(document, dict):
        raise NodetuneError(f"{path} is not a table of settings")
    return {str(key): value for key, value in document.items()}


def read_json(snapshot: Snapshot, path: str) -> dict[str, Any]:
    """Return an empty table where the file is absent, or is not a JSON object."""
    try:
        document = json.loads(snapshot.files.get(path, ""))
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}
