"""Refuses an unknown SSH host key, unless the inventory or the SSH configuration accepts it."""

import contextlib
from functools import cache
from pathlib import Path

from paramiko import HostKeys, MissingHostKeyPolicy, PKey, SSHClient, SSHException
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey
from pyinfra.connectors import ssh
from pyinfra.connectors.sshuserclient import client as pyinfra_client

_GLOBAL_KNOWN_HOSTS = "/etc/ssh/ssh_known_hosts"


def enforce() -> None:
    """Set the rule for every SSH connection of this process. Call it before pyinfra's `init`."""
    # pyinfra's default, accept-new, would overrule the SSH configuration.
    ssh.connector_data_meta["ssh_strict_host_key_checking"].default = None
    # It makes the clients of jump hosts itself, and these are the only way to reach those.
    pyinfra_client.get_missing_host_key_policy = _policy
    pyinfra_client.get_host_keys = _known_keys


class _Refuse(MissingHostKeyPolicy):
    def missing_host_key(self, client: SSHClient, hostname: str, key: PKey) -> None:
        raise SSHException(
            f"the host key of {hostname} is unknown: {key.get_name()} {key.fingerprint}; "
            "check that fingerprint, and add the key to known_hosts"
        )


def _policy(policy: str | None) -> MissingHostKeyPolicy:
    """Return what a value of StrictHostKeyChecking means. `ask` refuses: hosts run at once."""
    match (policy or "yes").lower():
        case "accept-new":
            return pyinfra_client.AcceptNewPolicy()
        case "no" | "off" | "false":
            return pyinfra_client.WarningPolicy()
        case "yes" | "true" | "ask":
            return _Refuse()
    raise SSHException(f"{policy!r} is no value of StrictHostKeyChecking")


@cache
def _known_keys(filenames: tuple[str, ...]) -> HostKeys:
    """Read known_hosts files. paramiko's reader stops at a line such as `@cert-authority`."""
    lines: list[str] = []
    for filename in (*filenames, _GLOBAL_KNOWN_HOSTS):
        with contextlib.suppress(OSError):
            lines += Path(filename).read_text(errors="replace").splitlines()
    entries = [line.split() for line in lines]
    revoked = {words[3] for words in entries if len(words) > 3 and words[0] == "@revoked"}
    keys = HostKeys()
    for words in reversed(entries):  # a later `add` replaces an earlier one
        if len(words) < 3 or words[0].startswith(("#", "@")) or words[2] in revoked:
            continue
        with contextlib.suppress(InvalidHostKey, SSHException, ValueError):
            if entry := HostKeyEntry.from_line(" ".join(words)):
                for name in entry.hostnames:
                    keys.add(name, entry.key.get_name(), entry.key)
    return keys
