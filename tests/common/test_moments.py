from datetime import UTC, datetime

import pytest

from sglang_watchdog.common.moments import parse_past


def local(day, hour, minute, second=0):
    return datetime(2026, 1, day, hour, minute, second).timestamp()


NOW = local(15, 3, 0)


@pytest.mark.parametrize(
    ("text", "at"),
    [
        ("20m ago", NOW - 1200),
        (" 1H30M AGO ", NOW - 5400),
        ("45s", NOW - 45),
        ("2:40", local(15, 2, 40)),
        ("02:40:10", local(15, 2, 40, 10)),
        ("23:50", local(14, 23, 50)),
        ("2026-01-14 09:00", local(14, 9, 0)),
        ("2026-01-13T09:00:00Z", datetime(2026, 1, 13, 9, tzinfo=UTC).timestamp()),
        ("2026-01-13T11:00+02:00", datetime(2026, 1, 13, 9, tzinfo=UTC).timestamp()),
    ],
)
def test_a_time_is_read(text, at):
    assert parse_past(text, NOW) == at


@pytest.mark.parametrize("text", ["03:05", "2026-01-16", "9999-01-01T00:00Z"])
def test_the_future_is_refused(text):
    with pytest.raises(ValueError, match="in the future; it is now 2026-01-15 03:00:00"):
        parse_past(text, NOW)


@pytest.mark.parametrize(
    "text", ["", "ago", "20", "-5m", "25:00", "2026-13-01", "0001-01-01", "99999999d", "soon"]
)
def test_anything_else_is_refused_with_examples(text):
    with pytest.raises(ValueError, match="is not a time; write it like '20m ago'"):
        parse_past(text, NOW)
