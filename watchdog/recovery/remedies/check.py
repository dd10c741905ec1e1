"""Judges whether a remedy has helped, from the bad rate since it was applied. No I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from ...common.rate import Rate


class RemedyOutcome(StrEnum):
    CHECKING = "checking"
    HELPED = "helped"
    PARTLY = "partly_helped"
    """A bypass has helped, but a few of the clients' requests escape it."""
    NOT_HELPED = "not_helped"
    UNKNOWN = "unknown"


class RemedyFinding(NamedTuple):
    outcome: RemedyOutcome
    evidence: str
    """A clause without a full stop."""


class RemedyLimits(NamedTuple):
    tolerated: float
    """The highest bad share at which a remedy has helped."""
    min_total: float
    """It has helped only after this many cases."""
    min_bad: int
    """It has failed only after this many bad ones."""
    confidence: float | None = None

    def is_failed_by(self, rate: Rate) -> bool:
        is_sure = self.confidence is None or rate.exceeds(self.tolerated, self.confidence)
        return rate.bad >= self.min_bad and rate.share > self.tolerated and is_sure


# One wrong read may have been under way when the remedy was applied, so it takes two.
WHILE_CORRUPT = RemedyLimits(0.0, math.inf, 2)
"""No number of correct reads is enough, since only the probes know when a fault is gone."""
NO_LONGER_CORRUPT = RemedyLimits(1.0, 1, 2)
UNCACHED_READS = RemedyLimits(0.05, 5, 2)
"""For a bypass, which leaves the cache as faulty as it was."""
_ESCAPES = RemedyLimits(0.05, 0, 5)


def response_limits(threshold: float) -> RemedyLimits:
    return RemedyLimits(threshold, 30, 5, 0.99)


class JudgedResponse(Struct, frozen=True, gc=False):
    sent_at: float
    """When its request went to the engine."""
    bad: bool
    has_tools: bool = False
    cached: bool | None = None
    """Whether it read from the prefix cache. None if the engine does not say."""
    salt_dropped: bool = False
    """A router drops the salt of such a request, and no relay behind it puts it back."""


@dataclass(slots=True)
class ResponseCounts:
    """Counts the responses to requests that were sent since a remedy was applied."""

    all: Rate = field(default_factory=Rate)
    with_tools: Rate = field(default_factory=Rate)
    uncached: int = 0
    cached: int = 0
    """Those that used the cache, or whose salt a router dropped where the engine does not say."""
    unsalted: int = 0
    """Requests to which a bypass could give no salt. They may be among `cached`."""

    @property
    def escaped(self) -> int:
        return max(self.cached, self.unsalted)

    def add(self, response: JudgedResponse) -> None:
        self.all += Rate(response.bad, 1)
        if response.has_tools:
            self.with_tools += Rate(response.bad, 1)
        self.uncached += response.cached is False
        self.cached += response.salt_dropped if response.cached is None else response.cached


class Measured(NamedTuple):
    after: Rate
    words: str
    """They follow the counts, as in "responses were bad"."""
    before: Rate = Rate()

    def __str__(self) -> str:
        after, before = self.after, self.before
        against = f", against {before.bad} of {before.total} before" if before.total else ""
        return f"since then, {after.bad} of {after.total} {self.words}{against}"


def judge(
    groups: Sequence[Measured], limits: RemedyLimits, *, overdue: bool, ended: bool
) -> RemedyFinding:
    """The first group is the whole, and the others are parts of it that must be clean too.

    `overdue` says that the next remedy is due, and `ended` that the trouble is over.
    """
    for group in groups:
        if limits.is_failed_by(group.after):
            return RemedyFinding(RemedyOutcome.NOT_HELPED, str(group))
    total = groups[0].after.total
    is_clean = total > 0 and all(group.after.share <= limits.tolerated for group in groups)
    if is_clean and total >= limits.min_total:
        outcome = RemedyOutcome.HELPED
    elif ended or (overdue and not is_clean):
        outcome = RemedyOutcome.UNKNOWN
    else:
        outcome = RemedyOutcome.CHECKING
    return RemedyFinding(outcome, str(groups[0]) if total else "nothing has been measured since")


def with_escapes(finding: RemedyFinding, seen: ResponseCounts) -> RemedyFinding:
    """Correct the finding on a bypass by whether clients' requests really avoid the cache."""
    escapes = Rate(seen.escaped, max(seen.escaped, seen.all.total))
    if escapes.bad:
        reach = f"{escapes.bad} of {escapes.total} requests could still use the cache"
    elif seen.uncached:
        reach = f"the engine confirms the bypass for {seen.uncached} of {escapes.total} responses"
    else:
        reach = "no response confirms the bypass yet, which takes --enable-cache-report"
    outcome = finding.outcome
    if _ESCAPES.is_failed_by(escapes):
        outcome = RemedyOutcome.NOT_HELPED
    elif escapes.bad and outcome is RemedyOutcome.HELPED:
        outcome = RemedyOutcome.PARTLY
    return RemedyFinding(outcome, f"{finding.evidence}; {reach}")
