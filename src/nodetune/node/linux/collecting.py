"""Copies parts of a file tree into a snapshot. What does not exist is left out."""

from __future__ import annotations

from nodetune.model.snapshot import Snapshot, digest, to_text
from nodetune.node.linux.tree import Tree


def add_files(snapshot: Snapshot, tree: Tree, *patterns: str) -> None:
    for pattern in patterns:
        for path in tree.glob(pattern):
            if (content := tree.read(path)) is not None:
                snapshot.files[path] = to_text(content)


def add_links(snapshot: Snapshot, tree: Tree, *patterns: str) -> None:
    for pattern in patterns:
        for path in tree.glob(pattern):
            if (target := tree.link(path)) is not None:
                snapshot.links[path] = target


def add_digests(snapshot: Snapshot, tree: Tree, *paths: str) -> None:
    """Keep only a digest of each file, as for a secret."""
    for path in paths:
        if (content := tree.read(path)) is not None:
            snapshot.facts.setdefault("digests", {})[path] = digest(content)
