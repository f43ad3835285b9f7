"""Asks the node's own GPU sampler for its history."""

from __future__ import annotations

from typing import cast

from nodetune.model.gpu import SamplerReport
from nodetune.model.profile import Profile
from nodetune.node.linux.http_client import LocalServer
from nodetune.node.metrics import credentials


def served_samples(
    profile: Profile, seconds: int, root: str = "", timeout_s: float = 30
) -> SamplerReport | None:
    """Return the report of the last `seconds`, or None if the sampler does not answer."""
    if not (profile.gpu.sampler and profile.gpu.port):
        return None
    server = LocalServer(
        profile.metrics.address,
        profile.gpu.port,
        tls=credentials.tls_files(profile.metrics, root) is not None,
        token=credentials.token(profile.metrics),
        timeout_s=timeout_s,
    )
    return cast("SamplerReport | None", server.get_json(f"/samples?seconds={seconds}"))
