from pathlib import Path

import pytest
import yaml

from nodetune.files import yaml_documents
from nodetune.model.errors import InputError

ALIASES = "".join(f"k{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}], " for n in range(9))
EXCESSES = {
    "aliases": f"{{k0: &a0 text, {ALIASES}}}",
    "brackets": "[" * 101 + "]" * 101,
    "mappings": "{a: " * 101 + "}" * 101,
    "dashes": "- " * 101 + "a",
    "indentation": "\n" + "".join(f"{' ' * (4 + n)}a:\n" for n in range(101)),
}


@pytest.mark.parametrize("excess", EXCESSES)
@pytest.mark.parametrize("start", ["---\n", "- ", "  - "])
def test_an_excess_at_the_end_is_refused_without_parsing_what_precedes_it(
    excess, start, monkeypatch
):
    parsed, parse = [], yaml.parse
    monkeypatch.setattr(
        yaml, "parse", lambda text, loader: parsed.append(text) or parse(text, loader)
    )
    content = f"{start}name: ordinary\n" * 1000 + start + EXCESSES[excess]
    with pytest.raises(InputError, match=r"aliases that repeat|nested over 100"):
        yaml_documents.parse(content, Path("pods.yaml"))
    assert "ordinary" not in "".join(parsed)


def test_an_alias_to_another_item_is_read():
    content = "- &first {a: 1}\n- *first\n"
    assert yaml_documents.parse(content, Path("pods.yaml")) == [[{"a": 1}, {"a": 1}]]


def test_aliases_that_are_spread_over_the_items_are_still_refused():
    items = "".join(f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))
    with pytest.raises(InputError, match="aliases that repeat"):
        yaml_documents.parse(f"- &a0 text\n{items}", Path("pods.yaml"))
