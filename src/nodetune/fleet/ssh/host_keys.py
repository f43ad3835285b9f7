"""Refuses an unknown SSH host key, unless the inventory or the SSH configuration accepts it."""

from functools import cache
from typing import Any

from paramiko import MissingHostKeyPolicy, PKey, SSHClient, SSHException
from pyinfra.connectors import ssh
from pyinfra.connectors.sshuserclient import client as pyinfra_client

from nodetune.fleet.ssh import known_hosts

_GLOBAL_KNOWN_HOSTS = "/etc/ssh/ssh_known_hosts"


def enforce() -> None:
    """Set the rule for every SSH connection of this process. Call it before pyinfra's `init`."""
    # pyinfra's default, accept-new, would overrule the SSH configuration.
    ssh.connector_data_meta["ssh_strict_host_key_checking"].default = None
    # It makes the clients of jump hosts itself, and these are the only way to reach those.
    pyinfra_client.get_missing_host_key_policy = _policy
    pyinfra_client.get_host_keys = _known_keys
    pyinfra_client.append_hostkey = _add_key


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
def _known_keys(filenames: tuple[str, ...]) -> known_hosts.KnownHosts:
    return known_hosts.KnownHosts([*filenames, _GLOBAL_KNOWN_HOSTS])


def _add_key(client: Any, hostname: str, key: PKey) -> None:
    if client._host_keys_filename:
        known_hosts.add(client._host_keys_filename, hostname, key)
