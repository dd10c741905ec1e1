"""Tells a router's own fault from one of the engines behind it. No I/O and no clock.

In each rule, `due` is the time since which a request has waited at the router without progress.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ....engine.roles import Role
from ..assessment import Assessment, HealthReason, RankAssessment, State
from ..facts import NEVER, Facts
from ..settings import HealthSettings
from .busy_reasons import BusyReason, Stall
from .rank_view import RankView

_NO_ANSWER = "A canary through the router does not return."


def lost_roles(engines: Iterable[tuple[Role, bool]]) -> frozenset[Role]:
    """The roles whose loss stops the service, given each engine's role and whether it serves.

    A prefill/decode pair needs one engine of each role. Of regular replicas, any one will do.
    """
    serving: dict[Role, bool] = {}
    for role, serves in engines:
        serving[role] = serving.get(role, False) or serves
    paired = [serves for role, serves in serving.items() if role.is_disaggregated]
    if serving.get(Role.REGULAR) or (paired and all(paired)):
        return frozenset()
    return frozenset(role for role, serves in serving.items() if not serves)


def _lost_among(peers: Mapping[str, Assessment]) -> frozenset[Role]:
    return lost_roles((peer.role, peer.serves) for peer in peers.values())


def can_serve(peers: Mapping[str, Assessment]) -> bool:
    return not _lost_among(peers)


def name_stall(view: RankView) -> Stall:
    peers = view.facts.peers
    if not can_serve(peers) and (blamed := blame_peers(view)):
        return blamed
    return Stall(HealthReason.NO_PROGRESS, _NO_ANSWER, restartable=False)


def blame_peers(view: RankView) -> Stall | None:
    """A peer that only waits for another is not blamed, or two could wait for each other."""
    failed = [f"{name} is {peer.state}" for name, peer in view.facts.peers.items() if peer.at_fault]
    if not failed:
        return None
    summary = f"No token comes, and {' and '.join(failed[:8])}."
    return Stall(HealthReason.PEER_STUCK, summary, restartable=False)


def unattended_outage(facts: Facts, settings: HealthSettings, now: float) -> Assessment | None:
    """A router pages for a needed engine whose own watchdog cannot, once nothing gets through.

    Before anything ever has, its engines may only be loading.
    """
    if facts.role is not Role.ROUTER:
        return None
    lost = _lost_among(facts.peers)
    needed = {name: peer for name, peer in facts.peers.items() if peer.role in lost}
    if not needed or not all(peer.unattended for peer in needed.values()):
        return None
    served_at = max(facts.answered_at, facts.output_at)
    out_for = min(peer.stalled_for for peer in needed.values())
    lasted = min(out_for, facts.age(max(served_at, facts.launched_at), now))
    if lasted < (settings.wedged_after if served_at > NEVER else settings.startup_limit):
        return None
    causes = [f"{name} is {peer.state}: {peer.summary}" for name, peer in needed.items()]
    summary = f"No token comes, and {' '.join(causes[:4])}"
    reason = HealthReason.ENGINES_GONE
    return Assessment(State.WEDGED, reason, summary, stalled_for=lasted, restartable=False)


def by_engines(view: RankView, due: float) -> BusyReason | None:
    """What the engines behind a router do that explains its silence, for the longest time."""
    facts, settings = view.facts, view.settings
    if facts.role is not Role.ROUTER or (facts.is_silent and view.is_overdue(facts.failing_since)):
        return None
    serves, trust = can_serve(facts.peers), settings.busy_limits.router_trust
    found = []
    for name, peer in facts.peers.items():
        if peer.state in (State.STARTING, State.BUSY):
            # Each of these states has its own limit, after which that engine is paged.
            found.append((view.now, f"It waits for {name}, which is {peer.state}."))
        elif serves and not peer.ready:
            # A wedged engine can swallow requests for as long as it lives. One that is down
            # gets none once the router has noticed.
            until = view.now if peer.state is State.WEDGED else due + trust
            found.append((until, f"Requests may go to {name}, which is {peer.state}."))
    if serves and view.rank.answered_at < facts.peers_out_at:
        summary = "Its engines serve again, and it does not send them requests yet."
        found.append((facts.peers_out_at + trust, summary))
    if not found:
        return None
    until, summary = max(found)
    return BusyReason(HealthReason.WAITING_FOR_PEER, summary, until)


def require_evidence(view: RankView, due: float, found: RankAssessment) -> RankAssessment:
    """A silent router stays `suspect` until its engines have shown that the fault is not theirs."""
    facts, settings = view.facts, view.settings
    engines = [peer for peer in facts.peers.values() if peer.ready]
    unexplained = found.state is State.WEDGED and found.reason is HealthReason.NO_PROGRESS
    if facts.role is not Role.ROUTER or not facts.peers or not unexplained:
        return found
    if not can_serve(facts.peers):
        return replace(found, state=State.SUSPECT)
    # What waited at an engine that has just come out of a stall needs a moment to get through.
    since = max(due, facts.peer_suspect_at + settings.suspect_time)
    if engines and all(engine.answered_at > since for engine in engines):
        alone = "Each engine answers alone, so suspect the KV transfer or the router."
        if facts.has_unwatched_peers:
            alone = "The engines that are watched answer alone, so suspect one of the others."
        return replace(found, summary=f"{found.summary} {alone}")
    # Engines that refuse their canaries can never show it, and the fault must still be paged.
    undecided = any(engine.state is State.SUSPECT for engine in engines)
    if found.stalled_for >= settings.limit(None) and not undecided:
        unknown = "No engine behind it shows a fault, but not all have answered a canary."
        return replace(found, summary=f"{found.summary} {unknown}")
    return replace(found, state=State.SUSPECT)
