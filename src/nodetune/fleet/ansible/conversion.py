"""Gives each host of an Ansible inventory the data that pyinfra needs to reach it."""

import re
import shlex
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from nodetune.fleet.ansible import programs, ssh
from nodetune.fleet.ansible.output import Converted
from nodetune.fleet.ansible.variables import Expand, Variables, of_hosts, unmarked
from nodetune.model.errors import InputError

# pyinfra's key, and Ansible's variables for it. The last one that is set counts.
_SETTINGS = {
    "ssh_hostname": ("ansible_host", "ansible_ssh_host"),
    "ssh_user": ("ansible_user", "ansible_ssh_user"),
    "ssh_port": ("ansible_port", "ansible_ssh_port"),
    "ssh_key": ("ansible_private_key_file", "ansible_ssh_private_key_file"),
}
# Any other variable than these could hold a secret.
_OWN_VARIABLE = r"nodetune(_profile|_machine|_cluster|_allow_\w+)?"
_WANTED = re.compile(
    r"ansible_(ssh_)?(host|user|port|private_key_file|host_key_checking)"
    r"|ansible_ssh_(args|common_args|extra_args|executable)"
    rf"|ansible_(connection|become|become_method|(become|sudo|su|doas|dzdo)_user)|{_OWN_VARIABLE}"
)
_SSH_CONNECTIONS = ("ssh", "smart", "paramiko", "paramiko_ssh")
_KUBESPRAY_GROUPS = ("kube_node", "kube_control_plane", "kube-node", "kube-master")
_BASTION = "bastion"


def read(source: Path) -> Converted:
    listed = programs.inventory(source)
    defaults = programs.defaults()
    converted = convert(listed, defaults, partial(programs.expand, source, defaults))
    if not converted.hosts:
        raise InputError(f"Ansible finds no host in {source} that is reached over SSH")
    return converted


def convert(listed: Mapping[str, Any], defaults: Mapping[str, Any], expand: Expand) -> Converted:
    """Convert the output of `ansible-inventory --list`, with the defaults from ansible.cfg."""
    converted, members = Converted(), _members(listed)
    given = {name: listed["_meta"]["hostvars"].get(name, {}) for name in members["all"]}
    hosts = of_hosts(given, _WANTED, expand)
    for variables in hosts.values():
        variables.values = {**defaults, **variables.values}
    bastions = _kubespray_bastions(members)
    bastion = hosts[bastions[0]] if bastions and _is_reached_by_ssh(hosts[bastions[0]]) else None
    nodes = {name for group in _KUBESPRAY_GROUPS for name in members.get(group, [])}
    for name, variables in hosts.items():
        if not _is_reached_by_ssh(variables):
            warnings = [f"left out, since the connection is {_connection(variables)}"]
        elif name in bastions and name not in nodes:
            warnings = ["left out, since it is Kubespray's jump host"]
        else:
            warnings = list(_warnings(variables))
            data = converted.hosts[name] = _data(variables, warnings)
            # Kubespray's jump is its roles' default for this variable.
            is_behind = "ansible_ssh_common_args" not in given[name] and name not in bastions
            if config := _ssh_config(variables, data, bastion if is_behind else None):
                converted.ssh_configs[name] = config
        for warning in warnings:
            converted.warnings.setdefault(warning, []).append(name)
    for group, names in members.items():
        kept = [name for name in names if name in converted.hosts]
        if kept and group != "all":
            # pyinfra ignores a name that begins with an underscore.
            converted.groups[f"group{group}" if group.startswith("_") else group] = kept
    return converted


