"""Judges whether a remedy has helped, from the probes and from clients' responses. No I/O."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ...checks.cache.reads import ReadCounts
from ...common.statistics import exceeds, fisher_p_value

_WRONG_READS = 2
"""One wrong read may have been under way when the remedy was applied."""
_SOUND_UNCACHED_READS = 5
_SMALL_SHARE = 0.05
_FEWEST_RESPONSES, _FEWEST_BAD, _CONFIDENCE = 30, 5, 0.99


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


class JudgedResponse(NamedTuple):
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

    total: int = 0
    bad: int = 0
    with_tools: int = 0
    bad_with_tools: int = 0
    cached: int = 0
    uncached: int = 0
    salt_dropped: int = 0
    unsalted: int = 0
    """Requests to which a bypass could give no salt."""

    @property
    def escaped(self) -> int:
        """At least this many were not covered by a bypass."""
        return max(self.cached, self.salt_dropped, self.unsalted)

    def add(self, response: JudgedResponse) -> None:
        self.total += 1
        self.bad += response.bad
        self.with_tools += response.has_tools
        self.bad_with_tools += response.bad and response.has_tools
        self.cached += response.cached is True
        self.uncached += response.cached is False
        self.salt_dropped += response.salt_dropped and response.cached is not False


def by_probes(reads: ReadCounts, *, corrupt: bool, overdue: bool) -> RemedyFinding:
    """For a remedy that should make every read sound. Only the probes know when a fault is gone."""
    evidence = f"since then, {reads.describe()}"
    if not reads.total:
        return _undecided("no probe has been answered since", overdue or not corrupt)
    if not corrupt:
        return RemedyFinding(
            RemedyOutcome.HELPED, f"the probes no longer find the fault; {evidence}"
        )
    wrong = reads.cached_wrong + reads.uncached_wrong
    if wrong >= _WRONG_READS:
        return RemedyFinding(RemedyOutcome.NOT_HELPED, evidence)
    return _undecided(evidence, overdue and not reads.cached + reads.uncached)


def by_uncached_probes(reads: ReadCounts, *, overdue: bool) -> RemedyFinding:
    """For a bypass, which leaves the cache as faulty as it was."""
    evidence = f"since then, {reads.uncached_wrong} of {reads.uncached} uncached reads were wrong"
    if reads.cached:
        evidence += f", against {reads.cached_wrong} of {reads.cached} that used the cache"
    if reads.uncached_wrong >= max(_WRONG_READS, _SMALL_SHARE * reads.uncached):
        return RemedyFinding(RemedyOutcome.NOT_HELPED, evidence)
    chance = fisher_p_value(reads.cached_wrong, reads.cached, reads.uncached_wrong, reads.uncached)
    better = not reads.uncached_wrong or chance < 1 - _CONFIDENCE
    if better and reads.uncached >= _SOUND_UNCACHED_READS:
        return RemedyFinding(RemedyOutcome.HELPED, evidence)
    return _undecided(evidence, overdue)


def by_responses(
    seen: ResponseCounts, threshold: float, *, spiking: bool, overdue: bool
) -> RemedyFinding:
    """For a leak spike, which stays open for as long as its window holds earlier responses."""
    if not seen.total:
        return _undecided("no response has been judged since", overdue or not spiking)
    evidence = f"since then, {seen.bad} of {seen.total} responses were bad"
    with_tools = (
        f"since then, {seen.bad_with_tools} of {seen.with_tools} responses to requests with tools "
        "were bad"
    )
    groups = (seen.bad, seen.total, evidence), (seen.bad_with_tools, seen.with_tools, with_tools)
    for bad, total, figures in groups:
        if bad >= _FEWEST_BAD and exceeds(bad, total, threshold, _CONFIDENCE):
            return RemedyFinding(RemedyOutcome.NOT_HELPED, figures)
    if any(bad > threshold * total for bad, total, _ in groups):
        return _undecided(evidence, overdue or not spiking)
    if seen.total >= _FEWEST_RESPONSES:
        return RemedyFinding(RemedyOutcome.HELPED, evidence)
    return _undecided(evidence, not spiking)


def following(before: RemedyOutcome, finding: RemedyFinding) -> RemedyFinding:
    """Once a remedy has helped, only evidence against it ends that, and not mere doubt."""
    in_doubt = finding.outcome in (RemedyOutcome.CHECKING, RemedyOutcome.UNKNOWN)
    helped = before in (RemedyOutcome.HELPED, RemedyOutcome.PARTLY)
    return finding._replace(outcome=RemedyOutcome.HELPED) if helped and in_doubt else finding


def with_reach(finding: RemedyFinding, seen: ResponseCounts) -> RemedyFinding:
    """Correct the finding on a bypass by whether clients' requests really avoid the cache."""
    escapes = []
    if seen.cached:
        escapes.append(f"{seen.cached} of {seen.total} responses still had cached tokens")
    if seen.salt_dropped:
        escapes.append(
            f"the router dropped the salt of {seen.salt_dropped} (its engines need relays)"
        )
    if seen.unsalted:
        escapes.append(f"{seen.unsalted} of the requests could not take a salt")
    if not escapes:
        reach = f"the engine confirms the bypass for {seen.uncached} of {seen.total} responses"
        if not seen.total:
            reach = "no client's response has confirmed the bypass yet"
        elif not seen.uncached:
            reach = "no response confirms the bypass, which takes --enable-cache-report"
        return RemedyFinding(finding.outcome, f"{finding.evidence}; {reach}")
    evidence = " and ".join(escapes)
    if seen.escaped >= max(_FEWEST_BAD, _SMALL_SHARE * seen.total):
        return RemedyFinding(RemedyOutcome.NOT_HELPED, evidence)
    outcome = RemedyOutcome.PARTLY if finding.outcome is RemedyOutcome.HELPED else finding.outcome
    return RemedyFinding(outcome, f"{finding.evidence}, but {evidence}")


def _undecided(evidence: str, out_of_time: bool) -> RemedyFinding:
    return RemedyFinding(RemedyOutcome.UNKNOWN if out_of_time else RemedyOutcome.CHECKING, evidence)
