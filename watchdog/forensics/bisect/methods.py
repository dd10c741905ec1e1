"""The ways to reproduce a failure, and which of them suit an incident."""

from enum import StrEnum
from typing import NamedTuple

from ...store.records import IncidentKind


class Method(StrEnum):
    """The cheapest comes first. A mass cancel comes last, since it may leave the engine hung."""

    CAPTURE = "capture"
    PROBES = "probes"
    WORKLOAD = "workload"
    LOADED_PROBES = "loaded-probes"
    MASS_CANCEL = "mass-cancel"


class Traits(NamedTuple):
    title: str
    unit: str
    """What its trials are called."""
    most_trials: int
    judges_chat: bool = False


TRAITS = {
    Method.CAPTURE: Traits("the captured request", "requests", 600, judges_chat=True),
    Method.PROBES: Traits("known-answer probes", "reads", 300),
    Method.WORKLOAD: Traits("the built-in agent workload", "requests", 600, judges_chat=True),
    Method.LOADED_PROBES: Traits("known-answer probes under load", "reads", 300),
    Method.MASS_CANCEL: Traits("a mass cancel", "rounds", 30),
}


def methods_for(kind: IncidentKind | None, *, has_request: bool) -> tuple[Method, ...]:
    """What to try on the first launch, in order, until something fails."""
    if has_request and kind is not IncidentKind.CORRUPTION:
        return Method.CAPTURE, Method.PROBES, Method.WORKLOAD
    match kind:
        case IncidentKind.CORRUPTION:
            audited = Method.CAPTURE if has_request else Method.WORKLOAD
            return Method.PROBES, Method.LOADED_PROBES, audited
        case IncidentKind.LEAK_SPIKE:
            return Method.WORKLOAD, Method.PROBES, Method.LOADED_PROBES
        case IncidentKind.WEDGE | IncidentKind.DOWN | IncidentKind.GAVE_UP:
            return Method.MASS_CANCEL, Method.WORKLOAD
    return tuple(method for method in Method if method is not Method.CAPTURE)
