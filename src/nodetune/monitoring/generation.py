"""Writes what Prometheus and Grafana need to watch tuned nodes."""

import ipaddress
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nodetune.files import rendering
from nodetune.model import paths
from nodetune.model.errors import InputError
from nodetune.model.profile import Profile
from nodetune.monitoring.dashboard import dashboard
from nodetune.monitoring.secrets import SERVER_NAME, ensure, save

_TOKEN_FILE = f"{paths.METRICS_FOLDER}/token"
_SECRET = "nodetune-metrics"
_SECRET_FILE = Path("secrets/secret.yaml")
_INTERVAL = "15s"
_DNS_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"


@dataclass(frozen=True)
class Monitoring:
    profile: Profile
    secrets_folder: Path
    targets: Sequence[str]  # NAME or NAME=ADDRESS; with none, the cluster's Nodes are scraped
    selector: str  # of those Nodes
    namespace: str  # of the operator's objects
    labels: Mapping[str, str]  # by which the operator selects them

    def file_names(self) -> list[str]:
        """Return each file's path in the folder. It refuses bad input, and writes nothing."""
        return list(self.files({"token": "", "ca.crt": ""}))

    def generate(self) -> dict[str, str]:
        """Write the files that hold secrets, and return the text of the others by their paths."""
        texts = self.files(ensure(self.secrets_folder))
        save(self.secrets_folder / _SECRET_FILE.name, texts.pop(str(_SECRET_FILE)))
        return texts

    def files(self, secrets: Mapping[str, str]) -> dict[str, str]:
        """Return each file's text, by its path in the folder."""
        if not re.fullmatch(_DNS_NAME, self.namespace):
            raise InputError(f"{self.namespace!r:.60} cannot be the name of a namespace")
        metrics = self.profile.metrics
        token_file = metrics.token_file or _TOKEN_FILE
        address = (
            "0.0.0.0" if ipaddress.ip_address(metrics.address).is_loopback else metrics.address
        )
        # TOML takes JSON's strings, but for the surrogate pairs that ASCII would need.
        folder = json.dumps(str(self.secrets_folder.absolute()), ensure_ascii=False)
        jobs = {job: self._scrape_config(job, port) for job, port in self._ports().items()}
        rules, board = self._rules(), json.dumps(dashboard(), indent=2) + "\n"
        shared = {key: secrets[key] for key in ("token", "ca.crt")}
        objects = [
            self._object("monitoring.coreos.com/v1", "PrometheusRule", "nodetune", spec=rules),
            *(self._scrape_object(job) for job in jobs.values()),
            self._object("v1", "ConfigMap", "nodetune-dashboard", data={"nodetune.json": board}),
        ]
        objects[-1]["metadata"]["labels"]["grafana_dashboard"] = "1"
        return {
            "prometheus.yml": _yaml(
                {"rule_files": ["alerts.yml"], "scrape_configs": [*jobs.values()]}
            ),
            "alerts.yml": _yaml(rules),
            "dashboard.json": board,
            "operator.yaml": _yaml(*objects),
            str(_SECRET_FILE): _yaml(self._object("v1", "Secret", _SECRET, stringData=shared)),
            "metrics.toml": _render(
                "metrics.toml", address=address, token_file=token_file, secrets=folder
            ),
        }

    def _ports(self) -> dict[str, int]:
        profile = self.profile
        if not (profile.gpu.sampler and profile.gpu.port):
            raise InputError("the profile turns off the sampler's port, which the alerts need")
        agent = {"nodetune-agent": profile.metrics.port} if profile.tiers.enabled else {}
        return {
            job: port for job, port in {**agent, "nodetune-gpu": profile.gpu.port}.items() if port
        }

    def _rules(self) -> dict[str, Any]:
        text = _render("alerts.yaml")
        if self.targets:
            text = text.replace(
                "@kubernetes/{{ $labels.node }}", "INVENTORY --limit {{ $labels.node }}"
            )
        return dict(yaml.safe_load(text))

    def _scrape_config(self, job: str, port: int) -> dict[str, Any]:
        config = {
            "job_name": job,
            "scrape_interval": _INTERVAL,
            "scheme": "https",
            "authorization": {"credentials_file": "secrets/token"},
            "tls_config": {"ca_file": "secrets/ca.crt", "server_name": SERVER_NAME},
        }
        if self.targets:
            return {**config, "static_configs": [_static(target, port) for target in self.targets]}
        selectors = (
            {"selectors": [{"role": "node", "label": self.selector}]} if self.selector else {}
        )
        return {
            **config,
            "kubernetes_sd_configs": [{"role": "node", **selectors}],
            "relabel_configs": [
                # Discovery gives the kubelet's port.
                {
                    "source_labels": ["__address__"],
                    "regex": r"(.+):\d+",
                    "target_label": "__address__",
                    "replacement": f"$1:{port}",
                },
                {"source_labels": ["__meta_kubernetes_node_name"], "target_label": "node"},
            ],
        }

    def _scrape_object(self, job: dict[str, Any]) -> dict[str, Any]:
        """Return the same job as the operator's ScrapeConfig."""
        names = {"source_labels": "sourceLabels", "target_label": "targetLabel"}
        steps = [
            *job.get("relabel_configs", []),
            {"target_label": "job", "replacement": job["job_name"]},
        ]
        spec = {
            "scrapeInterval": _INTERVAL,
            "scheme": "HTTPS",
            "authorization": {"credentials": {"name": _SECRET, "key": "token"}},
            "tlsConfig": {
                "ca": {"secret": {"name": _SECRET, "key": "ca.crt"}},
                "serverName": SERVER_NAME,
            },
            "relabelings": [{names.get(k, k): v for k, v in step.items()} for step in steps],
        }
        if self.targets:
            spec["staticConfigs"] = job["static_configs"]
        else:
            selectors = [{"role": "Node", "label": self.selector}] if self.selector else []
            spec["kubernetesSDConfigs"] = [{"role": "Node", "selectors": selectors}]
        version = "monitoring.coreos.com/v1alpha1"
        return self._object(version, "ScrapeConfig", job["job_name"], spec=spec)

    def _object(self, version: str, kind: str, name: str, **body: Any) -> dict[str, Any]:
        metadata = {"name": name, "namespace": self.namespace, "labels": dict(self.labels)}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _static(target: str, port: int) -> dict[str, Any]:
    name, _, address = target.partition("=")
    address = (address or name).strip().lower()
    try:
        host = f"[{address}]" if ipaddress.ip_address(address).version == 6 else address
    except ValueError:
        if not re.fullmatch(_DNS_NAME, host := address):
            raise InputError(
                f"{address!r:.60} is neither a host's name nor an address",
                hint="the ports come from --profile",
            ) from None
    return {"targets": [f"{host}:{port}"], "labels": {"node": name.strip()}}


def _render(name: str, **values: object) -> str:
    return rendering.render(f"monitoring/{name}", **values)


def _yaml(*documents: object) -> str:
    # Through JSON, so that no value is written as an alias of another.
    return yaml.safe_dump_all(json.loads(json.dumps(documents)), sort_keys=False, width=1000)
