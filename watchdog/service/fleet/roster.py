"""The engines behind a router, from its list and from their own watchdogs. No I/O and no clock."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from ...checks.health.assessment import Assessment, HealthReason, State
from ...checks.health.routed_service import RoutedEngine
from ...engine.roles import Role
from .messages import EngineReport

MAX_MEMBERS = 1024
PATIENCE = 3.0
"""A watchdog's last report stands for this long once it cannot be reached."""
_GONE_AFTER = 20.0
"""After this much silence its host is taken for dead, which closes no connection."""
_REPLACED_AFTER = 60.0
"""A router may list a dead pod for ever. After this, another of its role has taken its place, and
it no longer explains a stall or keeps probes waiting."""
_ROUTING_TAKES = 2.0
_ROUTER_NOTICES = 200.0
"""At its defaults, the router sends requests to a dead engine for three checks, a minute apart."""
_MAX_PEERS, _MAX_CARRIED = 16, 8
NOT_ASKED = "has not been asked yet"


@dataclass(slots=True, eq=False)
class Member:
    url: str
    role: Role
    """As the router lists it."""
    name: str
    report: EngineReport | None = None
    """None if it has no watchdog that this one can read, for the reason in `problem`."""
    problem: str = NOT_ASKED
    failing_since: float | None = None
    refuses: bool = False
    """It takes no connection. A watchdog does that as it stops, while its open requests go on."""
    unlisted_at: float | None = None
    """Since when the router has not listed it, although it was ready."""
    was_needed: bool = False
    """It could not be reached while no other of its role served, for which the router pages."""

    def note_failure(self, cause: str, now: float, *, refuses: bool) -> None:
        """Patience counts from the first failure's end, since a time-out may be the asker's own."""
        self.problem, self.refuses = f"cannot be reached ({cause})", refuses
        self.failing_since = self.failing_since or now

    def failing_for(self, now: float) -> float:
        return 0.0 if self.failing_since is None else now - self.failing_since

    def silent_for(self, now: float) -> float:
        return 0.0 if self.refuses else self.failing_for(now)

    def is_unreachable(self, now: float) -> bool:
        return self.failing_for(now) >= PATIENCE


class Behind(NamedTuple):
    """What follows from the roster at one moment."""

    engines: tuple[EngineReport, ...] = ()
    typical: tuple[EngineReport, ...] = ()
    """The newest of each role, model and version, for what is asked at each response."""
    peers: Mapping[Role, tuple[EngineReport, ...]] = {}
    """What an engine of each role is told of the other half of its pair."""
    unwatched: tuple[Member, ...] = ()
    assumed: bool = False
    """The router may serve although these engines seem to be out."""
    lost_before: float | None = None
    """A request that the router got before this time is at none of the engines that answer."""
    gone: tuple[Member, ...] = ()
    """Those that cannot be reached, and that nobody has paged for, while others serve."""
    audit_themselves: bool = False
    """Each engine's own watchdog reads its answers, as it does unless that is half of a pair."""
    sole_prefill: str | None = None


