"""EKS's nodeadm writes the kubelet's and containerd's files anew at each boot.

It merges its own drop-ins into them, so each of our edits there has a twin among those.
"""

from __future__ import annotations

from typing import Any

import yaml

from nodetune.knobs.claims import Claims
from nodetune.knobs.knob import render
from nodetune.model.collect import NODEADM_DROP_INS
from nodetune.model.platform import Platform


def keep_across_boots(claims: Claims, node: Platform, section: str, value: dict[str, Any]) -> None:
    if node.distribution.name == "nodeadm":
        text = render("nodeadm.yaml", spec=yaml.safe_dump({"spec": {section: value}}))
        claims.file(f"{NODEADM_DROP_INS}/90-nodetune-{section}.yaml", text)
