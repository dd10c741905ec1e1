"""Reads a moment in the past, as a person types it."""

import re
from contextlib import suppress
from datetime import datetime, time, timedelta

from .durations import parse_duration

_CLOCK = re.compile(r"[0-9]{1,2}:[0-9]{2}(:[0-9]{2})?")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_LAST_NIGHT = 12 * 3600
"""A time of day that is still to come means yesterday's, if that is at most this long ago."""


def parse_past(text: str, now: float) -> float:
    """Read `20m ago`, `20m`, `14:05` or an ISO 8601 time. One without a zone is local."""
    at = None
    with suppress(ValueError, OverflowError):
        at = _read(text.strip(), now)
    if at is None or at < 0:
        raise ValueError(
            f"{text!r} is not a time; write it like '20m ago', 14:05 or 2026-03-01T14:05:00Z"
        )
    if at > now:
        local = datetime.fromtimestamp(now).astimezone()
        raise ValueError(f"{text!r} is in the future; it is now {local:%Y-%m-%d %H:%M:%S %Z}")
    return at


def _read(text: str, now: float) -> float | None:
    if _CLOCK.fullmatch(text):
        hour, _, rest = text.partition(":")
        clock = time.fromisoformat(f"{hour:0>2}:{rest}")
        today = datetime.combine(datetime.fromtimestamp(now), clock)
        yesterday = (today - timedelta(days=1)).timestamp()
        last_night = today.timestamp() > now and now - yesterday <= _LAST_NIGHT
        return yesterday if last_night else today.timestamp()
    if _DATE.match(text):
        return datetime.fromisoformat(text.upper()).timestamp()
    # A bare number could be seconds, minutes or a time of day, so a unit is required.
    length = text.lower().removesuffix("ago").strip()
    return now - parse_duration(length) if length[-1:].isalpha() else None
