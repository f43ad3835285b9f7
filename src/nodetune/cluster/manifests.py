"""The objects that install the cluster process, and the policy that turns classes into tiers."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from nodetune import rendering
from nodetune.cluster.fetching import read_authority
from nodetune.cluster.record import LEASE
from nodetune.errors import InputError
from nodetune.text_files import read_text

NAMESPACE, PORT = "nodetune", 9479


@dataclass(frozen=True)
class Installation:
    image: str
    namespace: str = NAMESPACE
    evict: bool = False
    hpa_ca: Path | None = None  # signed the Secret's certificate; with it, the HPA's API is served
    node_ca: Path | None = None  # signed the nodes' certificates
    serve_args: Sequence[str] = ()


def render(asked: Installation) -> str:
    _require_name(asked.namespace, "namespace")
    bundle = base64.b64encode(read_text(asked.hpa_ca).encode()).decode() if asked.hpa_ca else ""
    values = {**vars(asked), "node_ca": asked.node_ca and read_authority(asked.node_ca)}
    return _render("install", **values, ca_bundle=bundle, lease=LEASE, port=PORT)


def tier_policy(tiers: Mapping[str, str], label: str, api_version: str) -> str:
    """Render a policy that labels each pod with the tier of its PriorityClass."""
    for name in tiers:
        _require_name(name, "PriorityClass")
    return _render("tier-policy", tiers=dict(tiers), label=label, api_version=api_version)


def _require_name(name: str, kind: str) -> None:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", name):
        raise InputError(f"{name!r:.60} cannot be the name of a {kind}")


def _render(template: str, **values: object) -> str:
    objects = list(yaml.safe_load_all(rendering.render(f"cluster/{template}.yaml", **values)))
    # Through JSON, which joins the surrogate pairs that the templates' `tojson` writes.
    return yaml.safe_dump_all(json.loads(json.dumps(objects)), sort_keys=False, width=200)
