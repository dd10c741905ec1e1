"""Says whether probes and audits reach an engine's cache, and what they have found. No I/O."""

from collections.abc import Iterable, Mapping

from ...engine.roles import Role
from ...engine.topology import Topology
from ...store.records import Incident, IncidentKind
from .flag_checks import Check, Findings, Level

_NAME = "cache_probes"
_NOT_PROBED = "The cache is not probed, so fluent wrong answers would go unseen."

PROBES_OFF = Check(_NAME, Level.WARNING, _NOT_PROBED, "Set integrity.enabled to true.")


def check_probes(engine: str, why_not: Mapping[str, str | None], topology: Topology) -> Check:
    """Probes may also go to a router before the engine, or to each engine behind a router."""
    ways = [[engine], topology.behind(engine), *([each] for each in topology.routers_of(engine))]
    if any(way and not any(why_not[name] for name in way) for way in ways):
        return Check(_NAME, Level.OK, "The cache is probed with known answers.")
    fix = "Remove that cause if you can; `status` then counts the probes."
    return Check(_NAME, Level.WARNING, f"{_NOT_PROBED} {why_not[engine]}", fix)


def check_audits(engine: str, why_not: Mapping[str, str | None], topology: Topology) -> list[Check]:
    """A router's turns are audited by itself, or by an engine behind it."""
    names = (engine, *topology.behind(engine))
    caching = [name for name in names if topology.engines[name].role is not Role.DECODE]
    reasons = filter(None, map(why_not.get, caching or names))
    if why := next(reasons, None):
        summary = (
            f"Real turns are not audited, so a fault that needs a long prompt may go unseen. {why}"
        )
        return [Check("audits", Level.WARNING, summary, "Remove that cause if you can.")]
    return []


def corruptions(open_incidents: Iterable[Incident]) -> Findings:
    found: Findings = []
    for each in open_incidents:
        if each.kind is IncidentKind.CORRUPTION:
            summary = f"Clients may be getting wrong answers now. {each.summary}"
            fix = f"`sglang-watchdog report {each.id}` says how to stop the damage."
            found.append((each.engine, Check("corruption", Level.ERROR, summary, fix)))
    return found
