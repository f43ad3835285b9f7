"""Installs the token and the certificate with which the node serves its metrics."""

from __future__ import annotations

from nodetune.model.changes import Change, WriteSecret
from nodetune.model.errors import NodetuneError
from nodetune.model.ledger import Entry
from nodetune.model.snapshot import text_digest
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.platform import Platform


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims = Claims(node, KNOB.name)
    # Every copy of an image would hold them.
    if desired.plan is None or node.is_image:
        return claims.changes()
    # A run that was given no secrets, such as the node's own, keeps those that are in use.
    claims.leave(list(desired.plan.profile.metrics.secret_paths.values()))
    writes: list[Change] = []
    for path, text in desired.secrets.items():
        seen = node.snapshot.digest_of(path)
        same, ours = seen == text_digest(text), path in claims.held
        # The ledger keeps no copy of a secret, so a rollback could not bring this one back.
        if seen and not (same or ours):
            raise NodetuneError(
                f"{path} holds another secret, which nodetune did not put there",
                hint="move it away, or change metrics.token_file",
            )
        if not (same and ours):
            writes.append(WriteSecret(path, text, seen, Entry(KNOB.name, "secret", None)))
    return writes + claims.changes()


KNOB = Knob("metrics_secrets", "Token and certificate of the metrics", changes)
