"""Reads the number that `--metric` found in a line of the command's output."""

from __future__ import annotations

import math
import re

from nodetune.model.errors import NodetuneError

# These only ever separate thousands.
_THOUSANDS = "'_\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\u2009\u202f"
_EXPONENT = r"(?:[eE][-+]?\d+)?"
# Digits with any marks between them. A dash or a point after a word is punctuation.
_RUN = r"(?:(?<![\w-])-)?(?:(?<![\w.])\.)?\d+(?:[{marks}]\d+)*" + _EXPONENT
_NUMBER = re.compile(_RUN.format(marks=f".,{_THOUSANDS}"))
_FIELD = re.compile(_RUN.format(marks=f".{_THOUSANDS}"))
_PLAIN = re.compile(rf"-?(\d+\.?\d*|\.\d+){_EXPONENT}")
_GROUPED = re.compile(rf"-?[1-9]\d{{0,2}}([, {_THOUSANDS}])\d{{3}}(\1\d{{3}})*(\.\d+)?")
_GROUPED_WITH_COMMA = re.compile(rf"-?[1-9]\d{{0,2}}([. {_THOUSANDS}])\d{{3}}(\1\d{{3}})*(,\d+)?")
# `1 250.5` and `1:05.3` may each be one number. After a word, as in `step 1 250.5`, it is two.
_SPACED = r"[1-9]\d{0,2}(?: \d{3})+(?:[.,]\d+)?(?!\d)"
_PERHAPS_ONE = re.compile(
    rf"(?:^|[:=])\s*({_SPACED})|\b(?=\d{{1,3}} 0)({_SPACED})|\b(\d+(?::[0-5]\d)+(?:\.\d+)?)(?!\d)"
)
_PREFIX = re.compile(r"[kKMG]\b")
_SCALES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}
_LONGEST_QUOTE = 200


def figure_in(match: re.Match[str]) -> float:
    """Return the whole number in which the match's first group lies: 1050.5 for `1,050.5`.

    An error's text goes on from the words "the command".
    """
    line = match.string
    group = next((n for n, text in enumerate(match.groups(), 1) if text), 0)
    start, end = match.span(group)
    # A pattern that has a comma beside its group reads comma-separated fields.
    has_fields = re.search(r",\(|\),(?! |\\s|$)", match.re.pattern) and "," not in match[group]
    runs = (_FIELD if has_fields else _NUMBER).finditer(line)
    touched = [run for run in runs if run.start() < end and start < run.end()]
    if not touched:
        raise _not_a_figure(match[group])
    first, last = touched[0].start(), touched[-1].end()
    text = line[first:last]
    if (line[start:first] + line[last:end]).strip(" \t.,+"):
        raise _not_a_figure(match[group])
    _require_one_reading(match, first, last)
    ends_a_word = line[:first][-1:].isalpha()
    if ends_a_word and re.search(r"[^\d.]", line[first:start]):  # as in `resnet50,250.5`
        raise _two_readings(text)
    value = _value(text)
    if last >= match.end() and _PREFIX.match(line, last):
        value *= _SCALES[line[last]]
    if not 0 <= value < math.inf:
        raise _not_a_figure(text)
    return value


def _require_one_reading(match: re.Match[str], first: int, last: int) -> None:
    """Refuse digits beyond a space or a colon, unless the pattern matched that as well."""
    for wider in _PERHAPS_ONE.finditer(match.string):
        left, right = wider.span(wider.lastindex or 0)
        may_begin_earlier = left < first < right and match.start() >= first
        may_end_later = left < last < right and match.end() <= last
        if may_begin_earlier or may_end_later:
            raise _two_readings(match.string[left:right])


def _value(text: str) -> float:
    if _PLAIN.fullmatch(text):
        return float(text)
    if grouped := _GROUPED.fullmatch(text):
        return float(text.replace(grouped[1], ""))
    if grouped := _GROUPED_WITH_COMMA.fullmatch(text):
        return float(text.replace(grouped[1], "").replace(",", "."))
    if re.fullmatch(r"\d+,\d+", text):
        raise _two_readings(text, f"{text.replace(',', '.')}, or two numbers")
    raise _two_readings(text)


def _two_readings(text: str, readings: str = "one number or several") -> NodetuneError:
    return NodetuneError(
        f"printed {text[:_LONGEST_QUOTE]!r} where --metric expects a number, and that may be "
        f"{readings} (run it with LC_ALL=C, or put what separates them in the pattern)"
    )


def _not_a_figure(text: str) -> NodetuneError:
    return NodetuneError(
        f"printed {text[:_LONGEST_QUOTE]!r} where --metric expects a number of 0 or more "
        r"(put only the number in a group, as in '([\d.]+) images/s')"
    )
