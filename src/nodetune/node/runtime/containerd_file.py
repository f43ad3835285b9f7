"""Puts the configuration that provisioning has made for containerd in place."""

from __future__ import annotations

import os

from nodetune.node.function import node_function
from nodetune.node.linux import commands, files


@node_function()
def replace(path: str, text: str) -> None:
    """Leave the old file or the whole new one, and the new one only if containerd takes it."""
    target = os.path.realpath(path)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with files.replacing(target) as aside:
        with open(aside, "w", encoding="utf-8") as file:
            file.write(text)
        commands.run(["containerd", "--config", aside, "config", "dump"])
