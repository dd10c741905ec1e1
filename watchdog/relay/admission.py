"""Decides which generation requests go to the engine now, wait, or are turned away.

No I/O; the time is passed in.
"""

import math
from collections import OrderedDict
from typing import Protocol

from ..common.traffic import OpenRequest
from .http.messages import RelayError
from .settings import RelaySettings

TICK = 0.05
RAMP = 10.0
"""Seconds after an outage for which release is paced."""
HOLD_FOR = 300.0
LOAD_MARGIN = 1.5
"""Without `relay.hold_for`, requests wait for `HOLD_FOR` plus this many times the load time."""


class Waiter(Protocol):
    hold_until: float | None
    """Set when it first waits, so that being held again does not start the limit anew."""

    @property
    def size(self) -> int: ...
    @property
    def belongs_to_sender(self) -> bool:
        """Only the router or the watchdog that sent it may hold it or send it again."""

    def describe(self) -> OpenRequest | None:
        """The request as evidence for health, or None if it is not at the engine now."""

    def admit(self) -> None: ...
    def refuse(self, error: RelayError) -> None: ...


def unavailable(code: str, message: str) -> RelayError:
    return RelayError(503, code, message)


def out_of_service() -> RelayError:
    return unavailable("engine_unavailable", "The engine is out of service.")


def held_too_long() -> RelayError:
    return unavailable("hold_expired", "The engine did not take the request within relay.hold_for.")


class Gate:
    def __init__(self, settings: RelaySettings) -> None:
        self.settings = settings
        self.cap: int | None = None
        self.elsewhere = 0
        """Requests in other processes that count against the cap, after an upgrade."""
        self.engine_unavailable = False
        """The engine is wedged, down or restarting."""
        self.restart_coming = False
        """If the engine fails, it will be replaced."""
        self.has_fallback = False
        self.load_time = 0.0
        """Seconds that a new engine is known to need."""
        self.active: set[Waiter] = set()
        self.held: OrderedDict[Waiter, int] = OrderedDict()
        self._held_bytes = 0
        self._opened_at = -math.inf
        self._released = 0

    @property
    def holds(self) -> bool:
        """Whether requests wait for an engine that has failed."""
        wanted = self.settings.hold_requests
        return (self.restart_coming or self.has_fallback) if wanted is None else wanted

    @property
    def hold_for(self) -> float:
        wanted = self.settings.hold_for
        return HOLD_FOR + LOAD_MARGIN * self.load_time if wanted is None else wanted

    @property
    def closed(self) -> bool:
        """Whether requests are kept from the engine, to be held or else refused."""
        decided = self.settings.hold_requests is not None
        return self.engine_unavailable and (decided or self.holds)

    def set_engine(self, *, unavailable: bool, restart_coming: bool, now: float) -> None:
        was_closed = self.closed
        self.engine_unavailable, self.restart_coming = unavailable, restart_coming
        if was_closed and not self.closed:
            self._opened_at, self._released = now, 0

    def enter(self, waiter: Waiter, now: float) -> None:
        if not (self.closed or self.held or self._full()):
            self.active.add(waiter)
            waiter.admit()
        elif error := self._cannot_hold(waiter):
            waiter.refuse(error)
        else:
            if waiter.hold_until is None:
                waiter.hold_until = now + self.hold_for
            self.held[waiter] = waiter.size
            self._held_bytes += waiter.size

    def leave(self, waiter: Waiter) -> None:
        self.active.discard(waiter)
        self._held_bytes -= self.held.pop(waiter, 0)

    def expire(self, now: float) -> None:
        for waiter in [w for w in self.held if w.hold_until is not None and w.hold_until <= now]:
            self.leave(waiter)
            waiter.refuse(held_too_long())

    def release(self, now: float) -> None:
        allowance = self._allowance(now)
        while self.held and not self.closed and not self._full() and self._released < allowance:
            waiter = next(iter(self.held))
            self.leave(waiter)
            self.active.add(waiter)
            self._released += 1
            waiter.admit()

    def _allowance(self, now: float) -> float:
        """How many requests may have been released by now. The rate doubles every second."""
        elapsed = now - self._opened_at
        return math.inf if elapsed >= RAMP else self.settings.release_rate * (2**elapsed - 1)

    def _full(self) -> bool:
        return self.cap is not None and len(self.active) + self.elsewhere >= self.cap

    def _cannot_hold(self, waiter: Waiter) -> RelayError | None:
        if self.closed and (not self.holds or waiter.belongs_to_sender):
            return out_of_service()
        if len(self.held) >= self.settings.hold_count:
            return unavailable("hold_full", "Too many requests wait (relay.hold_count).")
        if self._held_bytes + waiter.size > self.settings.hold_bytes:
            return unavailable("hold_full", "Too many request bytes wait (relay.hold_bytes).")
        return None
