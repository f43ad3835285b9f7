"""Turns a host's SSH arguments into an SSH configuration, which is what pyinfra reads."""

import getopt
import os
import re
import shlex
from collections.abc import Mapping

from nodetune.model.errors import InputError

# Every flag of OpenSSH's client. A colon marks one that takes a value.
_ALL_FLAGS = "1246ab:c:e:fgi:kl:m:no:p:qstvxAB:CD:E:F:GI:J:KL:MNO:P:Q:R:S:TVw:W:XYy"
_FLAGS = {"-J": "proxyjump", "-i": "identityfile", "-l": "user", "-p": "port", "-F": "include"}
# Those that pyinfra reads from an SSH configuration.
_OPTIONS = (
    *("proxyjump", "proxycommand", "stricthostkeychecking", "userknownhostsfile", "identityfile"),
    *("identityagent", "forwardagent", "connecttimeout", "user", "port", "include", "hostname"),
    "certificatefile",
)
_JUMPS = {"proxyjump", "proxycommand"}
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


def options_in(host: str, arguments: str) -> dict[str, str]:
    """Return the options that pyinfra can use. As in ssh, the first value of each counts."""
    try:
        flags = getopt.gnu_getopt(shlex.split(arguments), _ALL_FLAGS)[0]
    except ValueError as error:
        raise InputError(f"the SSH arguments of {host}: {error}") from None
    except getopt.GetoptError:  # its message quotes them
        raise InputError(f"the SSH arguments of {host} are not ones that ssh takes") from None
    options: dict[str, str] = {}
    for flag, given in flags:
        line = given if flag == "-o" else f"{_FLAGS.get(flag, flag)} {given}"
        name, value = [*re.split(r"\s*=\s*|\s+", line.strip(), maxsplit=1), ""][:2]
        key = name.lower()
        is_second_jump = key in _JUMPS and not _JUMPS.isdisjoint(options)
        if key in _OPTIONS and value and not is_second_jump:
            options.setdefault(key, " ".join(value.split()))
    # pyinfra would take "none" for a host or a program.
    return {key: value for key, value in options.items() if key not in _JUMPS or value != "none"}


def configuration(host: str, address: str, given: Mapping[str, str], jump_key: str = "") -> str:
    """Return the options as a configuration file. `jump_key` opens the jump host."""
    _require_plain_jumps(host, given)
    options = dict(given)
    usual = options.pop("include", "~/.ssh/config")
    if not usual.startswith("~"):
        # ssh looks in the working folder, and pyinfra would look beside this configuration.
        usual = os.path.abspath(usual)
    # The options are not for the jump hosts, which pyinfra looks up in the same file.
    hops = re.findall(r"(?:^|,)(?:[^,]*@)?([^,:]+)", options.get("proxyjump", ""))
    if address in hops:
        del options["proxyjump"]
        hops = []
    lines = [" ".join(["Host *", *(f"!{hop}" for hop in hops)])]
    lines += [f"{key} {value}" for key, value in options.items()]
    if hops and jump_key:
        lines += [f"Host {hops[0]}", f'identityfile "{" ".join(jump_key.split())}"']
    return "\n".join([*lines, "Host *", f"Include {usual}"])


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
