"""The commands. Each reads its options, calls another package, and prints the result.

`group` finds a command by its name. A command with a report is a folder, with `command` and its
formatting. `shared` has the common options, `outputs` writes files, and `pages/` has the
templates. Whatever loads pyinfra, a TLS client or numpy is reached through `late`.
"""

from nodetune.cli.group import main

__all__ = ["main"]