def _members(listed: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return each group's hosts, with those of its children."""
    members: dict[str, list[str]] = {}

    def of(group: str) -> list[str]:
        if group not in members:
            own = listed.get(group, {})
            inherited = (host for child in own.get("children", []) for host in of(child))
            names = unmarked(own.get("hosts", []))
            members[group] = list(dict.fromkeys([*names, *inherited]))
        return members[group]

    of("all")
    return members


def _kubespray_bastions(members: Mapping[str, list[str]]) -> list[str]:
    """Return the hosts that Kubespray's playbooks take for bastions, the one in use first."""
    grouped = members.get(_BASTION, [])
    if _BASTION not in grouped and not any(group in members for group in _KUBESPRAY_GROUPS):
        return []
    return [_BASTION, *grouped] if _BASTION in members["all"] else grouped


def _connection(variables: Variables) -> str:
    return str(variables.get("ansible_connection") or "ssh").rpartition(".")[2]


def _is_reached_by_ssh(variables: Variables) -> bool:
    return _connection(variables) in _SSH_CONNECTIONS and not variables.host.startswith("@")


def _login(variables: Variables) -> dict[str, Any]:
    login: dict[str, Any] = {}
    for key, names in _SETTINGS.items():
        if (value := variables.get(*names)) is not None:
            login[key] = str(value)
    # Ansible puts these arguments before its own, and ssh takes the first of each.
    first = ssh.options_in(variables.host, str(variables.get("ansible_ssh_args") or ""))
    login |= {f"ssh_{key}": first[key] for key in ("user", "port") if key in first}
    if "ssh_port" in login:
        if not login["ssh_port"].isdecimal():
            raise InputError(f"ansible_port of {variables.host} is not a number")
        login["ssh_port"] = int(login["ssh_port"])
    return login


def _data(variables: Variables, warnings: list[str]) -> dict[str, Any]:
    data = _login(variables)
    if variables.is_true("ansible_become"):
        method = str(variables.get("ansible_become_method") or "sudo").rpartition(".")[2]
        users = (f"{method}.become_user", "ansible_become_user", f"ansible_{method}_user")
        user = str(variables.get(*users) or "root")
        if method == "su":
            data["_su_user"] = user
        elif method in ("sudo", "doas", "dzdo"):
            data |= {f"_{method}": True} | ({} if user == "root" else {f"_{method}_user": user})
        else:
            warnings.append(f"pyinfra cannot become root with {method}")
    elif data.get("ssh_user") != "root":
        warnings.append('nodetune needs root, and ansible_become is not set: add "_sudo": True')
    for name in variables.values:
        if re.fullmatch(_OWN_VARIABLE, name):
            data[name] = variables.get(name)
        elif name.startswith("nodetune_"):
            warnings.append(f"{name} is left out, since nodetune does not read it")
    return data


def _warnings(variables: Variables) -> Iterator[str]:
    for name in variables.values:
        if re.fullmatch(r"ansible_(become|sudo|su)_pass(word)?", name):
            yield f'{name} is left out: set "_sudo_password", or type it when asked'
        elif re.fullmatch(r"ansible_(ssh_)?pass(word)?", name):
            yield f'{name} is left out: use a key, or set "ssh_password"'
    if Path(str(variables.get("ansible_ssh_executable") or "ssh")).name != "ssh":
        yield "ansible_ssh_executable is left out: put what it does in ~/.ssh/config"
    if not _checks_host_key(variables):
        yield "an unknown host key is accepted, since host_key_checking is off"


def _checks_host_key(variables: Variables) -> bool:
    names = ("ansible_host_key_checking", "ansible_ssh_host_key_checking")
    return variables.is_true(*names, default=True)


def _ssh_config(variables: Variables, data: Mapping[str, Any], bastion: Variables | None) -> str:
    """Return the host's SSH options as a configuration file, or nothing if it has none."""
    # In the order in which Ansible gives them to ssh.
    arguments = [
        variables.get("ansible_ssh_args"),
        None if _checks_host_key(variables) else "-o StrictHostKeyChecking=no",
        variables.get("ansible_ssh_common_args"),
        variables.get("ansible_ssh_extra_args"),
    ]
    jump = key = ""
    if bastion:
        login = _login(bastion)
        jump = login.get("ssh_hostname", bastion.host)
        jump = f"{login['ssh_user']}@{jump}" if "ssh_user" in login else jump
        jump = f"{jump}:{login['ssh_port']}" if "ssh_port" in login else jump
        key = login.get("ssh_key") or data.get("ssh_key", "")
        arguments.append(shlex.join(["-J", jump]))
    options = ssh.options_in(variables.host, " ".join(map(str, filter(None, arguments))))
    if not options:
        return ""
    address = data.get("ssh_hostname", variables.host)
    jump_key = key if options.get("proxyjump") == jump else ""
    return ssh.configuration(variables.host, address, options, jump_key)
