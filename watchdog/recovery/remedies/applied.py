"""A remedy that has been applied: what is known of it, and the sentences that say so. No I/O."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...common.durations import describe_duration
from ...common.rate import Rate
from ..settings import Remedy
from .check import RemedyFinding, RemedyOutcome, ResponseCounts

_NAMES = {
    Remedy.FLUSH_CACHE: "flush of the cache",
    Remedy.BYPASS_CACHE: "bypass of the cache",
    Remedy.CAP_CONCURRENCY: "cap on concurrency",
    Remedy.RESTART: "restart",
}
_VERDICTS = {
    RemedyOutcome.CHECKING: "The {} is being checked",
    RemedyOutcome.HELPED: "The {} helped",
    RemedyOutcome.PARTLY: "The {} helped in part",
    RemedyOutcome.NOT_HELPED: "The {} did not help",
    RemedyOutcome.UNKNOWN: "Whether the {} helped is not known",
}
_NOTHING_YET = RemedyFinding(RemedyOutcome.CHECKING, "nothing is known yet")
LASTING = (Remedy.BYPASS_CACHE, Remedy.CAP_CONCURRENCY)
BY_HAND_FOR = 3600.0


class Order(NamedTuple):
    """What an operator has asked of a remedy."""

    lasts: float
    limit: int | None = None


@dataclass(slots=True)
class AppliedRemedy:
    remedy: Remedy
    at: float
    """Evidence counts from this reading of `time.monotonic`."""
    until: float | None = None
    """Set while it is in force."""
    limit: int | None = None
    """That of a cap."""
    responses_before: Rate = field(default_factory=Rate)
    reads_before: Rate = field(default_factory=Rate)
    finding: RemedyFinding = _NOTHING_YET
    seen: ResponseCounts = field(default_factory=ResponseCounts)
    unsalted_before: int = 0
    for_corruption: bool = False
    """The probes have seen a fault since it was applied, so they judge it."""
    settled_at: float | None = None
    """Set once its finding is final."""
    by_hand: bool = False
    """An operator applied it, so only its time or the operator lifts it."""
    problem: str = ""
    """Why it could not be applied."""

    @property
    def holds(self) -> bool:
        """Whether the next remedy should wait, because this one works or may yet be seen to."""
        lifted = self.remedy in LASTING and self.until is None
        return not lifted and self.finding.outcome not in (
            RemedyOutcome.NOT_HELPED,
            RemedyOutcome.UNKNOWN,
        )

    @property
    def verdict(self) -> str:
        outcome, evidence = self.finding
        return f"{_VERDICTS[outcome].format(_NAMES[self.remedy])}: {evidence}."

    def effect(self, now: float, *, troubled: bool) -> str:
        """What it does to production now, and until when. Empty if it is not in force."""
        if self.until is None:
            return ""
        left = describe_duration(max(self.until - now, 0.0))
        if self.remedy is Remedy.BYPASS_CACHE:
            return (
                f"Requests are salted to bypass the cache, which slows prefill, for up to {left}."
            )
        until = (
            f"until {left} after the incident ends"
            if troubled and not self.by_hand
            else f"for another {left}"
        )
        return f"Production is capped at {self.limit} concurrent requests {until}."
