"""A stand-in clock for retries, on which each pause passes at once."""

import time
from types import SimpleNamespace

import tenacity

from nodetune.kube import retry, transport


def skip_pauses(monkeypatch):
    """Return the list to which each pause's seconds are added. The clock is their sum."""
    pauses = []
    clock = SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append, time=time.time)
    for module in (tenacity, tenacity.nap, retry, transport):
        monkeypatch.setattr(module, "time", clock)
    return pauses
