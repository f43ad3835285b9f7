"""The pods' tiers and CPU figures, served in Prometheus's text format."""

from __future__ import annotations

import hmac
import logging
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

from nodetune.model.profile import Metrics
from nodetune.node import files
from nodetune.node.pods import Observer

# Name, type, the key in a pod's row, and help.
_POD_METRICS = [
    ("cpu_seconds_total", "counter", "cpu_s", "CPU time that the pod used."),
    ("cpu_wait_seconds_total", "counter", "wait_s", "Time that its threads waited for a CPU."),
    ("throttled_periods_total", "counter", "throttled_periods", "Periods cut short by a limit."),
    ("throttled_seconds_total", "counter", "throttled_s", "Time that a CPU limit held it."),
    ("involuntary_switches_total", "counter", "involuntary_switches", "Times it was preempted."),
    ("runnable_threads", "gauge", "runnable", "Its threads that are on a run queue."),
]

log = logging.getLogger(__name__)


def render(observed: dict[str, Any]) -> str:
    lines: list[str] = []

    def family(
        name: str, kind: str, summary: str, samples: list[tuple[dict[str, str], float]]
    ) -> None:
        lines.extend([f"# HELP nodetune_{name} {summary}", f"# TYPE nodetune_{name} {kind}"])
        lines.extend(f"nodetune_{name}{_labels(labels)} {value}" for labels, value in samples)

    attached = int(observed["agent"] == "attached")
    family("agent_attached", "gauge", "1 while the agent is attached over NRI.", [({}, attached)])
    family(
        "run_queue_length", "gauge", "Runnable threads on the node.", [({}, observed["runnable"])]
    )
    pods = [
        ({"namespace": pod["namespace"], "pod": pod["name"], "uid": pod["uid"]}, pod)
        for pod in observed["pods"]
    ]
    info = [
        (
            {
                **labels,
                "tier": pod["tier"],
                "qos": pod["qos"],
                "protection": pod["protection"] or "",
            },
            1.0,
        )
        for labels, pod in pods
    ]
    family("pod_info", "gauge", "The pod's tier, QoS class and protection.", info)
    for name, kind, key, summary in _POD_METRICS:
        family(f"pod_{name}", kind, summary, [(labels, pod[key]) for labels, pod in pods])
    return "\n".join(lines) + "\n"


def serve(settings: Metrics, root: str) -> None:
    """Tiers matter more than their metrics, so a port that is taken is only logged."""
    if not settings.port:
        return
    observer = Observer(root)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            if not _authorized(settings, self.headers.get("Authorization", "")):
                self.send_error(401)
            elif self.path.partition("?")[0] != "/metrics":
                self.send_error(404)
            else:
                body = render(observer.observe(agent_running=True)).encode()
                self.send_response(200)
                self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Scrapes are not news."""

    class Server(HTTPServer):
        address_family = socket.AF_INET6 if ":" in settings.address else socket.AF_INET

        def server_bind(self) -> None:
            # HTTPServer's own would look our name up in DNS, and can hold up the boot.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(self.server_address)

    try:
        server = Server((settings.address, settings.port), Handler)
    except OSError as error:
        log.warning("no metrics on %s port %s: %s", settings.address, settings.port, error)
        return
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()


def _authorized(settings: Metrics, header: str) -> bool:
    if settings.token_file is None:
        return True
    token = files.read(settings.token_file).strip()
    return bool(token) and hmac.compare_digest(header.encode(), f"Bearer {token}".encode())


def _labels(labels: dict[str, str]) -> str:
    pairs = ",".join(f'{name}="{_escape(value)}"' for name, value in labels.items())
    return f"{{{pairs}}}" if pairs else ""


def _escape(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
