"""Reads and merges kubeconfig files by kubectl's rules."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic.alias_generators import to_camel

from nodetune.files import yaml_documents
from nodetune.files.text_files import read_credential, read_text
from nodetune.model.errors import InputError

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "", path)


def _command(command: str, info: ValidationInfo) -> str:
    """Resolve a command as a path, unless it is a bare name, which is looked for in PATH."""
    return str(_beside_the_file(Path(command), info)) if os.sep in command else command


File = Annotated[Path, AfterValidator(_beside_the_file)]


class _Section(BaseModel):
    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"))

    @model_validator(mode="before")
    @classmethod
    def _without_empty_values(cls, raw: Any) -> Any:
        """Go writes an unset field as null or as empty text."""
        return {k: v for k, v in raw.items() if v not in (None, "")} if type(raw) is dict else raw


class Variable(_Section):
    name: str
    value: str = ""


class Extension(_Section):
    name: str
    extension: Any = None


class Exec(_Section):
    model_config = ConfigDict(alias_generator=to_camel)

    api_version: Literal["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"]
    command: Annotated[str, AfterValidator(_command)]
    args: list[str] = []
    env: list[Variable] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = "IfAvailable"


class AuthProvider(_Section):
    name: str
    config: dict[str, str] = {}


class User(_Section):
    token: str = ""
    token_file: File | None = Field(None, alias="tokenFile")
    client_certificate: File | None = None
    client_certificate_data: Base64Bytes = b""
    client_key: File | None = None
    client_key_data: Base64Bytes = b""
    username: str = ""
    password: str = ""
    exec: Exec | None = None
    auth_provider: AuthProvider | None = None
    as_user: str = Field("", alias="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}


class ClusterEntry(_Section):
    server: str
    certificate_authority: File | None = None
    certificate_authority_data: Base64Bytes = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: list[Extension] = []

    @property
    def authority(self) -> bytes:
        file = self.certificate_authority
        return self.certificate_authority_data or (read_credential(file) if file else b"")


class _ContextEntry(_Section):
    cluster: str
    user: str = ""


class Target(NamedTuple):
    cluster: ClusterEntry
    user: User
    user_file: Path | None = None  # the kubeconfig that defines the user
    user_name: str = ""


def load(kubeconfig: Path | None, context: str | None) -> Target:
    """Return a context's cluster and user, or without a kubeconfig the pod's service account."""
    listed = os.environ.get("KUBECONFIG") or "~/.kube/config"
    named = [Path(path).expanduser() for path in listed.split(os.pathsep) if path]
    paths = [kubeconfig.expanduser()] if kubeconfig else [path for path in named if path.exists()]
    if not paths:
        if "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise InputError(f"cannot use the kubeconfig: there is no {listed}")
        return _service_account()
    files = {path.absolute(): read(path) for path in paths}
    context = context or next(filter(None, (f.get("current-context") for f in files.values())), "")
    if not context:
        raise InputError("the kubeconfig has no current context", hint="give --context")
    chosen, _ = _entry(files, "context", context, _ContextEntry)
    cluster, _ = _entry(files, "cluster", chosen.cluster, ClusterEntry)
    if not chosen.user:
        return Target(cluster, User.model_validate({}))
    user, user_file = _entry(files, "user", chosen.user, User)
    return Target(cluster, user, user_file, chosen.user)


def read(path: Path) -> dict[str, Any]:
    text = read_text(path, 64, "kubeconfig")
    try:
        content: Any = next(filter(None, yaml_documents.parse(text, path)), {})
    except yaml_documents.UNPARSABLE as error:
        # YAML's own message can quote a token.
        line, slip = yaml_documents.locate(error, text)
        place = (f", at line {line}" if line else "") + (f": {slip}" if slip else "")
        raise InputError(f"the kubeconfig {path} is damaged: it is not YAML{place}") from None
    if not isinstance(content, dict):
        raise InputError(f"the kubeconfig {path} is damaged: it is not a mapping")
    return content


def _entry(
    files: dict[Path, dict[str, Any]], kind: str, name: str, model: type[_Section]
) -> tuple[Any, Path]:
    """Return an entry from the first file that has its name. Other entries are not checked."""
    for path, content in files.items():
        entries = content.get(f"{kind}s")
        for entry in entries if isinstance(entries, list) else []:
            if isinstance(entry, dict) and entry.get("name") == name:
                try:
                    return model.model_validate(entry.get(kind) or {}, context=path.parent), path
                except ValidationError as error:
                    first = error.errors()[0]
                    cause = f"{'.'.join(map(str, [kind, name, *first['loc']]))}: {first['msg']}"
                    raise InputError(f"the kubeconfig {path} is damaged: {cause}") from None
    raise InputError(f"cannot use the kubeconfig: {kind} {name!r} not found")


def _service_account() -> Target:
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    cluster = {
        "server": f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        "certificate-authority": _SERVICE_ACCOUNT / "ca.crt",
    }
    user = {"tokenFile": _SERVICE_ACCOUNT / "token"}
    return Target(ClusterEntry.model_validate(cluster), User.model_validate(user))
