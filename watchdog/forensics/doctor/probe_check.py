"""Says whether known-answer probes reach an engine's cache. No I/O."""

from collections.abc import Mapping

from ...engine.topology import Topology
from .flag_checks import Check, Level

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
