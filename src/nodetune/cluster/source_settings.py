"""Chooses the source of samples for `nodetune cluster serve`."""

from dataclasses import dataclass
from pathlib import Path

from nodetune.cluster import fetching, sources
from nodetune.kube.tokens import read_token, require_safe_url


@dataclass(frozen=True)
class SourceSettings:
    """Where GPUs' samples come from: Prometheus if it is named, or else the nodes' samplers."""

    node_port: int
    node_ca: Path | None
    node_server_name: str | None
    prometheus: str | None
    scrape_interval: int
    source_token_file: Path | None

    def open(self) -> sources.NodeSamplers | sources.Prometheus:
        """Return the source. A file that cannot be used is refused now, and not at a fetch."""
        token_file = self.source_token_file
        if self.prometheus:
            require_safe_url(self.prometheus, has_token=bool(token_file))
        if token_file:
            read_token(token_file)
        if self.prometheus:
            return sources.Prometheus(self.prometheus, self.scrape_interval, token_file)
        if self.node_ca:
            fetching.read_authority(self.node_ca)
        return sources.NodeSamplers(self.node_port, token_file, self.node_ca, self.node_server_name)
