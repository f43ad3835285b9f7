"""Asks whether the kubelet's API server answers. No credential is sent."""

from __future__ import annotations

import contextlib
import posixpath
import ssl
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any

import yaml

from nodetune.node.kubelet.config import Kubelet
from nodetune.node.linux.tree import Tree

_TIMEOUT_S = 10


def why_unreached(kubelet: Kubelet, tree: Tree) -> str | None:
    """Return why its API server does not answer. None: it does, or the kubelet has none."""
    for path in _kubeconfigs(kubelet):
        if (content := tree.read(path)) is not None:
            break
    else:
        return None
    try:
        cluster = _current_cluster(yaml.safe_load(content))
        server = str(cluster["server"])
    except (yaml.YAMLError, LookupError, TypeError, AttributeError):
        return f"{path} names no API server"
    environment = kubelet.service.environment
    proxy = cluster.get("proxy-url") or environment.get("HTTPS_PROXY")
    proxy = proxy or environment.get("https_proxy")
    error = _ask(server, {})
    # Trying both ways spares us Go's rules for NO_PROXY.
    if error and proxy:
        error = _ask(server, {"https": str(proxy)})
    return error and f"the API server does not answer ({error})"


def _kubeconfigs(kubelet: Kubelet) -> list[str]:
    if kubelet.flavour.embedded_runtime:
        return [f"{posixpath.dirname(kubelet.flavour.credentials[0])}/kubelet.kubeconfig"]
    named = (kubelet.flags.get(flag) for flag in ("kubeconfig", "bootstrap-kubeconfig"))
    return [kubelet.service.absolute(path) for path in named if path]


def _current_cluster(config: dict[str, Any]) -> dict[str, str]:
    for context in config.get("contexts") or []:
        if context["name"] == config.get("current-context"):
            clusters = {each["name"]: each["cluster"] for each in config["clusters"]}
            return dict(clusters[context["context"]["cluster"]])
    return dict(config["clusters"][0]["cluster"])


def _ask(server: str, proxies: dict[str, str]) -> str | None:
    # The request holds no secret, and only the fact of an answer is used.
    unverified = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies), unverified)
    url = f"{server if '://' in server else f'https://{server}'}/version"
    try:
        opener.open(url, timeout=_TIMEOUT_S).close()
    except urllib.error.HTTPError as answer:
        with contextlib.closing(answer):
            # A refusal is an answer. A load balancer with no server behind it gives 5xx.
            return f"HTTP {answer.code}" if answer.code >= 500 else None
    except (OSError, HTTPException, ValueError) as error:
        return str(getattr(error, "reason", error))
    return None
