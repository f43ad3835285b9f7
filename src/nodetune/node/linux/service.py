"""The command that systemd would run for a service, worked out from its files alone."""

from __future__ import annotations

import codecs
import fnmatch
import posixpath
import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from nodetune.model.snapshot import Snapshot
from nodetune.node.linux import envfile, shell, unit_files
from nodetune.node.linux.collecting import add_files
from nodetune.node.linux.tree import Tree

_SPECIFIERS = {
    **{"%": "%", "i": "", "I": "", "h": "/root", "u": "root", "U": "0", "g": "root", "G": "0"},
    **{"t": "/run", "S": "/var/lib", "C": "/var/cache", "L": "/var/log", "E": "/etc"},
}
_QUOTED = r""""((?:\\.|[^"\\])*)"?|'((?:\\.|[^'\\])*)'?"""
_C_ESCAPE = r"""\\(?:[abfnrtv\\"'s]|x[0-9a-fA-F]{2}|[0-3][0-7]{2}|u[0-9a-fA-F]{4})"""
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"


@dataclass(frozen=True)
class Service:
    name: str  # its real name, where it was asked for by an alias
    unit_paths: list[str]
    settings: dict[str, list[str]]  # of the section [Service]
    snapshot: Snapshot = field(repr=False)

    @classmethod
    def collect(cls, snapshot: Snapshot, tree: Tree, unit: str) -> None:
        """Add the unit's files, its environment files and its wrapper script to the snapshot."""
        unit_files.collect(snapshot, tree, unit)
        if service := cls.read(snapshot, unit):
            add_files(snapshot, tree, *service._environment_patterns)
            if service.script and tree.is_script(service.script):
                add_files(snapshot, tree, service.script)

    @classmethod
    def read(cls, snapshot: Snapshot, unit: str) -> Service | None:
        """Return None for a unit that is absent or masked."""
        paths = unit_files.paths_of(snapshot, unit)
        if not paths:
            return None
        settings = unit_files.read_section(snapshot, paths, "Service")
        return cls(unit_files.real_name(snapshot, unit), paths, settings, snapshot)

    @property
    def environment_files(self) -> list[str]:
        """In the order that they apply. One that is named without a wildcard need not exist."""
        return [
            path
            for pattern in self._environment_patterns
            for path in (self._matching(pattern) if "*" in pattern else [pattern])
        ]

    @cached_property
    def environment(self) -> dict[str, str]:
        paths = unit_files.manager_paths(self.snapshot)
        manager = unit_files.read_section(self.snapshot, paths, "Manager")
        lines = [*manager.get("DefaultEnvironment", []), *self.settings.get("Environment", [])]
        pairs = (re.fullmatch(f"({_NAME})=(.*)", word, re.S) for word in self._words(*lines))
        variables = {pair[1]: pair[2] for pair in pairs if pair}
        for path in self.environment_files:
            variables.update(envfile.parse(self.snapshot.files.get(path, "")))
        unset = set(self._words(*self.settings.get("UnsetEnvironment", [])))
        return {k: v for k, v in variables.items() if unset.isdisjoint((k, f"{k}={v}"))}

    @property
    def argv(self) -> list[str]:
        """The program that systemd starts, and its arguments."""
        return self._argv(self.environment)

    @property
    def command(self) -> list[str]:
        """The same, or where that is a wrapper, the command in it that the unit is named for."""
        return self._command(self.environment)

    @property
    def script(self) -> str | None:
        """The path of what may be a wrapper script."""
        return shell.script_of(self.argv, self._programs)

    def expands(self, variable: str) -> bool:
        """Return whether the variable's words become arguments."""
        words = ["--first-word", "--second-word"]
        return set(words) <= set(self._command({**self.environment, variable: " ".join(words)}))

    def absolute(self, path: str) -> str:
        """Return a path in its command as the service would find it."""
        folder = self._specified((self.settings.get("WorkingDirectory") or ["/"])[-1]).lstrip("-")
        return posixpath.normpath(re.sub("^/+", "/", posixpath.join("/", folder, path)))

    @property
    def _programs(self) -> list[str]:
        return re.split(r"[-@]", self.name.rpartition(".")[0])

    @property
    def _environment_patterns(self) -> list[str]:
        named = map(self._specified, self.settings.get("EnvironmentFile", []))
        paths = (path.removeprefix("-") for path in named)
        return [posixpath.normpath(path) for path in paths if path.startswith("/")]

    def _matching(self, pattern: str) -> list[str]:
        """As glob(3) does it: a wildcard matches neither a slash nor a leading dot."""
        return [
            path
            for path in sorted(fnmatch.filter(self.snapshot.files, pattern))
            if (path.count("/"), path.count("/.")) == (pattern.count("/"), pattern.count("/."))
        ]

    def _command(self, environment: dict[str, str]) -> list[str]:
        argv = self._argv(environment)
        return shell.unwrap(argv, self._programs, environment, self.snapshot.files) or argv

    def _argv(self, environment: dict[str, str]) -> list[str]:
        first, *words = self._words(*self.settings.get("ExecStart", [])[-1:]) or [""]
        program = first.lstrip("-@:+!")
        prefixes = first.removesuffix(program)
        if "@" in prefixes:  # the next word is only what the process calls itself
            words = words[1:]
        if ":" not in prefixes:
            words = [part for word in words for part in _substitute(word, environment)]
        return [program, *words] if program else []

    def _words(self, *lines: str) -> list[str]:
        return [self._specified(word) for line in lines for word in _split(line, c_escapes=True)]

    def _specified(self, text: str) -> str:
        if "%" not in text:
            return text
        stem = self.name.rpartition(".")[0]
        known = {**_SPECIFIERS, "n": self.name, "N": stem, "p": stem, "j": stem.rpartition("-")[2]}
        if hostname := self.snapshot.value("/proc/sys/kernel/hostname"):
            known.update(H=hostname, l=hostname.partition(".")[0])
        return re.sub("%(.)", lambda match: known.get(match[1], match[0]), text)


