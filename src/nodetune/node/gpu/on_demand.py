"""Gets a node's GPU samples for the controller, even where nothing is installed."""

from __future__ import annotations

import http.client
import json
import ssl
import time
from typing import Any

from nodetune.model import paths
from nodetune.model.plan import Plan
from nodetune.model.profile import Profile
from nodetune.node import files, serving
from nodetune.node.gpu.nvml_process import START_TIMEOUT_S
from nodetune.node.gpu.sampler import WAITING, Sampler

SAMPLES = "nodetune.node.gpu.on_demand:samples"


def samples(history_s: int, sample_s: int, without_pods: bool, root: str = "") -> dict[str, Any]:
    """Return the service's history, or else sample for `sample_s`."""
    stored = files.read(root + paths.PLAN)
    profile = Plan.load(stored).profile if stored else None
    served = profile and _from_the_service(profile, history_s, root)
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


def _from_the_service(profile: Profile, seconds: int, root: str) -> dict[str, Any] | None:
    if not (profile.gpu.sampler and profile.gpu.port):
        return None
    server = profile.metrics.address, profile.gpu.port
    connection = http.client.HTTPConnection(*server, timeout=30)
    if serving.tls_files(profile.metrics, root):
        # The request does not leave the node, which need not have its certificate's CA.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(*server, timeout=30, context=context)
    try:
        headers = {"Authorization": f"Bearer {serving.token(profile.metrics)}"}
        connection.request("GET", f"/samples?seconds={seconds}", headers=headers)
        return dict(json.load(connection.getresponse()))
    except (OSError, ValueError, http.client.HTTPException):
        return None
    finally:
        connection.close()
