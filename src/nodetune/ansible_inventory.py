"""Turns an Ansible inventory into a pyinfra one. Ansible's own programs do the parsing."""

import contextlib
import json
import keyword
import re
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from jinja2.nativetypes import NativeEnvironment
from jinja2.sandbox import SandboxedEnvironment

from nodetune.errors import InputError, NodetuneError

# pyinfra's key, and Ansible's variables for it. The last one that is set counts.
_SETTINGS = {
    "ssh_hostname": ("ansible_host", "ansible_ssh_host"),
    "ssh_user": ("ansible_user", "ansible_ssh_user"),
    "ssh_port": ("ansible_port", "ansible_ssh_port"),
    "ssh_key": ("ansible_private_key_file", "ansible_ssh_private_key_file"),
}
_DEFAULTS = {
    "DEFAULT_REMOTE_USER": "ansible_user",
    "DEFAULT_REMOTE_PORT": "ansible_port",
    "DEFAULT_PRIVATE_KEY_FILE": "ansible_private_key_file",
    "DEFAULT_BECOME": "ansible_become",
    "DEFAULT_BECOME_METHOD": "ansible_become_method",
    "DEFAULT_BECOME_USER": "ansible_become_user",
}
_SSH_ARGUMENTS = ("ansible_ssh_args", "ansible_ssh_common_args", "ansible_ssh_extra_args")
_SSH_FLAGS = {"J": "proxyjump", "i": "identityfile", "l": "user", "p": "port", "F": "include"}
# Those that pyinfra reads from an SSH configuration.
_SSH_OPTIONS = (
    *("proxyjump", "proxycommand", "stricthostkeychecking", "userknownhostsfile", "identityfile"),
    *("identityagent", "forwardagent", "connecttimeout", "user", "port", "include"),
)
# Jumps are printed, so only those of these forms carry over: no part of them can be a password.
_HOP = r"(ssh://)?([\w.%@-]+@)?([\w.%-]+|\[[\w.:%]+\])(:\d+)?"
_HOPS = rf"{_HOP}(,{_HOP})*"
_WORD = r"[\w.%@~/+-]+"
_JUMP_OPTIONS = (
    *("batchmode", "certificatefile", "connecttimeout", "controlmaster", "controlpath"),
    *("controlpersist", "forwardagent", "identitiesonly", "identityfile", "loglevel", "port"),
    *("serveralivecountmax", "serveraliveinterval", "stricthostkeychecking", "user"),
    "userknownhostsfile",
)
_JUMP_FLAG = (
    rf"-[46AaCqTx]+|-[Filp] ?{_WORD}|-J ?{_HOPS}|-o ?(?i:{'|'.join(_JUMP_OPTIONS)})[= ]{_WORD}"
    r"|-[46AaCqTx]*W ?(%h|\[%h\]):%p"
)
_PLAIN_JUMP = rf"(/usr/bin/)?ssh( ({_JUMP_FLAG}))* (?!-){_HOP}( ({_JUMP_FLAG}))*"
# The variables that nodetune reads. Any other could hold a secret.
_OWN_VARIABLE = r"nodetune(_profile|_machine|_cluster|_allow_\w+)?"
_SSH_CONNECTIONS = ("ssh", "smart", "paramiko", "paramiko_ssh")
_SECRET = re.compile(
    r"pass(w(or)?d|phrase)?($|_)|secret|token|^vault_|_private_key$", re.IGNORECASE
)
_TRUE = ("true", "yes", "on", "y", "t", "1")
_MOST_NESTED = 16
_ANSIBLE_S = 300
_HEAD = '''\
import atexit
import tempfile


def _ssh_config(text):
    """pyinfra reads jump hosts only from a file."""
    file = tempfile.NamedTemporaryFile("w", encoding="utf-8")
    atexit.register(file.close)
    print(text, file=file, flush=True)
    return file.name

'''


class _Templates(SandboxedEnvironment, NativeEnvironment):
    """Keeps a value's type, as Ansible does, and runs none of the inventory's code."""


@dataclass
class Converted:
    hosts: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's data
    ssh_configs: dict[str, str] = field(default_factory=dict)  # by host
    groups: dict[str, list[str]] = field(default_factory=dict)
    warnings: dict[str, list[str]] = field(default_factory=dict)  # each with its hosts

    def as_python(self) -> str:
        numbers = {text: n for n, text in enumerate(dict.fromkeys(self.ssh_configs.values()), 1)}
        lines = [_HEAD] if numbers else []
        lines += [f"_ssh_{number} = _ssh_config({text!r})" for text, number in numbers.items()]
        lines.append("all = [")
        for name, data in self.hosts.items():
            entries = [f"{key!r}: {value!r}" for key, value in data.items()]
            if name in self.ssh_configs:
                entries.append(f"'ssh_config_file': _ssh_{numbers[self.ssh_configs[name]]}")
            lines.append(f"    ({name!r}, {{{', '.join(entries)}}}),")
        lines.append("]")
        # In one call, since a group may have any name, even that of a function used here.
        awkward = {g: hosts for g, hosts in self.groups.items() if not _is_free_name(g)}
        lines += [f"{g} = {hosts!r}" for g, hosts in self.groups.items() if g not in awkward]
        return "\n".join([*lines, *([f"globals().update({awkward!r})"] if awkward else [])])


