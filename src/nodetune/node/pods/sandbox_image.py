"""Finds the runtime's sandbox image, in which a probe can run the host's shell without a pull."""

from __future__ import annotations

import re

from nodetune.model.errors import NodetuneError
from nodetune.node.linux import commands
from nodetune.node.pods import listing

_SANDBOXES = 'labels."io.cri-containerd.kind"==sandbox'
_DEFAULT_DOMAIN = "docker.io"  # of an image name that has none


def find(print_config: list[str], list_images: list[str]) -> str:
    """Return its name. The commands are a `Runtime`'s. Raise NodetuneError if it is absent."""
    names, ctr = [], listing.ctr()
    listed = commands.run(list_images or [*ctr, "images", "list", "--quiet"], 60)
    present = set(listed.replace('"', " ").split())
    if not list_images:
        sandboxes = commands.run([*ctr, "containers", "list", _SANDBOXES], 60)
        names = re.findall(r"(?m)^[0-9a-f]+ +(\S+)", sandboxes)
    if present.isdisjoint(map(_full_name, names)):
        # CRI-O prints its defaults as comments.
        named = r"""(?m)^[\s#]*(?:sandbox|sandbox_image|pause_image) *= *["'](\S+)["']"""
        names = re.findall(named, commands.run(print_config, 60))
    for name in (*names, *map(_full_name, names)):
        if name in present:
            return name
    raise NodetuneError(
        "the runtime's sandbox image is not on the node, and the probe pulls nothing"
    )


def _full_name(image: str) -> str:
    """Return the name under which containerd stores an image."""
    path, _, digest = image.partition("@")
    domain, slash, rest = path.partition("/")
    if not slash or not (re.search("[.:]", domain) or domain == "localhost"):
        domain, rest = _DEFAULT_DOMAIN, path
    if domain.removeprefix("index.") == _DEFAULT_DOMAIN:
        domain, rest = _DEFAULT_DOMAIN, rest if "/" in rest else f"library/{rest}"
    name, _, tag = rest.partition(":")
    return f"{domain}/{name}@{digest}" if digest else f"{domain}/{name}:{tag or 'latest'}"
