"""Reads and changes single keys in other people's files, leaving the rest as it is."""

from __future__ import annotations

import re
from typing import Any, Protocol

import tomlkit

from nodetune.node.linux import envfile, toml

_BOM = "\ufeff"


class Syntax(Protocol):
    def get(self, text: str, key: str) -> str | None: ...

    def set(self, text: str, key: str, value: str | None) -> str:
        """Return the text with the key set, or without the key if the value is None."""


class EnvironmentFile:
    def get(self, text: str, key: str) -> str | None:
        return envfile.parse(text).get(key)

    def set(self, text: str, key: str, value: str | None) -> str:
        return text if self.get(text, key) == value else envfile.assign(text, key, value)


class FlagsInVariable:
    """Edits flags such as `--name=value` inside one variable of an environment file."""

    def __init__(self, variable: str) -> None:
        self._variable = variable

    def get(self, text: str, key: str) -> str | None:
        values = re.findall(self._pattern(key), envfile.parse(text).get(self._variable, ""))
        return values[-1] if values else None

    def set(self, text: str, key: str, value: str | None) -> str:
        if self.get(text, key) == value:
            return text
        others = re.sub(self._pattern(key), "", envfile.parse(text).get(self._variable, ""))
        words = others if value is None else f"{others} {key}={value}"
        return envfile.assign(text, self._variable, words.strip())

    @staticmethod
    def _pattern(key: str) -> str:
        return rf"(?:^|\s+){re.escape(key)}(?:=|\s+)(\S*)"


class Blocks:
    """Edits blocks of lines between `# begin KEY` and `# end KEY`, at the end of a script."""

    def get(self, text: str, key: str) -> str | None:
        match = re.search(self._pattern(key), text)
        return match[1] if match else None

    def set(self, text: str, key: str, value: str | None) -> str:
        rest = re.sub(self._pattern(key), "", text)
        if value is None:
            return rest
        line_end = "\n" if rest and not rest.endswith("\n") else ""
        return f"{rest}{line_end}# begin {key}\n{value}# end {key}\n"

    @staticmethod
    def _pattern(key: str) -> str:
        return rf"(?ms)^# begin {key}\n(.*?)^# end {key}\n"


class Toml:
    """Edits TOML. A key is a path such as `table/key`, and a value is TOML text."""

    def get(self, text: str, key: str) -> str | None:
        value: Any = toml.parse(text)
        for name in key.split("/"):
            value = value.get(name) if isinstance(value, dict) else None
        return None if value is None else str(tomlkit.item(value).as_string())

    def set(self, text: str, key: str, value: str | None) -> str:
        if self.get(text, key) == value:
            return text
        *tables, name = key.split("/")
        document = tomlkit.parse(text.removeprefix(_BOM))
        chain: list[Any] = [document]
        for table in tables:
            if table not in chain[-1]:
                chain[-1][table] = tomlkit.table(is_super_table=table != tables[-1])
            chain.append(chain[-1][table])
        if value is not None:
            chain[-1][name] = tomlkit.parse(f"value = {value}").unwrap()["value"]
        else:
            del chain[-1][name]
            if tables and not chain[-1]:
                del chain[-2][tables[-1]]
        return (_BOM if text.startswith(_BOM) else "") + tomlkit.dumps(document)
