"""Reads the options of `why`, for the controller and the node alike."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from nodetune.model import times
from nodetune.model.errors import InputError

DEFAULT_SINCE, DEFAULT_WATCH_S = "24h", 30
AROUND_S = 1800  # on each side of --at
_LONGEST_SINCE_S, _LONGEST_WATCH_S = 366 * 86400, 900
_SECONDS_IN = {
    name: seconds
    for names, seconds in {
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 7 * 86400,
    }.items()
    for name in names.split()
}
_AMOUNT = r"(\d{1,9}(?:[.,]\d{1,9})?) ?([a-z]+) ?"
# They differ in every part, so a part that a time has with either one was written in it.
_DEFAULTS = datetime(2000, 1, 1, 0), datetime(2004, 3, 3, 1)


class Question(NamedTuple):
    pod: str | None  # NAMESPACE/NAME
    seconds: float
    end_s: float | None  # None is now, by the node's clock
    watch_s: int | None
    names_a_time: bool = False  # with --since or --at, which a watch cannot answer

    def is_answered_by(self, answers: Collection[Mapping[str, Any]]) -> bool:
        """Return whether each host has seen some of the time, or one of them has seen the pod."""
        if any(answer["error"] for answer in answers):
            return False
        seen = [
            answer["covered"] and not (self.names_a_time and answer["watched"])
            for answer in answers
        ]
        return any(seen) if self.pod else all(seen)


def parse(pod: str | None, since: str | None, at: str | None, watch: str | None) -> Question:
    given = {"--since": since, "--at": at, "--watch": watch}
    if len(named := [flag for flag, value in given.items() if value is not None]) > 1:
        raise InputError(f"give only one of {' and '.join(named)}")
    if pod is not None and not re.fullmatch(r"[\w.-]+/[\w.-]+", pod := pod.strip().lower()):
        raise InputError(f"--pod is {pod!r:.80}", hint="write it as NAMESPACE/NAME")
    if at is not None:
        end_s = moment(at, datetime.now()) + AROUND_S
        return Question(pod, 2 * AROUND_S, end_s, None, names_a_time=True)
    if watch is not None:
        return Question(pod, 0, None, round(_duration("--watch", watch, _LONGEST_WATCH_S)))
    seconds = _duration("--since", DEFAULT_SINCE if since is None else since, _LONGEST_SINCE_S)
    return Question(pod, seconds, None, None, names_a_time=since is not None)


def moment(text: str, now: datetime) -> float:
    """Read a time. Without a zone it is local, and without a date it is the last such time."""
    try:
        at = _resolve(text.upper().strip(), now).timestamp()
    except (ValueError, OverflowError):
        raise InputError(
            f"--at is {text!r:.80}",
            hint="write it like 03:00, 'yesterday 23:15' or 2026-01-31T03:00:00Z",
        ) from None
    if at > now.timestamp() + AROUND_S:
        raise InputError(f"--at {text} is in the future")
    return at


def _resolve(text: str, now: datetime) -> datetime:
    day = next((word for word in ("TODAY", "YESTERDAY") if text.startswith(word)), "")
    at, again = (times.parse(text.removeprefix(day).strip(), default) for default in _DEFAULTS)
    if at.hour != again.hour:
        raise ValueError("it has no time of day")
    if not at.tzinfo and re.search(r"[A-Z]$(?<![AP]M)", text):
        raise ValueError("the offset of its zone is not known")
    if at == again and not day:
        return at.replace(tzinfo=at.tzinfo or now.tzinfo)
    if (at.date(), again.date()) != (_DEFAULTS[0].date(), _DEFAULTS[1].date()):
        raise ValueError("it has part of a date, or two dates")
    now = now.astimezone(at.tzinfo) if at.tzinfo else now
    at = datetime.combine(now.date(), at.time(), now.tzinfo)
    is_yesterday = day == "YESTERDAY" or (not day and at > now)
    return at - timedelta(days=1) if is_yesterday else at


def _duration(flag: str, text: str, most_s: int) -> float:
    plain = " ".join(text.lower().split()).removesuffix(" ago")
    if flag == "--watch" and plain.isdecimal():
        plain += "s"
    parts = re.findall(_AMOUNT, plain) if re.fullmatch(f"(?:{_AMOUNT}){{1,5}}", plain) else []
    if not parts or any(unit not in _SECONDS_IN for _, unit in parts):
        raise InputError(f"{flag} is {text!r:.80}", hint="write it like 90s, 15m, 8h or 2d")
    if found := re.search(r"([1-9]\d*),(\d{3})(?!\d)", plain):
        whole, rest = found.groups()
        raise InputError(
            f"{flag} {text} may mean {whole}{rest} or {whole}.{rest}", hint="write one of those"
        )
    seconds = sum(float(number.replace(",", ".")) * _SECONDS_IN[unit] for number, unit in parts)
    if not 1 <= seconds <= most_s:
        longest = f"{most_s // 86400}d" if most_s > 86400 else f"{most_s // 60}m"
        raise InputError(f"{flag} {text} is not between 1s and {longest}")
    return seconds
