"""Hosts' variables. Ansible expands a template only if it cannot give a secret."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jinja2
from jinja2 import nodes

from nodetune.model.errors import InputError

# Given the names of each host's variables, returns a "value" or an "error" for each.
Expand = Callable[[Mapping[str, list[str]]], Mapping[str, Mapping[str, Mapping[str, Any]]]]

_SECRET = re.compile(
    r"pass(w(or)?d|phrase)?($|_)|secret|token|^vault_|_private_key$", re.IGNORECASE
)
# These stand among the names that a value uses. No variable has such a name.
_TEMPLATE, _ENCRYPTED, _LOOKUP = "a template", "the vault", "a lookup"
_TRUE, _FALSE = ("true", "yes", "on", "y", "t", "1"), ("false", "no", "off", "n", "f", "0")
MOST_NESTED = 16


@dataclass
class Variables:
    host: str
    values: dict[str, Any]
    # Why a variable has no value. That is an error only once the variable is needed.
    problems: dict[str, str] = field(default_factory=dict)

    def get(self, *names: str) -> Any:
        """Return the last of these variables that is set."""
        for name in reversed(names):
            if name in self.problems:
                raise InputError(
                    f"{name} of {self.host} cannot be worked out: {self.problems[name]}",
                    hint="give it a plain value",
                )
            if self.values.get(name) not in (None, ""):
                return self.values[name]
        return None

    def is_true(self, *names: str, default: bool = False) -> bool:
        value = self.get(*names)
        word = str(default if value is None else value).strip().lower()
        if word not in (*_TRUE, *_FALSE):
            raise InputError(f"{names[0]} of {self.host} is neither true nor false")
        return word in _TRUE


def of_hosts(
    given: Mapping[str, Mapping[str, Any]], wanted: re.Pattern[str], expand: Expand
) -> dict[str, Variables]:
    """Return each host's variables. Of those that `wanted` matches, templates are expanded."""
    hosts = {host: Variables(host, dict(values)) for host, values in given.items()}
    uses = _Uses(given)
    templated = defaultdict(list)
    for host, variables in hosts.items():
        for name in filter(wanted.fullmatch, given[host]):
            try:
                used = uses.of(host, name)
                _require_no_secret(used)
            except ValueError as error:
                variables.problems[name] = str(error)
                continue
            if _TEMPLATE in used:
                templated[host].append(name)
            else:
                variables.values[name] = unmarked(given[host][name])
    answers = expand(templated) if templated else {}
    for host, names in templated.items():
        for name in names:
            try:
                hosts[host].values[name] = _value_in(answers.get(host, {}).get(name, {}))
            except ValueError as error:
                hosts[host].problems[name] = str(error)
    return hosts


def unmarked(value: Any) -> Any:
    """Drop the mark that `ansible-inventory` puts on text that is no template."""
    if isinstance(value, list):
        return [unmarked(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    if "__ansible_unsafe" in value:
        return value["__ansible_unsafe"]
    return {key: unmarked(inner) for key, inner in value.items()}


def _require_no_secret(used: set[str]) -> None:
    if _ENCRYPTED in used:
        raise ValueError("it is encrypted")
    if _LOOKUP in used:
        raise ValueError("it uses a lookup, which could give a secret")
    if any(map(_SECRET.search, used)):
        raise ValueError("it uses a secret")


def _value_in(answer: Mapping[str, Any]) -> Any:
    if "value" not in answer:
        # The rest of Ansible's message can quote values.
        undefined = re.search(r"'\w+' is undefined", answer.get("error", ""))
        raise ValueError(undefined[0] if undefined else "Ansible cannot expand its template")
    if "inventory_hostname_short" in json.dumps(answer["value"]):
        raise ValueError("it holds all of a host's variables")
    return answer["value"]


class _Uses:
    """Finds the names that a variable may depend on, through any number of templates."""

    def __init__(self, given: Mapping[str, Mapping[str, Any]]) -> None:
        self._given = given
        self._on_any_host: dict[str, set[str]] = {}

    def of(self, host: str, name: str) -> set[str]:
        own = self._given[host]
        used = _closure(name, lambda other: set(_names_in(own.get(other))))
        return _closure(name, self._of_any_host) if "hostvars" in used else used

    def _of_any_host(self, name: str) -> set[str]:
        if name not in self._on_any_host:
            values = (variables.get(name) for variables in self._given.values())
            self._on_any_host[name] = {used for value in values for used in _names_in(value)}
        return self._on_any_host[name]


def _closure(name: str, uses_of: Callable[[str], set[str]]) -> set[str]:
    found: set[str] = set()
    left = [name]
    while left:
        new = uses_of(left.pop()) - found
        found |= new
        left += new
    return found


def _names_in(value: Any, depth: int = 0) -> Iterator[str]:
    if depth > MOST_NESTED:
        raise ValueError(f"it is nested past the limit of {MOST_NESTED}")
    if isinstance(value, dict) and "__ansible_vault" in value:
        yield _ENCRYPTED
    elif isinstance(value, dict) and "__ansible_unsafe" not in value:
        for inner in value.values():
            yield from _names_in(inner, depth + 1)
    elif isinstance(value, list):
        for inner in value:
            yield from _names_in(inner, depth + 1)
    elif isinstance(value, str) and re.search(r"\{[{%#]", value):
        yield from _names_in_template(value)


@cache
def _names_in_template(text: str) -> frozenset[str]:
    """Return whatever could name a variable: `a`, `b` and `c` in `{{ a.b['c'] }}`."""
    try:
        tree = jinja2.Environment().parse(text)
    except (jinja2.TemplateSyntaxError, RecursionError):
        raise ValueError("its template is malformed") from None
    names = {_TEMPLATE}
    names |= {node.name for node in tree.find_all(nodes.Name)}
    names |= {node.attr for node in tree.find_all(nodes.Getattr)}
    names |= {str(node.value) for node in tree.find_all(nodes.Const)}
    for call in tree.find_all(nodes.Call):
        if getattr(call.node, "name", "") in ("lookup", "query", "q"):
            plugin = getattr(call.args[0], "value", "") if call.args else ""
            if plugin not in ("env", "ansible.builtin.env"):
                names.add(_LOOKUP)
    return frozenset(names)
