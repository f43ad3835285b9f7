"""TLS settings for a client, which accept the certificates that Go's clients accept."""

import re
import ssl
import tempfile

import httpx2

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----")


def certificates(pem: bytes) -> str:
    """Return the certificates in a PEM file, without its comments and keys."""
    return "".join(f"{found.decode()}\n" for found in _CERTIFICATE.findall(pem))


def context(
    authority: bytes, certificate_and_key: bytes = b"", verify: bool = True
) -> ssl.SSLContext:
    """Trust only `authority`, or the system's authorities if it is empty."""
    if authority and verify:
        # Python's default context is stricter from 3.13 on, and refuses many clusters' own CAs.
        made = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        made.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        made.hostname_checks_common_name = False
        made.load_verify_locations(cadata=certificates(authority) or "no certificate")
    else:
        made = httpx2.create_ssl_context(verify=verify)
    if certificate_and_key:
        # The ssl module reads a key only from a file. This one is its owner's alone.
        with tempfile.NamedTemporaryFile() as file:
            file.write(certificate_and_key)
            file.flush()
            made.load_cert_chain(file.name, password="")
    return made
