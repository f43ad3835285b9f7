"""Gets a node's GPU samples for the controller, even where nothing is installed."""

from __future__ import annotations

import time

from nodetune.model import paths
from nodetune.model.gpu import SamplerReport
from nodetune.model.plan import Plan
from nodetune.node.function import node_function
from nodetune.node.gpu.client import served_samples
from nodetune.node.gpu.nvml_process import START_TIMEOUT_S
from nodetune.node.gpu.sampler import WAITING, Sampler
from nodetune.node.linux import files


@node_function(takes_s=lambda sample_s, **_: sample_s)
def samples(history_s: int, sample_s: int, without_pods: bool, root: str = "") -> SamplerReport:
    """Return the service's history, or else sample for `sample_s`."""
    stored = files.read(root + paths.PLAN)
    profile = Plan.load(stored).profile if stored else None
    served = profile and served_samples(profile, history_s, root)
    if served and (served["gpus"] or not without_pods):
        return served
    rules = profile.tiers if profile and profile.tiers.enabled else None
    sampler, started = Sampler(rules, root, without_pods=without_pods), time.monotonic()
    try:
        sampler.tick()
        while sampler.problem == WAITING and time.monotonic() < started + START_TIMEOUT_S:
            sampler.tick()
        until = time.monotonic() + sample_s
        while sampler.problem in (None, WAITING) and time.monotonic() < until:
            sampler.tick()
        return sampler.report(time.monotonic() - started + 1)
    finally:
        sampler.close()
