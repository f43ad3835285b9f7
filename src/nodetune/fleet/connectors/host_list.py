"""Splits a command line's list of hosts, in which a label selector can have commas of its own."""

import re

from nodetune.fleet.connectors.addressing import PREFIX
from nodetune.model.errors import InputError

# Those within the brackets of `pool in (a,b)` separate nothing.
_COMMA = re.compile(r",(?![^()]*\))")

# The selectors that have matched no node. An inventory keeps no trace of them.
unmatched: set[str] = set()


def describe_unmatched() -> str:
    selectors = " or ".join(sorted(unmatched))
    return f"the cluster has no Linux node with {selectors}, the control plane aside"


def is_selector(text: str) -> bool:
    """Return whether the text can only be a label selector, and not a node's or a host's name."""
    return any(sign in text for sign in "=!(")


def split(argument: str) -> list[str]:
    """Return the entries of an argument. Raise InputError where it can be read in two ways.

    `@kubernetes/a=1,b=2,@kubernetes/gpu-0` has two: a selector of two labels, and a node.
    """
    if PREFIX not in argument:
        return argument.split(",")
    entries: list[str] = []
    for part in _COMMA.split(argument):
        last = entries[-1] if entries else ""
        after_selector = last.startswith(PREFIX) and is_selector(last)
        # No selector has an @ or a colon, so `@local`, `user@host` and `ssh://host` are entries.
        if "@" in part or ":" in part or not (after_selector or is_selector(part)):
            entries.append(part)
        elif after_selector and is_selector(part):
            entries[-1] += f",{part}"
        else:
            raise InputError(
                f"{part!r} in {argument} could be a host, or a part of a label selector",
                hint=f"begin each node or selector with {PREFIX}, and put SSH hosts first; "
                "a label without a value needs an inventory file",
            )
    return entries
