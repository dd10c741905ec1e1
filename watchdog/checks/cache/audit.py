"""What the audit of one response has shown, and what to do about it. No I/O."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from .reads import Read


class AuditOutcome(StrEnum):
    """These are stored in a response's row, so never rename one."""

    CACHE = "cache"
    """The engine's fault: the turn's cache entries differ from those computed anew."""
    DECODE = "decode"
    """The engine's fault: it delivered tokens that the model finds far too unlikely."""
    MODEL = "model"
    """The model writes this on a sound engine."""
    REQUEST = "request"
    """The cache is sound, and the request's own settings chose the tokens."""
    CACHE_SOUND = "cache_sound"
    """The cache is sound, and the delivered tokens show too little to tell more."""
    UNKNOWN = "unknown"

    @property
    def is_wrong(self) -> bool:
        return self in (AuditOutcome.CACHE, AuditOutcome.DECODE)


_FINDINGS = {
    AuditOutcome.CACHE: "the engine computed {} on a spoilt KV cache",
    AuditOutcome.DECODE: "the engine generated {} wrongly, in decode or after a KV transfer",
    AuditOutcome.MODEL: "the model would write {} on a sound engine",
    AuditOutcome.REQUEST: "a grammar or the request's sampling shaped {}, on a sound cache",
    AuditOutcome.CACHE_SOUND: "the cache was sound for {}, though decode could not be checked",
    AuditOutcome.UNKNOWN: "nothing could be shown of {}",
}
NEXT_STEPS = {
    AuditOutcome.CACHE: "Leave the parser and the template alone. Stop the damage with "
    "`sglang-watchdog remedy bypass_cache`, and find the flag with `sglang-watchdog bisect`.",
    AuditOutcome.DECODE: "Leave the parser and the template alone. Restart the engine, and then "
    "suspect speculative decoding, a decode kernel, a GPU or a pair's transfer.",
    AuditOutcome.MODEL: "A flush or a restart will not help. Check the chat template and the "
    "parsers with `sglang-watchdog doctor`, then the prompts and the sampling.",
    AuditOutcome.REQUEST: "A flush or a restart will not help. Look at the client's grammar, "
    "temperature, penalties and logit bias.",
    AuditOutcome.CACHE_SOUND: "Check the chat template and the parsers with "
    "`sglang-watchdog doctor`, then the load and the sampling with `sglang-watchdog replay`.",
    AuditOutcome.UNKNOWN: "",
}


class Audit(NamedTuple):
    outcome: AuditOutcome
    evidence: str
    """Sentences with the figures. They quote neither the prompt nor the answer."""
    reads: tuple[Read, ...] = ()
    """What it adds to the verdict on the engine. A read can be wrong although the turn was not."""

    @property
    def sentence(self) -> str:
        found = _FINDINGS[self.outcome].format("this response")
        return f"{found[0].upper()}{found[1:]}."

    def to_json(self) -> dict[str, Any]:
        return {
            "outcome": self.outcome,
            "engine_at_fault": self.outcome.is_wrong,
            "sentence": self.sentence,
            "evidence": self.evidence,
            "next_step": NEXT_STEPS[self.outcome],
        }


def sum_up(outcomes: Sequence[AuditOutcome]) -> tuple[AuditOutcome, str]:
    """What the audits of some bad responses show together. One fault of the engine's leads."""
    counts = Counter(outcomes)
    ranked = sorted(counts, key=lambda o: (not o.is_wrong, o is AuditOutcome.UNKNOWN, -counts[o]))
    clauses = "; ".join(_FINDINGS[outcome].format(counts[outcome]) for outcome in ranked)
    return ranked[0], f"Of {len(outcomes)} audited, {clauses}."