def flag_pairs(command: list[str]) -> list[tuple[str, str]]:
    """Read each `--name=value` and `--name value`, in order."""
    pairs = []
    for word, following in zip(command, [*command[1:], "--"]):
        if word == "--":
            break
        if re.match(r"--?[A-Za-z]", word):
            name, equals, value = word.lstrip("-").partition("=")
            separate = "" if re.match(r"-\D", following) else following
            pairs.append((name.replace("_", "-"), value if equals else separate))
    return pairs


def parse_flags(command: list[str]) -> dict[str, str]:
    """Return each flag's last value, which wins in Go programs."""
    return dict(flag_pairs(command))


def _substitute(word: str, environment: dict[str, str]) -> list[str]:
    """`$NAME` as a whole word becomes many words. `${NAME}` stays within its word."""
    if re.match(r"\$(?![{$])", word):
        return list(_split(environment.get(word[1:], ""), c_escapes=False))
    pattern = r"\$\$|\$\{([^}:]*)\}"
    return [re.sub(pattern, lambda m: "$" if m[1] is None else environment.get(m[1], ""), word)]


@lru_cache(maxsize=64)  # as for the lines of unit files
def _split(text: str, *, c_escapes: bool) -> tuple[str, ...]:
    """Split into words as systemd does, where a backslash also counts inside single quotes."""

    def unescape(match: re.Match[str]) -> str:
        if not c_escapes:
            return match[0][1:]
        if match[0] in (r"\s", r"\;"):
            return " " if match[0] == r"\s" else ";"
        known = re.fullmatch(_C_ESCAPE, match[0])
        return codecs.decode(match[0], "unicode_escape") if known else match[0]

    def unquote(match: re.Match[str]) -> str:
        inside = match[0] if match[0][0] == "\\" else match[1] or match[2] or ""
        return re.sub(escape, unescape, inside, flags=re.S)

    escape = rf"{_C_ESCAPE}|\\." if c_escapes else r"\\.?"
    words = re.finditer(rf"""(?:{_QUOTED}|\\.?|[^ \t\r\n"'\\])+""", text, re.S)
    return tuple(re.sub(f"{_QUOTED}|{escape}", unquote, word[0], flags=re.S) for word in words)
