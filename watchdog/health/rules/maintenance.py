"""Finds in the relay's traffic whether the engine is paused or is updating its weights."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...common.traffic import AdminCall
from ..assessment import HealthReason

_PAIRED_CALLS = (
    ("/pause_generation", "/continue_generation", HealthReason.PAUSED),
    ("/release_memory_occupation", "/resume_memory_occupation", HealthReason.PAUSED),
    ("/checkpoint/prepare", "/checkpoint/restore", HealthReason.PAUSED),
    ("/sleep", "/wake_up", HealthReason.PAUSED),
    ("/pause", "/resume", HealthReason.PAUSED),
    ("/begin_weight_update", "/end_weight_update", HealthReason.WEIGHT_UPDATE),
    ("/start_weight_update", "/finish_weight_update", HealthReason.WEIGHT_UPDATE),
    ("/start_draft_weight_update", "/finish_weight_update", HealthReason.WEIGHT_UPDATE),
)
_UPDATES = (
    "/update_weights",
    "/init_weights",
    "/load_lora_adapter",
    "/send_weights",
    "/plugin_weight_update",
)
_EVERYTHING = frozenset({"weights", "kv_cache"})
"""What must be resumed after a call that names no tags, before a request is safe."""


class Maintenance(NamedTuple):
    reason: HealthReason
    since: float
    until: float | None
    """None while it lasts."""


def latest_maintenance(calls: Sequence[AdminCall], after: float) -> Maintenance | None:
    """The maintenance under way, or else the one that ended last. Refused calls are ignored."""
    made = [call for call in calls if call.sent_at >= after and (call.status or 200) < 400]
    made.sort(key=lambda call: call.sent_at)
    found = [
        Maintenance(HealthReason.WEIGHT_UPDATE, call.sent_at, call.ended_at)
        for call in made
        if call.path.startswith(_UPDATES)
    ]
    found += _paired(made)
    return max(found, key=lambda m: (m.until is None, m.until or m.since), default=None)


def latest_weight_update(calls: Sequence[AdminCall]) -> float | None:
    """When the last call that may have changed the model's weights was sent."""
    closers = [end for _, end, reason in _PAIRED_CALLS if reason is HealthReason.WEIGHT_UPDATE]
    sent = (call.sent_at for call in calls if call.path.startswith((*_UPDATES, *closers)))
    return max(sent, default=None)


def _paired(calls: Sequence[AdminCall]) -> Iterator[Maintenance]:
    """Memory is released and resumed by tag, so a pause lasts until the last tag is back."""
    for opening, closing, reason in _PAIRED_CALLS:
        away: frozenset[str] = frozenset()
        latest = None
        for call in calls:
            if call.path == opening:
                away |= call.tags or _EVERYTHING
                latest = Maintenance(reason, call.sent_at, None)
            elif call.path == closing and call.ended_at is not None and latest and away:
                away -= call.tags or away
                latest = latest if away else latest._replace(until=call.ended_at)
        if latest:
            yield latest
