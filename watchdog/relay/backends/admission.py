"""Decides which generation requests go to the engine now, wait, or are turned away.

No I/O; the time is passed in.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Protocol

from ...common.traffic import OpenRequest
from ..http.messages import RelayError
from ..settings import RelaySettings
from .orders import RelayOrders
from .probation import Probation, RequestProgress, Trial, likeliest_first
from .suspects import EngineFailure, Suspect, Suspects

TICK = 0.05
RAMP = 10.0
"""Seconds after an outage for which release is paced."""
AT_ONCE = 16
"""Requests that are released in one turn of the event loop, for which open streams wait."""
HOLD_FOR = 300.0
LOAD_MARGIN = 1.5
"""Without `relay.hold_for`, requests wait for `HOLD_FOR` plus this many times the load time."""


class Waiter(Protocol):
    hold_until: float | None
    """Set when it first waits, so that being held again does not start the limit anew."""
    trial: Trial | None
    """Set when it is admitted as a suspect."""

    @property
    def fingerprint(self) -> str | None: ...

    @property
    def size(self) -> int: ...
    @property
    def belongs_to_sender(self) -> bool:
        """Only the router or the watchdog that sent it may hold it or send it again."""

    def describe(self) -> OpenRequest | None:
        """The request as evidence for health, or None if it is not at the engine now."""

    def progress(self) -> RequestProgress | None: ...
    def admit(self) -> None: ...
    def refuse(self, error: RelayError) -> None: ...


def unavailable(code: str, message: str) -> RelayError:
    return RelayError(503, code, message)


def out_of_service() -> RelayError:
    return unavailable("engine_unavailable", "The engine is out of service.")


def held_too_long() -> RelayError:
    return unavailable("hold_expired", "The engine did not take the request within relay.hold_for.")


def quarantined(fingerprint: str) -> RelayError:
    """The SDKs do not retry this status."""
    message = (
        f"This request was at the engine when it failed twice, so it is refused for now. "
        f"Its fingerprint is {fingerprint}."
    )
    return RelayError(422, "quarantined", message)


class Gate:
    def __init__(self, settings: RelaySettings) -> None:
        self.settings = settings
        self.probation = Probation(Suspects())
        self.elsewhere = 0
        """Requests in the other process that count against the cap, after an upgrade."""
        self.engine_unavailable = False
        """The engine is wedged, down or restarting."""
        self.has_fallback = False
        self.active: set[Waiter] = set()
        self.held: OrderedDict[Waiter, int] = OrderedDict()
        self._orders = RelayOrders()
        self._held_bytes = 0
        self._on_trial: Waiter | None = None
        self._opened_at = -math.inf
        self._released = 0

    @property
    def cap(self) -> int | None:
        return self._orders.cap

    @property
    def holds(self) -> bool:
        """Whether requests wait for an engine that has failed."""
        wanted, orders = self.settings.hold_requests, self._orders
        usual = orders.restart_coming or orders.held or self.has_fallback
        return usual if wanted is None else wanted

    @property
    def hold_for(self) -> float:
        wanted = self.settings.hold_for
        return HOLD_FOR + LOAD_MARGIN * self._orders.load_time if wanted is None else wanted

    @property
    def closed(self) -> bool:
        """Whether requests are kept from the engine, to be held or else refused."""
        decided = self.settings.hold_requests is not None
        return self.engine_unavailable and (decided or self.holds)

    def apply(self, orders: RelayOrders, now: float) -> None:
        was_closed, before, self._orders = self.closed, self._orders, orders
        self.engine_unavailable = orders.held or orders.wholly_failed
        if orders.held and not before.held:
            self._renew_holds(now)
        if was_closed and not self.closed:
            self._opened_at, self._released = now, 0

    def _renew_holds(self, now: float) -> None:
        """The default limit is for one restart, however long the wait for that has been."""
        if self.settings.hold_for is None:
            for waiter in (*self.held, *self.active):
                waiter.hold_until = waiter.hold_until and now + self.hold_for

    def note_failure(self, engine: str, failure: EngineFailure) -> None:
        """The engine has crashed or wedged."""
        for waiter in self.active:
            self._follow_trial(waiter)
        suspects = self.probation.suspects
        if suspect := self.probation.note_failure(failure):
            suspects.convict(suspect.request, failure.known_at)
        suspects.note_failure(engine, failure)
        self._renew_holds(failure.known_at)

    def enter(self, waiter: Waiter, now: float) -> None:
        if error := self._quarantine(waiter):
            waiter.refuse(error)
        elif not (self.closed or self._full() or self._must_queue(waiter, now)):
            self._admit(waiter, now)
        elif error := self._cannot_hold(waiter):
            waiter.refuse(error)
        else:
            if waiter.hold_until is None:
                waiter.hold_until = now + self.hold_for
            self.held[waiter] = waiter.size
            self._held_bytes += waiter.size

    def leave(self, waiter: Waiter) -> None:
        self.active.discard(waiter)
        if waiter is self._on_trial:
            self._on_trial = None
        self._held_bytes -= self.held.pop(waiter, 0)

    def expire(self, now: float) -> None:
        for waiter in list(self.held):
            late = waiter.hold_until is not None and waiter.hold_until <= now
            if error := self._quarantine(waiter) or (held_too_long() if late else None):
                self.leave(waiter)
                waiter.refuse(error)

    def release(self, now: float) -> None:
        allowance = min(self._allowance(now), self._released + AT_ONCE)
        for waiter in self._due(now):
            if self.closed or self._full() or self._released >= allowance:
                return
            self.leave(waiter)
            self._released += 1
            self._admit(waiter, now)

    def _due(self, now: float) -> Iterator[Waiter]:
        """The held requests that need not wait for a trial, in the order in which they go."""
        if self.closed:
            return
        if self._on_trial:
            self._follow_trial(self._on_trial)
        suspects = {waiter: found for waiter in self.held if (found := self._suspect(waiter))}
        for waiter in sorted(suspects, key=lambda waiter: likeliest_first(suspects[waiter])):
            if self.probation.is_busy(now):
                break
            if suspects[waiter].rests_until <= now:
                yield waiter
        for waiter in list(self.held):
            if self.probation.holds_others(now):
                break
            if waiter in self.held and not (waiter in suspects or self._quarantine(waiter)):
                yield waiter

    def _must_queue(self, waiter: Waiter, now: float) -> bool:
        # In a pair, each request has its other half at another engine, and so cannot wait its turn.
        if not self.probation.suspects.any or self._orders.half_of_a_pair:
            return bool(self.held)
        if self._suspect(waiter) or self.probation.holds_others(now):
            return True
        return any(not self._suspect(other) for other in self.held)

    def _admit(self, waiter: Waiter, now: float) -> None:
        suspect = self._suspect(waiter)
        waiter.trial = self.probation.begin(suspect, now) if suspect else None
        if waiter.trial and waiter.trial.alone:
            self._on_trial = waiter
        self.active.add(waiter)
        waiter.admit()

    def _follow_trial(self, waiter: Waiter) -> None:
        if waiter.trial:
            self.probation.note(waiter.trial, waiter.progress())

    def _suspect(self, waiter: Waiter) -> Suspect | None:
        return self.probation.suspects.suspect(waiter.fingerprint)

    def _quarantine(self, waiter: Waiter) -> RelayError | None:
        culprit = self.probation.suspects.culprit(waiter.fingerprint)
        return quarantined(culprit.request.fingerprint) if culprit else None

    def _allowance(self, now: float) -> float:
        """How many requests may have been released by now. The rate doubles every second."""
        elapsed = now - self._opened_at
        return math.inf if elapsed >= RAMP else self.settings.release_rate * (2**elapsed - 1)

    def _full(self) -> bool:
        cap = self._orders.cap
        return cap is not None and len(self.active) + self.elsewhere >= cap

    def _cannot_hold(self, waiter: Waiter) -> RelayError | None:
        if self.closed and (not self.holds or waiter.belongs_to_sender):
            return out_of_service()
        if len(self.held) >= self.settings.hold_count:
            return unavailable("hold_full", "Too many requests wait (relay.hold_count).")
        if self._held_bytes + waiter.size > self.settings.hold_bytes:
            return unavailable("hold_full", "Too many request bytes wait (relay.hold_bytes).")
        return None
