"""Decides whether a router and the engines behind it can serve. No I/O; the time is passed in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...common.traffic import OpenRequest
from ...engine.roles import Role
from .facts import NEVER
from .rules.router import lost_roles

QUIET = 3.0
"""A request that has had no output for this many seconds is not known to be alive."""


@dataclass(frozen=True, slots=True)
class RoutedEngine:
    """One engine behind the router."""

    role: Role
    serves: bool = True
    failed: bool = False
    """It is wedged, down or restarting. One that loads for the first time has not failed."""
    waits_for_peer: bool = False
    """It has stopped only because another engine has."""
    gone: bool = False
    """The processes that last served have ended."""
    held: bool = False
    """Recovery keeps requests from it, to restart it or to flush its cache."""
    restart_coming: bool = False
    load_time: float = 0.0
    cap: int | None = None
    bypass: bool = False
    """These two are remedies, which apply at the relay that reads its responses."""


@dataclass(frozen=True, slots=True)
class RouterFacts:
    answered_at: float = NEVER
    """When the last canary that passed through it was sent."""
    takes_canaries: bool = True
    members_assumed: bool = False
    """It may have other members, or reach one that the watchdog cannot."""


@dataclass(frozen=True, slots=True)
class ServiceState:
    failed: bool = False
    held: bool = False
    """It still serves, but its open requests are left to finish, and new ones wait."""
    restart_coming: bool = False
    """Waiting brings it back if it has failed, or may do so if it were to fail now."""
    lost: frozenset[Role] = frozenset()
    gone: frozenset[Role] = frozenset()
    """The lost roles of which no old engine is left."""
    since: float = NEVER
    """When `lost` or `gone` last changed. Only a canary that was sent later says anything."""
    stale_before: float | None = None
    """Requests that were sent before this may be at an engine that is gone."""

    def worth_holding(self, *, failed: bool, restart_coming: bool) -> bool:
        """Whether waiting ends an outage. The arguments describe the router or engine itself."""
        if failed:
            return restart_coming and (self.restart_coming or not self.failed)
        return self.restart_coming or (restart_coming and not self.failed)


def judge_service(
    before: ServiceState, members: Sequence[RoutedEngine], router: RouterFacts, now: float
) -> ServiceState:
    lost = lost_roles((m.role, m.serves) for m in members) & {m.role for m in members if m.failed}
    gone = lost - {m.role for m in members if not m.gone}
    since = before.since if (lost, gone) == (before.lost, before.gone) else now
    stale_before = now if gone - before.gone else before.stale_before
    passed = router.answered_at > since
    if lost:
        # A canary that passes without any of the assumed members shows that they are not needed.
        failed = not (router.members_assumed and passed)
        coming = all(_comes_back(role, members) for role in lost)
        stale_before = stale_before if failed else None
    else:
        # A router goes on refusing requests until its own checks of a new engine have passed.
        failed = before.failed and router.takes_canaries and not passed
        coming = before.restart_coming if failed else any(m.restart_coming for m in members)
    closed = lost_roles((m.role, m.serves and not m.held) for m in members)
    held = any(m.held and m.serves and m.role in closed for m in members)
    return ServiceState(failed, held, coming, lost, gone, since, stale_before)


def _comes_back(role: Role, members: Sequence[RoutedEngine]) -> bool:
    """Whether a restart is coming for an engine of this role, or for the one that it waits for."""
    failed = [m for m in members if m.failed]
    any_coming = any(m.restart_coming and not m.waits_for_peer for m in failed)
    return any(
        m.restart_coming or (m.waits_for_peer and any_coming) for m in failed if m.role is role
    )


def take_stale(
    service: ServiceState, router: RouterFacts, requests: Sequence[OpenRequest], now: float
) -> tuple[ServiceState, float | None]:
    """The service from here on, and the time before which to abandon requests now, if any.

    A decode server finishes its streams without the prefill server, and so does an engine that
    the watchdog does not know. Where one may be left, the old requests must first fall silent.
    """
    if (cut := service.stale_before) is None:
        return service, None
    old = [request for request in requests if request.sent_at < cut]
    all_dead = bool(service.gone - {Role.PREFILL}) and not router.members_assumed
    heard_at = max([cut, *(request.last_output or NEVER for request in old)])
    if not all_dead and now - heard_at < QUIET:
        return service, None
    return replace(service, stale_before=None), cut if old or service.failed else None


def worth_waiting_for(
    role: Role,
    ready: Sequence[tuple[Role, bool]],
    requests: Sequence[OpenRequest],
    now: float,
) -> tuple[OpenRequest, ...]:
    """The router's requests that the restart of an engine of this role should let finish.

    `ready` has each member's role and readiness. With its partner in a pair out, this server
    looks well, but only a request whose tokens still come can finish.
    """
    if lost_roles(ready) <= {role}:
        return tuple(requests)
    return tuple(each for each in requests if now - (each.last_output or NEVER) < QUIET)
