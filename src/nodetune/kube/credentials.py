"""A kubeconfig user's present credentials: from its files, its exec plugin or its OIDC provider."""

import base64
import json
import math
import os
import subprocess
import sys
import time
from typing import Any, NamedTuple

from pydantic import AwareDatetime, BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from nodetune.files.text_files import read_credential
from nodetune.kube import oidc
from nodetune.kube.config import ClusterEntry, Exec, Target
from nodetune.model.errors import NodetuneError

# Tokens and certificates are rotated in place.
_REREAD_S = 60
# Long enough to sign in with a browser.
_PLUGIN_TIMEOUT_S = 300


class Credentials(NamedTuple):
    authorization: str = ""
    certificate_and_key: bytes = b""  # in PEM
    expires_s: float = math.inf


class _Status(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)

    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: AwareDatetime | None = None


class _ExecCredential(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)

    api_version: str
    status: _Status


def obtain(target: Target) -> Credentials:
    user, authorization, pair = target.user, "", b""
    if user.client_certificate_data or user.client_certificate:
        parts = (
            (user.client_certificate_data, user.client_certificate),
            (user.client_key_data, user.client_key),
        )
        pair = b"\n".join(data or (read_credential(file) if file else b"") for data, file in parts)
    if user.token_file and (user.token_file.exists() or not user.token):
        authorization = _bearer(read_credential(user.token_file).decode(errors="replace"))
    elif user.token:
        authorization = _bearer(user.token)
    elif user.username:
        secret = f"{user.username}:{user.password}".encode()
        authorization = f"Basic {base64.b64encode(secret).decode()}"
    elif user.auth_provider:
        token, expires_s = oidc.id_token(target)
        return Credentials(_bearer(token), pair, expires_s)
    elif user.exec and not pair:
        return _run(user.exec, target.cluster)
    return Credentials(authorization, pair, time.time() + _REREAD_S)


def _bearer(token: str) -> str:
    token = token.strip()
    # The HTTP library's own error would quote it.
    if not (token and token.isascii() and token.isprintable()):
        raise NodetuneError("the kubeconfig's token is not one line of ASCII")
    return f"Bearer {token}"


def _run(plugin: Exec, cluster: ClusterEntry) -> Credentials:
    name = f"the kubeconfig's plugin {plugin.command}"
    interactive = plugin.interactive_mode != "Never" and bool(sys.stdin and sys.stdin.isatty())
    if plugin.interactive_mode == "Always" and not interactive:
        raise NodetuneError(f"{name} needs a terminal")
    spec: dict[str, Any] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster)
    asked = {"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec}
    variables = {variable.name: variable.value for variable in plugin.env}
    try:
        # Its stderr stays ours, since that is where it says how to sign in.
        done = subprocess.run(
            [plugin.command, *plugin.args],
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(asked, default=str)},
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=_PLUGIN_TIMEOUT_S,
        )
    except OSError as error:
        raise NodetuneError(f"cannot run {name}: {error.strerror}", plugin.install_hint) from None
    except subprocess.TimeoutExpired:
        raise NodetuneError(f"{name} did not finish in {_PLUGIN_TIMEOUT_S} s") from None
    if done.returncode:
        raise NodetuneError(f"{name} failed with exit status {done.returncode}")
    try:
        answer = _ExecCredential.model_validate_json(done.stdout)
    except ValidationError:
        raise NodetuneError(f"{name} did not print an ExecCredential") from None
    if answer.api_version != plugin.api_version:
        raise NodetuneError(f"{name} answered in {answer.api_version}, not {plugin.api_version}")
    status = answer.status
    pair = "\n".join(filter(None, [status.client_certificate_data, status.client_key_data]))
    if not (status.token or pair):
        raise NodetuneError(f"{name} gave neither a token nor a certificate")
    expires_s = status.expiration_timestamp.timestamp() if status.expiration_timestamp else math.inf
    return Credentials(_bearer(status.token) if status.token else "", pair.encode(), expires_s)


def _cluster_info(cluster: ClusterEntry) -> dict[str, Any]:
    extensions = {found.name: found.extension for found in cluster.extensions}
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(cluster.authority).decode(),
        "proxy-url": cluster.proxy_url,
    }
    given = {key: value for key, value in info.items() if value}
    return {**given, "config": extensions.get("client.authentication.k8s.io/exec")}
