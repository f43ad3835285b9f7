"""The Grafana dashboard."""

from typing import Any, NamedTuple

_NODE = 'node=~"$node"'
_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_WIDTH = 24
_MOST_SERIES = 20


class Panel(NamedTuple):
    title: str
    query: str
    description: str
    legend: str = ""
    unit: str = "none"


def _starved() -> str:
    """A GPU pod's share of time in which it waits for a CPU."""
    wait = f'nodetune_gpu_pod_cpu_wait_ratio{{{_NODE},pod!=""}}'
    return f"max by (node, namespace, pod) ({wait})"


# Each counts nodes or GPUs that need attention, and has no value where nothing reports.
COUNTS = [
    Panel("Not answering", f'sum(1 - min by (node) (up{{job=~"nodetune-.*",{_NODE}}}))', "Nodes"),
    Panel("Starved GPU pods", f"sum({_starved()} > bool 0.2)", "They wait over 20% of the time"),
    Panel(
        "Detached agents", f"sum(1 - nodetune_agent_attached{{{_NODE}}})", "See `nodetune status`"
    ),
    Panel(
        "Drifted nodes", f"sum(nodetune_drift_changes{{{_NODE}}} > bool 0)", "See `nodetune status`"
    ),
    Panel("Reboots pending", f"sum(nodetune_reboot_pending{{{_NODE}}})", "See `apply --reboot`"),
    Panel(
        "Lost GPUs",
        f"sum(max by (node, UUID) (nodetune_gpu_lost{{{_NODE}}}))",
        "See `nodetune verify`",
    ),
]
CHARTS = [
    Panel(
        "GPU busy, the idlest",
        f"bottomk({_MOST_SERIES}, max by (node, gpu) (nodetune_gpu_busy_ratio{{{_NODE}}}))",
        "The share of the time in which any kernel ran. `nodetune gpu diagnose` says why.",
        "{{node}} GPU {{gpu}}",
        "percentunit",
    ),
    Panel(
        "GPU pods' wait for a CPU, the worst",
        f"topk({_MOST_SERIES}, {_starved()})",
        "`nodetune why` says who had the CPU instead.",
        "{{namespace}}/{{pod}} on {{node}}",
        "percentunit",
    ),
    Panel(
        "Time that critical pods lost, by cause",
        f"sum by (cause) (rate(nodetune_pod_lost_seconds_total{{{_NODE}}}[$__rate_interval]))",
        "Seconds of their threads' time, for each second.",
        "{{cause}}",
    ),
    Panel(
        "CPUs used, by tier",
        f"sum by (tier) (rate(nodetune_pod_cpu_seconds_total{{{_NODE}}}[$__rate_interval])"
        " * on (node, uid) group_left (tier) nodetune_pod_info)",
        "Batch pods get what the others leave.",
        "{{tier}}",
    ),
    Panel(
        "GPUs by verdict",
        f"sum by (verdict) (max by (node, UUID, verdict) (nodetune_gpu_verdict{{{_NODE}}})) > 0",
        "What held each GPU back over the last 5 minutes.",
        "{{verdict}}",
    ),
    Panel(
        "Time that CPU limits held pods back, the worst",
        f"topk({_MOST_SERIES}, rate(nodetune_pod_throttled_seconds_total{{{_NODE}}}"
        "[$__rate_interval]))",
        "Seconds for each second. Raise or remove a critical pod's limit.",
        "{{namespace}}/{{pod}} on {{node}}",
    ),
]


def dashboard() -> dict[str, Any]:
    width = _WIDTH // len(COUNTS)
    counts = [
        _count(panel, {"x": n * width, "y": 0, "w": width, "h": 4})
        for n, panel in enumerate(COUNTS)
    ]
    charts = [
        _panel("timeseries", panel, {"x": n % 2 * 12, "y": 4 + n // 2 * 8, "w": 12, "h": 8})
        for n, panel in enumerate(CHARTS)
    ]
    nodes = {
        "name": "node",
        "label": "Node",
        "type": "query",
        "datasource": _SOURCE,
        "query": 'label_values(up{job=~"nodetune-.*"}, node)',
        "refresh": 2,
        "multi": True,
        "includeAll": True,
        "allValue": ".+",
        "current": {"text": "All", "value": "$__all"},
    }
    source = {"name": "datasource", "label": "Source", "type": "datasource", "query": "prometheus"}
    return {
        "uid": "nodetune",
        "title": "nodetune",
        "schemaVersion": 39,
        "time": {"from": "now-3h", "to": "now"},
        "refresh": "1m",
        "templating": {"list": [source, nodes]},
        "panels": [{"id": number, **panel} for number, panel in enumerate(counts + charts, 1)],
    }


def _count(panel: Panel, place: dict[str, int]) -> dict[str, Any]:
    found = _panel("stat", panel, place)
    steps = [(None, "text"), (0, "green"), (1, "red")]
    thresholds = {"mode": "absolute", "steps": [{"value": v, "color": c} for v, c in steps]}
    found["fieldConfig"]["defaults"]["thresholds"] = thresholds
    found["targets"][0] |= {"instant": True, "range": False}
    return found


def _panel(kind: str, panel: Panel, place: dict[str, int]) -> dict[str, Any]:
    return {
        "type": kind,
        "title": panel.title,
        "description": panel.description,
        "datasource": _SOURCE,
        "gridPos": place,
        "fieldConfig": {"defaults": {"unit": panel.unit, "min": 0}, "overrides": []},
        "targets": [{"refId": "A", "expr": panel.query, "legendFormat": panel.legend}],
    }