def read(source: Path) -> Converted:
    if not source.exists():
        raise InputError(f"there is no inventory {source}")
    listed = _ansible("ansible-inventory", f"--inventory={source.resolve()}", "--list")
    configured = _ansible("ansible-config", "dump", "--only-changed", "--format=json")
    defaults = {_DEFAULTS[s["name"]]: s["value"] for s in configured if s.get("name") in _DEFAULTS}
    converted = convert(listed, defaults)
    if not converted.hosts:
        raise InputError(f"Ansible finds no host in {source} that is reached over SSH")
    return converted


def convert(listed: Mapping[str, Any], defaults: Mapping[str, Any]) -> Converted:
    """Convert the output of `ansible-inventory --list`, with the defaults from ansible.cfg."""
    converted, members = Converted(), _members(listed)
    for name in members.get("all", []):
        variables = _Variables(name, {**defaults, **listed["_meta"]["hostvars"].get(name, {})})
        warnings = list(_password_warnings(variables))
        connection = str(variables.get("ansible_connection") or "ssh").rpartition(".")[2]
        if connection in _SSH_CONNECTIONS and not name.startswith("@"):
            converted.hosts[name] = _data(variables, warnings)
            if config := _ssh_config(variables, converted.hosts[name]):
                converted.ssh_configs[name] = config
        else:
            warnings = [f"left out, since the connection is {connection}"]
        for warning in warnings:
            converted.warnings.setdefault(warning, []).append(name)
    for group, hosts in members.items():
        kept = [name for name in hosts if name in converted.hosts]
        if kept and group != "all":
            # pyinfra ignores a name that begins with an underscore.
            converted.groups[f"group{group}" if group.startswith("_") else group] = kept
    return converted


class _Variables:
    """A host's variables. `ansible-inventory` leaves their templates as they are."""

    def __init__(self, host: str, given: Mapping[str, Any]) -> None:
        self.host = host
        short = host.partition(".")[0]
        self.given = {"inventory_hostname": host, "inventory_hostname_short": short, **given}

    def get(self, *names: str) -> Any:
        """Return the last of these variables that is set."""
        found = [name for name in names if self.given.get(name) not in (None, "")]
        if not found:
            return None
        try:
            value = self._expand(self.given[found[-1]], 0)
            json.dumps(value)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise InputError(
                f"{found[-1]} of {self.host} cannot be worked out: {error}",
                hint="give it a plain value",
            ) from None
        return value

    def _expand(self, value: Any, depth: int) -> Any:
        if depth > _MOST_NESTED:
            raise ValueError(f"it is nested past the limit of {_MOST_NESTED}")
        if isinstance(value, dict):
            if "__ansible_vault" in value:
                raise ValueError("it is encrypted")
            if "__ansible_unsafe" in value:
                return value["__ansible_unsafe"]
            return {key: self._expand(inner, depth + 1) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._expand(inner, depth + 1) for inner in value]
        if not (isinstance(value, str) and re.search(r"\{[{%]", value)):
            return value
        templates = _Templates(undefined=jinja2.StrictUndefined)
        used = {name.name for name in templates.parse(value).find_all(jinja2.nodes.Name)}
        if any(map(_SECRET.search, used)):
            raise ValueError("it uses a secret")
        known = {name: self._expand(self.given[name], depth + 1) for name in used & {*self.given}}
        expanded = templates.from_string(value).render(known)
        return str(expanded) if isinstance(expanded, jinja2.Undefined) else expanded


