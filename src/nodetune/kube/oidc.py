"""The `oidc` auth provider, the only one that kubectl still has built in."""

import base64
import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx2
import yaml

from nodetune.files.text_files import read_credential, read_text
from nodetune.kube import config, tls
from nodetune.kube.tokens import may_travel_to
from nodetune.model.errors import NodetuneError

_EARLY_S = 10


def id_token(target: config.Target) -> tuple[str, float]:
    """Return the user's ID token and when it expires. An expired one is refreshed."""
    provider = target.user.auth_provider
    assert provider
    assert target.user_file
    if provider.name != "oidc":
        raise NodetuneError(
            f"the kubeconfig's auth-provider {provider.name} is one that kubectl has removed",
            hint="use your cloud's exec plugin",
        )
    settings = provider.config
    if _expires_s(settings.get("id-token", "")) < time.time():
        # kubectl may have refreshed it since we started.
        content = config.read(target.user_file)
        entry = next(user for user in content["users"] if user["name"] == target.user_name)
        stored = entry["user"]["auth-provider"].setdefault("config", {})
        if _expires_s(stored.get("id-token", "")) < time.time():
            tokens = _refresh(stored, target.user_file.parent)
            # A refresh token may work only once, so kubectl needs the new one.
            text = read_text(target.user_file)
            for key, token in tokens.items():
                text = _with_token(text, content["users"].index(entry), key, token)
            _replace(target.user_file.resolve(), text)
            stored |= tokens
        settings |= stored
    return settings["id-token"], _expires_s(settings["id-token"])


def _expires_s(token: str) -> float:
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return float(claims["exp"]) - _EARLY_S
    except (ValueError, LookupError, TypeError):
        return 0


def _refresh(settings: dict[str, str], folder: Path) -> dict[str, str]:
    try:
        authority = base64.b64decode(settings.get("idp-certificate-authority-data", ""))
        if not authority and (file := settings.get("idp-certificate-authority")):
            authority = read_credential(folder / file)
        form = {"grant_type": "refresh_token", "refresh_token": settings["refresh-token"]}
        client = settings["client-id"], settings.get("client-secret", "")
        issuer = settings["idp-issuer-url"].rstrip("/")
        with httpx2.Client(verify=tls.context(authority), timeout=30) as http:
            found = http.get(f"{issuer}/.well-known/openid-configuration").raise_for_status()
            endpoint = found.json()["token_endpoint"]
            if not (may_travel_to(issuer) and may_travel_to(endpoint)):
                raise ValueError("its provider would get the refresh token in clear text")
            answer = http.post(endpoint, data=form, auth=client)
            if answer.is_client_error:  # some providers take the client only in the form
                named = {"client_id": client[0], "client_secret": client[1]}
                answer = http.post(endpoint, data=form | {k: v for k, v in named.items() if v})
            tokens = answer.raise_for_status().json()
        refresh_token = tokens.get("refresh_token") or settings["refresh-token"]
        return {"id-token": tokens["id_token"], "refresh-token": refresh_token}
    except (httpx2.HTTPError, httpx2.InvalidURL, KeyError, ValueError, TypeError) as error:
        cause = f"there is no {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
        raise NodetuneError(f"cannot refresh the kubeconfig's OIDC token: {cause}") from None


def _with_token(text: str, user: int, key: str, token: str) -> str:
    """Return the kubeconfig with one token set, and all its other text as it was."""
    # JSON may be indented with tabs, which YAML refuses.
    settings = _value(yaml.compose(text.replace("\t", " ")), "users").value[user]
    for name in ("user", "auth-provider", "config"):
        settings = _value(settings, name)
    if any(name.value == key for name, _ in settings.value):
        old = _value(settings, key)
        return text[: old.start_mark.index] + json.dumps(token) + text[old.end_mark.index :]
    last = settings.value[-1][0].start_mark
    separator = ", " if settings.flow_style else "\n" + " " * last.column
    return f'{text[: last.index]}"{key}": {json.dumps(token)}{separator}{text[last.index :]}'


def _value(mapping: Any, key: str) -> Any:
    return next(value for name, value in mapping.value if name.value == key)


def _replace(path: Path, text: str) -> None:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    shutil.copymode(path, file.name)
    Path(file.name).replace(path)