@dataclass(slots=True)
class Roster:
    members: dict[str, Member] = field(default_factory=dict)
    """By their URLs."""
    listed_at: float | None = None
    """When the router first gave a list."""
    _silent: dict[Role, float] = field(default_factory=dict)
    """When the last engine of each role fell silent that the router has dropped since."""

    def take_list(self, listed: Mapping[str, Role], served_at: float, now: float) -> None:
        """`served_at` is when the last canary was sent that passed through the router.

        The last engines of a role are kept while they are missed. They may be restarting, and if
        they are gone, the page must name them.
        """
        self.listed_at = now if self.listed_at is None else self.listed_at
        roles = set(listed.values())
        for url, member in list(self.members.items()):
            if listed.get(url) is member.role:
                member.unlisted_at = None
                continue
            member.unlisted_at = member.unlisted_at or now
            is_missed = member.role not in roles and served_at <= member.unlisted_at
            if url in listed or not (is_missed and member.report):
                del self.members[url]
                if member.report and member.failing_since and not member.refuses:
                    self._silent[member.role] = member.failing_since
        for url, role in listed.items():
            if url not in self.members and len(self.members) < MAX_MEMBERS:
                self.members[url] = Member(url, role, _address(url))

    def heard(self, member: Member, report: EngineReport, now: float) -> None:
        before = member.report
        if member.name != report.name:
            taken = any(each.name == report.name for each in self.members.values())
            member.name = f"{report.name}@{_address(member.url)}" if taken else report.name
        description = report.description or (before and before.description)
        # Until its engine has answered, a watchdog may not know the role that the router does.
        assessment = replace(report.assessment, role=member.role)
        routed = replace(report.routed, role=member.role)
        member.report = structs.replace(
            report, name=member.name, description=description, assessment=assessment, routed=routed
        )
        member.problem, member.failing_since, member.was_needed = "", None, False
        if member.unlisted_at and not report.in_service:
            member.unlisted_at = now  # Some routers list only the engines that are ready.

    def to_carry(self) -> list[Member]:
        """For this watchdog's next process, which could not learn again of engines that are gone.

        One that serves stands for the others of its role.
        """
        known = [(each, each.report) for each in self.members.values() if each.report]
        out = [(e, report) for e, report in known if e.failing_since or not report.in_service]
        well = {e.role: (e, r) for e, r in known if r.in_service and not e.failing_since}
        return [
            replace(each, report=structs.replace(report, description=None))
            for each, report in (*out[:_MAX_CARRIED], *(well.values() if out else ()))
        ]

    @property
    def missing(self) -> Role | None:
        """A role without which the router cannot serve, and of which no engine is known."""
        roles = {each.role for each in self.members.values()}
        if roles in ({Role.PREFILL}, {Role.DECODE}):
            return Role.DECODE if Role.PREFILL in roles else Role.PREFILL
        return None if roles or self.listed_at is None else Role.REGULAR

    def behind(self, now: float) -> Behind:
        members = self.members.values()
        reached = {each.role for each in members if each.report and not each.failing_since}
        replaced = [
            each
            for each in members
            if each.role in reached and each.failing_for(now) >= _REPLACED_AFTER
        ]
        engines = [_as_known(e, e.report, now) for e in members if e.report and e not in replaced]
        if self.listed_at is not None and (role := self.missing):
            summary = "The router lists no such engine."
            engines.append(_out(f"the {role} role", role, summary, now - self.listed_at))
        blind = tuple(each for each in members if not each.report or each.is_unreachable(now))
        serving = {each.role for each in engines if each.routed.serves}
        for each in blind:
            is_new = each.failing_for(now) < _GONE_AFTER
            each.was_needed |= is_new and each.role not in serving
        prefills = [each.name for each in members if each.role is Role.PREFILL]
        return Behind(
            tuple(engines),
            _typical(engines),
            {role: self._peers_of(role, engines) for role in (Role.PREFILL, Role.DECODE)},
            blind,
            assumed=bool(blind) or len(engines) > len(members),
            lost_before=self._lost_before(now),
            gone=tuple(
                e for e in blind if e.report and not (e.was_needed or e.report.outage_is_paged)
            ),
            audit_themselves=bool(engines) and not blind and all(e.inspects for e in engines),
            sole_prefill=prefills[0] if len(prefills) == 1 else None,
        )

    def _lost_before(self, now: float) -> float | None:
        """A dead host closes no connection, and the router does not say who has a request.

        But the other engines say how old their oldest is. A prefill server's requests end early,
        so its siblings can show nothing.
        """
        is_paired = any(each.role is Role.DECODE for each in self.members.values())
        role = Role.DECODE if is_paired else Role.REGULAR
        members = [each for each in self.members.values() if each.role is role]
        dead = [e.failing_since or now for e in members if e.silent_for(now) >= _GONE_AFTER]
        dropped_at = self._silent.get(role, now)
        dead += [dropped_at] * (now - dropped_at >= _GONE_AFTER)
        reports = [each.report for each in members if each.silent_for(now) < _GONE_AFTER]
        if not (dead and reports and all(reports)) or self.listed_at is None:
            return None
        oldest = min(each.open_since for each in reports if each)
        return min(oldest - _ROUTING_TAKES, max(dead) + _ROUTER_NOTICES)

    def _peers_of(self, role: Role, engines: Iterable[EngineReport]) -> tuple[EngineReport, ...]:
        """The rules ask only whether any peer is in some state, so one of each will do."""
        other = Role.DECODE if role is Role.PREFILL else Role.PREFILL
        counts = Counter(each.role for each in self.members.values())
        is_one_pair = counts[role] == counts[other] == 1
        # A peer that is not watched may be at fault, so the others' health clears nobody.
        all_seen = all(each.report for each in self.members.values() if each.role is other)
        kinds = {
            (each.assessment.state, each.assessment.reason): each
            for each in engines
            if each.role is other and (all_seen or each.assessment.at_fault)
        }
        worst_first = sorted(kinds.values(), key=lambda each: not each.assessment.at_fault)
        return tuple(
            structs.replace(each, description=None, partner=each.partner if is_one_pair else None)
            for each in worst_first[:_MAX_PEERS]
        )


def _address(url: str) -> str:
    return url.partition("://")[2].rpartition("@")[2][:100]


def _as_known(member: Member, last: EngineReport, now: float) -> EngineReport:
    """The watchdog has the engine's port, so whoever cannot reach the one cannot reach the other.

    Whatever started it will probably do so again, so requests wait if they would have before.
    """
    if member.is_unreachable(now):
        lasted, summary = member.failing_for(now), f"Its watchdog {member.problem}."
    elif (lasted := now - (member.unlisted_at or now)) >= PATIENCE:
        summary = "The router no longer lists it."
    elif last.drained and last.assessment.ready:
        drained = replace(last.assessment, state=State.BUSY, summary="It is drained.")
        routed = replace(last.routed, serves=False, failed=True, restart_coming=False)
        return structs.replace(last, assessment=drained, routed=routed)
    else:
        return last
    found = _out(member.name, member.role, summary, lasted, is_paged=last.outage_is_paged)
    routed = replace(
        found.routed,
        gone=member.silent_for(now) >= _GONE_AFTER,
        restart_coming=last.routed.restart_coming,
        load_time=last.routed.load_time,
    )
    return structs.replace(found, routed=routed, description=last.description)


def _out(
    name: str, role: Role, summary: str, lasted: float, *, is_paged: bool = False
) -> EngineReport:
    assessment = Assessment(
        State.DOWN,
        HealthReason.UNREACHABLE,
        summary,
        stalled_for=lasted,
        restartable=False,
        role=role,
        unattended=not is_paged,
    )
    routed = RoutedEngine(role, serves=False, failed=True)
    return EngineReport(name=name, assessment=assessment, routed=routed)


def _typical(engines: Iterable[EngineReport]) -> tuple[EngineReport, ...]:
    described = [(each.description, each) for each in engines if each.description]
    described.sort(key=lambda pair: pair[0].served_at)
    newest = {(each.role, known.identity, known.version): each for known, each in described}
    return tuple(newest.values())
