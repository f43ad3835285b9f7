"""The bearer token and the certificate with which nodes serve their metrics."""

import secrets
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from nodetune.files.text_files import read_credential
from nodetune.model.errors import InputError, failing_as
from nodetune.model.profile import Metrics
from nodetune.model.snapshot import to_text
from nodetune.node.linux import files

# All nodes share one certificate, so that a new node needs no new one.
SERVER_NAME = "nodetune-node"
_NAMES = ("token", "ca.crt", "tls.crt", "tls.key")
_VALID = timedelta(days=3650)


def ensure(folder: Path) -> dict[str, str]:
    """Return the secrets in the folder, by file name. Only those that are missing are made."""
    with failing_as(f"cannot use {folder}"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        missing = [name for name in _NAMES if not (folder / name).exists()]
        made = {".gitignore": "*\n", "token": secrets.token_urlsafe(32) + "\n"}
        if set(_NAMES[1:]) <= set(missing):
            made |= _certificate()
        elif lacking := [name for name in missing if name != "token"]:
            raise InputError(f"it lacks {lacking[0]}", hint="add it, or remove the other two")
        for name, text in made.items():
            if not (folder / name).exists():
                save(folder / name, text)
        found = {name: read_credential(folder / name).decode("ascii", "replace") for name in _NAMES}
    return {**found, "token": found["token"].strip()}


def save(path: Path, text: str) -> None:
    """Write a file that only its owner can read, whatever the mode of the one that it replaces."""
    with failing_as(f"cannot write {path}"):
        files.write_private(str(path), text.encode())


def for_nodes(metrics: Metrics) -> dict[str, str]:
    """Return the text of each file that `metrics.secrets` puts on a node, by its path there."""
    if not metrics.secrets:
        return {}
    folder, texts = Path(metrics.secrets), {}
    for name, path in metrics.secret_paths.items():
        with failing_as(f"metrics.secrets: cannot read {folder / name}"):
            texts[path] = to_text(read_credential(folder / name))
        if not texts[path].strip():
            raise InputError(f"metrics.secrets: {folder / name} is empty")
    try:
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.load_cert_chain(folder / "tls.crt", folder / "tls.key", password="")
    except ssl.SSLError:
        raise InputError(
            f"metrics.secrets: tls.crt and tls.key in {folder} are not a certificate and its key",
            hint="both must be PEM, and the key must have no password",
        ) from None
    return texts


def _certificate() -> dict[str, str]:
    """A certificate that is its own authority, and can sign no other."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, SERVER_NAME)])
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number()
    ).not_valid_before(now - timedelta(days=1))
    certificate = (
        builder.not_valid_after(now + _VALID)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    public = certificate.public_bytes(pem).decode()
    return {"ca.crt": public, "tls.crt": public, "tls.key": private.decode()}
