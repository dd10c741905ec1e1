"""When the store believes a wall clock that has jumped."""

import time

import pytest

from sglang_watchdog.store.age_clock import DAY, AgeClock


@pytest.fixture
def clocks(monkeypatch):
    readings = {"time": 1000 * DAY, "monotonic": time.monotonic()}
    fake = type("Time", (), {name: staticmethod(lambda n=name: readings[n]) for name in readings})
    monkeypatch.setattr("sglang_watchdog.store.age_clock.time", fake)

    def advance(seconds, jump=0):
        readings["time"] += seconds + jump
        readings["monotonic"] += seconds

    return advance


async def is_expired(clock, stamp):
    cutoff, spared = (await clock.read()).expiry(7 * DAY)
    return stamp < cutoff and not any(first <= stamp <= last for first, last in spared)


async def test_after_long_downtime_old_data_goes_within_a_day(clocks, tmp_path):
    await AgeClock(tmp_path).read()
    clocks(0, jump=40 * DAY)
    assert not await is_expired(clock := AgeClock(tmp_path), 1000 * DAY)
    clocks(DAY)
    assert await is_expired(clock, 1000 * DAY)


@pytest.mark.parametrize("jump", [900 * DAY, -900 * DAY])
async def test_what_was_stamped_before_a_correction_is_kept_for_its_real_age(
    clocks, tmp_path, jump
):
    await (clock := AgeClock(tmp_path)).read()
    clocks(1, jump)
    for _ in range(6):
        assert not await is_expired(clock, 1000 * DAY)
        clocks(DAY)
    clocks(DAY + 100)
    # A stamp in the future is set to the present once the clock is sure.
    assert (await clock.read()).is_sure and await is_expired(clock, 1000 * DAY) == (jump > 0)
