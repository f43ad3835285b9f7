"""What a knob or a platform needs in a snapshot."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nodetune.model.snapshot import Snapshot
from nodetune.node.linux.collecting import add_digests, add_files, add_links
from nodetune.node.linux.service import Service
from nodetune.node.linux.tree import Tree


@dataclass(frozen=True)
class Reads:
    files: Sequence[str] = ()  # paths, with `*` as a wildcard
    links: Sequence[str] = ()  # the same, for symbolic links whose target matters
    services: Sequence[str] = ()  # units, read with their drop-ins and environment files
    secrets: Sequence[str] = ()  # paths of which only a digest is kept

    @classmethod
    def union(cls, many: Iterable[Reads]) -> Reads:
        parts = zip(*((r.files, r.links, r.services, r.secrets) for r in many))
        return cls(*(sorted(set().union(*part)) for part in parts))

    def add_to(self, snapshot: Snapshot, tree: Tree) -> None:
        add_files(snapshot, tree, *self.files)
        add_links(snapshot, tree, *self.links)
        add_digests(snapshot, tree, *self.secrets)
        for unit in self.services:
            Service.collect(snapshot, tree, unit)
