"""Tells the engine's faults from what a request has brought on itself. No I/O.

Every finding is counted and kept. Only one that is certain, and that the request does not account
for, may page or set off a remedy.
"""

from ...wire.request import RequestFacts
from ..advice import FROM_THE_REQUEST
from ..verdicts import Cause, Finding, Verdict
from .judgement import JudgedChoice, Judgement

LOW_TOKEN_LIMIT = 1024
"""A correct list or repetition often outlasts a lower limit, and then looks like decay."""
HIGH_TEMPERATURE = 1.5
_LONG_LISTS = (Cause.LOOP, Cause.NEAR_LOOP, Cause.REPEATED_CALL, Cause.WORD_RUN)
_SALADS = (
    Cause.SCRIPT_SALAD, Cause.TOKEN_SALAD, Cause.MOJIBAKE, Cause.WORD_RUN, Cause.JUNK_FRAGMENT,
)  # fmt: skip


def engine_fault(judgement: Judgement) -> Finding | None:
    """The most severe finding that is the engine's fault."""
    faults = (
        finding
        for choice in judgement.choices
        for finding in choice.report.findings
        if not (finding.doubtful or _is_accounted_for(finding, choice, judgement.request))
    )
    return min(faults, key=lambda finding: finding.verdict.rank, default=None)


def _is_accounted_for(finding: Finding, choice: JudgedChoice, request: RequestFacts) -> bool:
    cause, sampling = finding.cause, request.sampling
    if cause in FROM_THE_REQUEST or sampling.get("ignore_eos"):
        return True
    if finding.verdict is Verdict.DEGENERATE:
        return (
            request.has_bias
            or (cause in _LONG_LISTS and 0 < request.token_limit < LOW_TOKEN_LIMIT)
            or (cause in _SALADS and sampling.get("temperature", 0) >= HIGH_TEMPERATURE)
            or (cause is Cause.WORD_RUN and _penalises_repeats(sampling))
        )
    if cause is Cause.STRAY_TOKEN:
        return not sampling.get("skip_special_tokens", True)
    if cause is Cause.THINKING_IN_CONTENT:
        return request.keeps_thinking
    # A stop string ends the output wherever it comes, even inside a call.
    return request.has_stop and choice.hit_stop


def _penalises_repeats(sampling: dict[str, float]) -> bool:
    added = sampling.get("frequency_penalty", 0) + sampling.get("presence_penalty", 0)
    return added > 0 or sampling.get("repetition_penalty", 1) > 1
