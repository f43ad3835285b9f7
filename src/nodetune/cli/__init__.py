"""The commands. Each reads its options, calls another package, and prints the result."""

from nodetune.cli.group import main

__all__ = ["main"]
