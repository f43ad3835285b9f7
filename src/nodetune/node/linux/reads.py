"""What a knob or a platform needs in a snapshot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nodetune.model.snapshot import Snapshot
from nodetune.node.linux.collecting import add_digests, add_files, add_links
from nodetune.node.linux.service import Service
from nodetune.node.linux.tree import Tree

MANAGED_IRQS = "managed_irqs"  # it costs a write to each IRQ's file


@dataclass(frozen=True)
class Reads:
    files: Sequence[str] = ()  # paths, with `*` as a wildcard
    links: Sequence[str] = ()  # the same, for symbolic links whose target matters
    services: Sequence[str] = ()  # units, read with their drop-ins and environment files
    secrets: Sequence[str] = ()  # paths of which only a digest is kept
    questions: Sequence[str] = ()  # facts that a live node finds only when asked: MANAGED_IRQS

    @classmethod
    def union(cls, many: Iterable[Reads]) -> Reads:
        wanted: dict[str, set[str]] = defaultdict(set)
        for reads in many:
            for kind, items in vars(reads).items():
                wanted[kind].update(items)
        return cls(**{kind: sorted(items) for kind, items in wanted.items()})

    def add_to(self, snapshot: Snapshot, tree: Tree) -> None:
        add_files(snapshot, tree, *self.files)
        add_links(snapshot, tree, *self.links)
        add_digests(snapshot, tree, *self.secrets)
        for unit in self.services:
            Service.collect(snapshot, tree, unit)