def _ansible(*command: str) -> Any:
    try:
        done = subprocess.run(
            ["env", "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED=true", *command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_ANSIBLE_S,
        )
    except subprocess.TimeoutExpired:
        raise NodetuneError(f"{command[0]} did not finish in {_ANSIBLE_S} s") from None
    if done.returncode == 127:
        raise InputError(f"{command[0]} is not installed", hint="pip install ansible-core")
    with contextlib.suppress(ValueError):
        if not done.returncode:
            return json.loads(done.stdout)
    # Its messages quote the inventory's lines, which can hold a password.
    cause = " without its vault's password" if "vault" in done.stderr.lower() else ""
    raise InputError(
        f"Ansible cannot read the inventory{cause}", hint=f"`{shlex.join(command)}` says why"
    )


def _members(listed: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return each group's hosts, with those of its children."""
    members: dict[str, list[str]] = {}

    def of(group: str) -> list[str]:
        if group not in members:
            own = listed.get(group, {})
            inherited = (host for child in own.get("children", []) for host in of(child))
            # A name that comes from a plugin is marked as unsafe.
            names = [
                h["__ansible_unsafe"] if isinstance(h, dict) else h for h in own.get("hosts", [])
            ]
            members[group] = list(dict.fromkeys([*names, *inherited]))
        return members[group]

    of("all")
    return members


def _data(variables: _Variables, warnings: list[str]) -> dict[str, Any]:
    data = {key: variables.get(*names) for key, names in _SETTINGS.items()}
    data = {key: str(value) for key, value in data.items() if value is not None}
    if "ssh_port" in data:
        if not data["ssh_port"].isdecimal():
            raise InputError(f"ansible_port of {variables.host} is not a number")
        data["ssh_port"] = int(data["ssh_port"])
    become = variables.get("ansible_become")
    if str(become).lower() in _TRUE:
        method = str(variables.get("ansible_become_method") or "sudo").rpartition(".")[2]
        user = str(variables.get("ansible_become_user") or "root")
        if method == "su":
            data["_su_user"] = user
        elif method in ("sudo", "doas", "dzdo"):
            data |= {f"_{method}": True} | ({} if user == "root" else {f"_{method}_user": user})
        else:
            warnings.append(f"pyinfra cannot become root with {method}")
    elif data.get("ssh_user") != "root":
        warnings.append('nodetune needs root, and ansible_become is not set: add "_sudo": True')
    for name in variables.given:
        if re.fullmatch(_OWN_VARIABLE, name):
            data[name] = variables.get(name)
        elif name.startswith("nodetune_"):
            warnings.append(f"{name} is left out, since nodetune does not read it")
    return data


def _password_warnings(variables: _Variables) -> Iterator[str]:
    for name in variables.given:
        if re.fullmatch(r"ansible_(become|sudo|su)_pass(word)?", name):
            yield f'{name} is left out: set "_sudo_password", or type it when asked'
        elif re.fullmatch(r"ansible_(ssh_)?pass(word)?", name):
            yield f'{name} is left out: use a key, or set "ssh_password"'


def _ssh_config(variables: _Variables, data: Mapping[str, Any]) -> str:
    """Return the host's SSH options as a configuration file, or nothing if it has none."""
    given = " ".join(str(variables.get(name) or "") for name in _SSH_ARGUMENTS)
    try:
        words = iter(shlex.split(given))
    except ValueError as error:
        raise InputError(f"the SSH arguments of {variables.host}: {error}") from None
    options: dict[str, str] = {}
    for word in words:
        if word[:1] == "-" and (flag := word[1:2]) in ("o", *_SSH_FLAGS):
            value = word[2:] or next(words, "")
            line = value if flag == "o" else f"{_SSH_FLAGS[flag]} {value}"
            key, value = [*re.split(r"\s*=\s*|\s+", line.strip(), maxsplit=1), ""][:2]
            if key.lower() in _SSH_OPTIONS and value:
                options.setdefault(key.lower(), " ".join(value.split()))
    if not options:
        return ""
    _require_plain_jumps(variables.host, options)
    usual = options.pop("include", "~/.ssh/config")
    # The options are not for the jump hosts, which pyinfra looks up in the same file.
    hops = re.findall(r"(?:^|,)(?:[^,]*@)?([^,:]+)", options.get("proxyjump", ""))
    if data.get("ssh_hostname", variables.host) in hops:
        del options["proxyjump"]
        hops = []
    patterns = " ".join(["*", *(f"!{hop}" for hop in hops)])
    lines = [f"{key} {value}" for key, value in options.items()]
    return "\n".join([f"Host {patterns}", *lines, "Host *", f"Include {usual}"])


def _require_plain_jumps(host: str, options: Mapping[str, str]) -> None:
    """Refuse a way to the host that could hold a password, without quoting it."""
    command = options.get("proxycommand", "none")
    unquoted = re.sub("['\"]", "", command)
    if command != "none" and not (re.fullmatch(_PLAIN_JUMP, unquoted) and ":%p" in unquoted):
        raise InputError(
            f"the ProxyCommand of {host} is not a plain `ssh -W %h:%p`, and could hold a password",
            hint="move it to ~/.ssh/config",
        )
    if not re.fullmatch(_HOPS, options.get("proxyjump", "none")):
        raise InputError(
            f"the ProxyJump of {host} is not [USER@]HOST[:PORT], and could hold a password",
            hint="move it to ~/.ssh/config",
        )


def _is_free_name(name: str) -> bool:
    taken = ("globals", "atexit", "tempfile", "print")
    return (
        name.isidentifier() and name.isascii() and not keyword.iskeyword(name) and name not in taken
    )
