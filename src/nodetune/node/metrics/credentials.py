"""The token and the certificate of the node's metrics, which servers and clients both read."""

from __future__ import annotations

import os

from nodetune.model import paths
from nodetune.model.profile import Metrics
from nodetune.node.linux import files


def tls_files(settings: Metrics, root: str = "") -> tuple[str, str] | None:
    """Return the paths of the certificate and its key, if either is there."""
    beside_token = [os.path.dirname(settings.token_file)] if settings.token_file else []
    for folder in (*beside_token, root + os.path.dirname(paths.PLAN)):
        pair = f"{folder}/tls.crt", f"{folder}/tls.key"
        if any(map(os.path.lexists, pair)):
            return pair
    return None


def token(settings: Metrics) -> str:
    return files.read(settings.token_file).strip() if settings.token_file else ""
