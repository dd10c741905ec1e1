"""What one watchdog process leaves the next about an engine. No I/O and no clock.

Every time is stored as an age, so no clock has to agree, and the time in which no watchdog ran
counts towards nothing.
"""

from collections.abc import Mapping

from msgspec import Struct

from ...common.traffic import AdminCall
from ...engine.loads import Load
from ...engine.processes import EngineProcess
from .assessment import HealthReason
from .facts import NEVER, Facts, StalledRank
from .rules.maintenance import logged_pause_at, standing_calls


class RememberedCall(Struct, frozen=True):
    path: str
    sent_ago: float
    known_ago: float
    status: int | None
    tags: frozenset[str]


class RememberedStall(Struct, frozen=True):
    reason: HealthReason
    stalled_for: float
    still_for: float


class Memory(Struct, frozen=True):
    """This shape is on disk, so a field is never renamed, and a new one has a default."""

    server: EngineProcess | None = None
    """Its HTTP server, if its processes could be seen."""
    heartbeats: dict[int, float] = {}
    decoded: dict[int, float] = {}
    calls: tuple[RememberedCall, ...] = ()
    pause_logged_ago: float | None = None
    stalls: dict[int, RememberedStall] = {}
    step_limit: float | None = None

    def calls_at(self, now: float) -> list[AdminCall]:
        """A call that was still open has lost its connection, and will get no answer."""
        return [
            AdminCall(each.path, now - each.sent_ago, now - each.known_ago, each.status, each.tags)
            for each in self.calls
        ]

    def failures_at(self, now: float) -> dict[int, StalledRank]:
        return {
            number: StalledRank(now, stall.reason, stall.stalled_for, stall.still_for)
            for number, stall in self.stalls.items()
        }

    def is_same_engine(self, loads: Mapping[int, Load]) -> bool | None:
        """For an engine whose processes cannot be seen. None if its statistics cannot tell.

        A counter that went back shows a new engine, and an unchanged heartbeat the same one.
        """
        for number, load in loads.items():
            if load.decoded is not None and load.decoded < self.decoded.get(number, 0):
                return False
        frozen = (load.heartbeat == self.heartbeats.get(n, NEVER) for n, load in loads.items())
        return any(frozen) or None


def memory_of(
    facts: Facts, server: EngineProcess | None, loads: Mapping[int, Load], now: float
) -> Memory:
    paused_at = logged_pause_at(facts)
    return Memory(
        server,
        {number: load.heartbeat for number, load in loads.items() if load.heartbeat},
        {number: load.decoded for number, load in loads.items() if load.decoded},
        tuple(
            RememberedCall(
                call.path, now - call.sent_at, now - call.known_at, call.status, call.tags
            )
            for call in standing_calls(facts)
        ),
        None if paused_at is None else now - paused_at,
        {
            number: RememberedStall(each.reason, each.stalled_for, each.still_for)
            for number, each in facts.failures.items()
        },
        facts.step_limit,
    )
