"""Judges the KV transfer between a prefill and a decode server. No I/O and no clock.

Their canaries skip the transfer, so only their queues show that it has stalled.
"""

from ..assessment import FAILED_STATES, Assessment, HealthReason, RankAssessment, State
from .rank_view import RankView

_ENGINE_TIME_OUT = 330.0
"""SGLang drops a request whose other half never came after 300 s, and this is a little longer."""
_GROWTHS_OF_A_STALL = 2
_WAITS_ITSELF = (
    HealthReason.WAITING_FOR_PEER,
    HealthReason.TRANSFER_STALLED,
    HealthReason.PEER_STUCK,
)


def is_occupied(peer: Assessment) -> bool:
    """Whether the peer has something else to do, or may have, before it can transfer."""
    busy = peer.state in (State.BUSY, State.SUSPECT, State.STARTING)
    return (busy or peer.reason is HealthReason.PROGRESS) and peer.reason not in _WAITS_ITSELF


def judge_transfer(view: RankView, due: float | None) -> RankAssessment | None:
    rank, facts, settings = view.rank, view.facts, view.settings
    answers = due is None or not view.is_overdue(due)
    if rank.transferring_since is None or rank.running or not (answers or view.heartbeat_is_fresh):
        return None
    since = max(rank.transferring_since, facts.output_at, rank.decode_at)
    if not view.is_overdue(since) or view.has_faulty_process:
        return None
    summary = f"{rank.transferring} requests wait for KV transfer, and none gets through."
    failed = [
        name
        for name, peer in facts.peers.items()
        if peer.state in FAILED_STATES and peer.reason not in _WAITS_ITSELF
    ]
    limit = settings.limit(settings.busy_limits.transfer)
    # A few requests may only have lost their other half. A stall also stops those that come later.
    may_be_orphans = answers and not failed and rank.transfer_growths < _GROWTHS_OF_A_STALL
    if may_be_orphans and settings.busy_limits.transfer is None:
        limit = max(limit, _ENGINE_TIME_OUT)
    stalled = view.age(max(since, facts.peer_occupied_at)) - limit
    if stalled < 0 or any(map(is_occupied, facts.peers.values())):
        return RankAssessment(view.number, State.BUSY, HealthReason.WAITING_FOR_PEER, summary)
    if failed:
        summary = f"{summary} The fault is in {', '.join(failed)}."
    reason = HealthReason.PEER_STUCK if failed else HealthReason.TRANSFER_STALLED
    # A peer that is not watched may be the one at fault, or only busy, so nothing is restarted.
    restartable = bool(facts.peers) and not failed
    return RankAssessment(view.number, State.WEDGED, reason, summary, False, stalled, restartable)
