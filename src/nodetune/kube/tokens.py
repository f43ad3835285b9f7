"""The one rule for a credential: it travels over verified TLS, or stays on this machine."""

import ipaddress
from pathlib import Path
from urllib.parse import urlsplit

from nodetune.files.text_files import read_text
from nodetune.model.errors import InputError


def read_token(path: Path) -> str:
    """Read a bearer token. Call it for each request, since Secrets are rotated."""
    token = read_text(path, 1, "token").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{path} must hold a token, on one line of ASCII")
    return token


def may_travel_to(url: str) -> bool:
    """Return whether a token may be sent there. The caller verifies TLS."""
    parts = urlsplit(url)
    if parts.scheme == "https" or parts.hostname == "localhost":
        return True
    try:
        return ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return False


def require_safe_url(url: str, *, has_token: bool) -> None:
    """Refuse a URL of Prometheus that holds a secret, or would give the token away."""
    if "@" in url.partition("://")[2]:
        raise InputError(
            "the URL has a user name or a password, which other users can read in a command line",
            hint="give a bearer token with --source-token-file",
        )
    try:
        is_url = urlsplit(url).scheme in ("http", "https")
    except ValueError:
        is_url = False
    if not is_url:
        raise InputError("--prometheus takes a URL that begins with http:// or https://")
    if has_token and not may_travel_to(url):
        raise InputError(
            f"the token would go to {url} in clear text",
            hint="use https://, or leave out --source-token-file",
        )
