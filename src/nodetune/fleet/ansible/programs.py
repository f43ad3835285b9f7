"""Asks Ansible's own programs. None of them connects to a host."""

import contextlib
import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nodetune.fleet.ansible.sources import require_readable
from nodetune.model.errors import InputError, NodetuneError

_LIMIT_S = 300
# Settings of ansible.cfg and the environment, and the variables that would replace them.
_DEFAULTS = {
    "DEFAULT_TRANSPORT": "ansible_connection",
    "DEFAULT_REMOTE_USER": "ansible_user",
    "DEFAULT_REMOTE_PORT": "ansible_port",
    "DEFAULT_PRIVATE_KEY_FILE": "ansible_private_key_file",
    "DEFAULT_BECOME": "ansible_become",
    "DEFAULT_BECOME_METHOD": "ansible_become_method",
    "DEFAULT_BECOME_USER": "ansible_become_user",
    "ssh.ssh_args": "ansible_ssh_args",
    "ssh.ssh_common_args": "ansible_ssh_common_args",
    "ssh.ssh_extra_args": "ansible_ssh_extra_args",
    "ssh.ssh_executable": "ansible_ssh_executable",
    "ssh.host_key_checking": "ansible_host_key_checking",
    # No variable ranks as these do: above DEFAULT_BECOME_USER, and below ansible_become_user.
    "sudo.become_user": "sudo.become_user",
    "su.become_user": "su.become_user",
}
# What prints the answer is our callback, and the site's own, such as for mail, do not run.
_ONLY_OUR_CALLBACK = {
    "ANSIBLE_CALLBACK_PLUGINS": str(Path(__file__).parent / "callbacks"),
    "ANSIBLE_STDOUT_CALLBACK": "nodetune_expand",
    "ANSIBLE_CALLBACKS_ENABLED": "nodetune_expand",
    "ANSIBLE_LOAD_CALLBACK_PLUGINS": "true",
    "ANSIBLE_STRATEGY": "linear",
    "ANSIBLE_ASK_PASS": "false",
    "ANSIBLE_BECOME_ASK_PASS": "false",
    # Before 2.19, this makes Ansible read the text "0,96" as a pair of numbers.
    "ANSIBLE_JINJA2_NATIVE": "false",
}


def inventory(source: Path) -> dict[str, Any]:
    """Return the groups, and each host's variables with their templates as they are written."""
    require_readable(source)
    return dict(_ask(["ansible-inventory", _option(source), "--list"]))


def defaults() -> dict[str, Any]:
    """Return what ansible.cfg and the environment give a host that has no variable of its own."""
    settings = {}
    for entry in _ask(["ansible-config", "dump", "--only-changed", "--type=all", "--format=json"]):
        if "name" in entry:
            settings[entry["name"]] = entry.get("value")
        for plugin in [*entry.get("CONNECTION_PLUGINS", []), *entry.get("BECOME_PLUGINS", [])]:
            for name, options in plugin.items():
                settings |= {f"{name}.{option['name']}": option["value"] for option in options}
    return {variable: settings[name] for name, variable in _DEFAULTS.items() if name in settings}


def expand(
    source: Path, defaults: Mapping[str, Any], names: Mapping[str, list[str]]
) -> dict[str, dict[str, dict[str, Any]]]:
    """Expand the named variables of each host. Each answer has a "value" or an "error"."""
    command = ["ansible", _option(source), "localhost", "--module-name=meta", "--args=noop"]
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as request:
        json.dump({"defaults": defaults, "names": names}, request)
        request.flush()
        return dict(_ask(command, NODETUNE_ANSIBLE_REQUEST=request.name, **_ONLY_OUR_CALLBACK))


def _option(source: Path) -> str:
    # Not resolved: Ansible reads the group_vars beside a link, and not those beside its target.
    return f"--inventory={source.absolute()}"


def _ask(command: list[str], **environment: str) -> Any:
    # With more verbosity, Ansible prints text before the JSON.
    environment |= {"ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true", "ANSIBLE_VERBOSITY": "0"}
    try:
        done = subprocess.run(
            command,
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LIMIT_S,
        )
    except FileNotFoundError:
        hint = "pip install ansible-core"
        raise InputError(f"{command[0]} is not installed", hint=hint) from None
    except subprocess.TimeoutExpired:
        raise NodetuneError(f"{command[0]} did not finish in {_LIMIT_S} s") from None
    with contextlib.suppress(ValueError):
        if not done.returncode:
            return json.loads(done.stdout)
    # Its messages quote the inventory's lines, which can hold a password.
    cause = " without its vault's password" if "vault" in done.stderr.lower() else ""
    raise InputError(
        f"Ansible cannot read the inventory{cause}", hint=f"`{shlex.join(command)}` says why"
    )
