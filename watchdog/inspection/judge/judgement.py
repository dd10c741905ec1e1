"""The result of judging one response."""

from enum import StrEnum

from msgspec import Struct

from ...wire.deltas import Usage
from ...wire.request import RequestFacts
from ..output import Output
from ..verdicts import Finding, Report, Verdict


class Skip(StrEnum):
    """Why a response has no verdict. A fault found before reading stopped still gives a verdict."""

    CUT_SHORT = "cut_short"
    """The client hung up, or the engine aborted or died, before the output ended."""
    ENGINE_ERROR = "engine_error"
    """The engine reported an error in a response with HTTP status 200."""
    UNREADABLE = "unreadable"
    """The response, or the request, is not in the route's format."""
    TOO_LARGE = "too_large"
    UNKNOWN_ENCODING = "unknown_encoding"


class JudgedChoice(Struct, frozen=True, gc=False):
    index: int
    output: Output
    """What the engine produced. The offsets of the findings point into it."""
    report: Report
    finish_reason: str | None = None
    """`stop`, `length`, `tool_calls`, or the engine's own word for anything else."""
    truncated: bool = False
    """Only the beginning of the output was kept. All of it was inspected."""
    has_other_output: bool = False
    """It has output that is not judged, such as a refusal."""
    hit_stop: bool = False
    """The engine says that a stop string ended it."""


class Judgement(Struct, frozen=True, gc=False):
    verdict: Verdict | None
    """The most severe verdict of any choice. None means not inspected, and `skipped` says why."""
    skipped: Skip | None = None
    choices: tuple[JudgedChoice, ...] = ()
    request: RequestFacts = RequestFacts()
    usage: Usage = Usage()
    streamed: bool = False

    @property
    def bad(self) -> bool:
        return self.verdict is not None and self.verdict is not Verdict.CLEAN

    @property
    def findings(self) -> list[Finding]:
        """The findings of all choices, the most severe first."""
        found = [finding for choice in self.choices for finding in choice.report.findings]
        return sorted(found, key=lambda finding: finding.verdict.rank)

    @property
    def repairable(self) -> bool:
        """Whether repair mode can make this response usable without a retry."""
        faulty = any(choice.report.faulty for choice in self.choices)
        return self.bad and faulty and not self.unusable

    @property
    def unusable(self) -> bool:
        """Whether only a second answer could give the client its turn."""
        return any(each.report.faulty and not each.report.repairable for each in self.choices)
