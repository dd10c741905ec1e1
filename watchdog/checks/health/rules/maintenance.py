"""Finds whether the engine is paused or is updating its weights. No I/O and no clock.

Only what the engine has accepted counts, and only until it is seen to serve again.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....common import maintenance_routes as routes
from ....common.traffic import AdminCall
from ....engine.logs import LogEvent
from ..assessment import HealthReason
from ..facts import NEVER, Facts


class Maintenance(NamedTuple):
    reason: HealthReason
    since: float
    until: float | None
    """None while it lasts."""


def standing_calls(facts: Facts) -> list[AdminCall]:
    """The maintenance calls to this launch that may still be in effect, as no token followed."""
    return [call for call in facts.traffic.admin_calls if call.known_at >= facts.calls_count_from]


def logged_pause_at(facts: Facts) -> float | None:
    """When the engine's log showed a pause, unless a resume or a token has followed it."""
    paused_at = facts.log_events.get(LogEvent.PAUSED, NEVER)
    ended_at = max(facts.log_events.get(LogEvent.RESUMED, NEVER), facts.calls_count_from)
    return paused_at if paused_at > ended_at else None


def latest_maintenance(facts: Facts) -> Maintenance | None:
    """The maintenance under way, or else the one that ended last."""
    made = sorted((c for c in standing_calls(facts) if c.accepted), key=lambda call: call.known_at)
    found = [
        Maintenance(HealthReason.WEIGHT_UPDATE, call.sent_at, call.ended_at)
        for call in made
        if call.path in routes.UPDATES
    ]
    found += _paired(made, routes.PAUSES, HealthReason.PAUSED)
    found += _paired(made, routes.UPDATE_SESSIONS, HealthReason.WEIGHT_UPDATE)
    if (paused_at := logged_pause_at(facts)) is not None:
        found.append(Maintenance(HealthReason.PAUSED, paused_at, None))
    return max(found, key=_precedence, default=None)


def _precedence(found: Maintenance) -> tuple[bool, bool, float]:
    lasts = found.until is None
    return lasts, lasts and found.reason is HealthReason.PAUSED, found.until or -found.since


def lasting_maintenance(facts: Facts) -> Maintenance | None:
    found = latest_maintenance(facts)
    return found if found and found.until is None else None


def is_paused(facts: Facts) -> bool:
    found = lasting_maintenance(facts)
    return facts.says_paused or (found is not None and found.reason is HealthReason.PAUSED)


def awaited_since(facts: Facts) -> float | None:
    """When the oldest call was sent whose caller still waits, and that may keep the ranks busy."""
    slow = (*routes.UPDATES, *routes.RELEASES, *routes.UPDATE_SESSIONS)
    calls = standing_calls(facts)
    return min((c.sent_at for c in calls if c.ended_at is None and c.path in slow), default=None)


def may_have_released(facts: Facts) -> bool:
    """Whether a release has had no answer, and no later call has said that the memory is back."""
    calls = standing_calls(facts)
    resumed = {c.path: c.sent_at for c in calls if c.accepted and not c.tags}
    return any(
        call.status is None and call.sent_at > resumed.get(routes.RELEASES[call.path], NEVER)
        for call in calls
        if call.path in routes.RELEASES
    )


def may_hold_back_requests(facts: Facts) -> bool:
    """Whether an unanswered weight update may hold new requests, which no queue gauge shows."""
    return any(
        call.status is None and call.sent_at > facts.answered_at
        for call in facts.traffic.admin_calls
        if call.path in (*routes.UPDATES, *routes.UPDATE_SESSIONS)
    )


def latest_weight_update(calls: Sequence[AdminCall]) -> float | None:
    """When the engine last accepted a call that may have changed the model's weights."""
    changing = (*routes.UPDATES, *routes.UPDATE_SESSIONS.values())
    return max((c.known_at for c in calls if c.accepted and c.path in changing), default=None)


def _paired(
    calls: Sequence[AdminCall], pairs: dict[str, str], reason: HealthReason
) -> Iterator[Maintenance]:
    """Memory is released and resumed by tag, so a pause lasts until the last tag is back."""
    for opening, closing in pairs.items():
        away: frozenset[str] = frozenset()
        latest = None
        for call in calls:
            if call.path == opening:
                away |= call.tags or routes.NEEDED_MEMORY
                latest = Maintenance(reason, call.sent_at, None)
            elif call.path == closing and latest and away:
                away -= call.tags or away
                latest = latest if away else latest._replace(until=call.ended_at)
        if latest:
            yield latest
