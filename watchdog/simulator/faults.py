"""The faults that are switched on, and the choice of a reply for each request."""

from random import Random
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from .journal import Entry
from .prompt import ParsedPrompt, RequestError
from .reply import Count, ScriptedReply, Seconds, limit, rest_of
from .turns import BAD_TURNS, BadTurnKind, healthy

Wedge = Literal["engine", "rank", "output", "queue", "prefill"]
Share = Annotated[float, Meta(ge=0, le=1)]
Mix = Annotated[dict[BadTurnKind, Annotated[float, Meta(gt=0)]], Meta(min_length=1)]


class Faults(Struct, forbid_unknown_fields=True):
    bad_share: Share = 0.0
    mix: Mix = field(default_factory=lambda: {"leak": 1.0})
    seed: int = 0
    only_cached: bool = False
    only_above_concurrency: Count | None = None
    only_above_temperature: float | None = None
    only_rank: Count | None = None
    wedge: Wedge | None = None
    wedged_rank: Count = 0
    wedge_after_cancels: Count | None = None
    health_status: Annotated[int, Meta(ge=200, le=599)] = 200
    token_delay: Seconds = 0.0
    first_token_delay: Seconds = 0.0
    maintenance_delay: Seconds = 0.0
    slow_rank: Count | None = None
    slowdown: Annotated[float, Meta(gt=0)] = 1.0
    error_share: Share = 0.0
    abort_share: Share = 0.0
    lose_requests: Count = 0
    lose_after: Count = 0
    stale_share: Share = 0.0
    stale_part: Share = 0.5
    stale_above: Count = 0
    loses_cache: bool = False
    torn_transfer_share: Share = 0.0
    host_after: Seconds | None = None
    logprob_noise: Annotated[float, Meta(ge=0)] = 0.0


class Script(Struct, forbid_unknown_fields=True):
    """Replies for the next requests, in order."""

    replies: Annotated[list[ScriptedReply | BadTurnKind], Meta(min_length=1)]
    match: str = ""
    """The script applies only to requests whose messages contain this text."""
    repeat: bool = False
    """Keep giving the last reply."""


def meets_conditions(faults: Faults, prompt: ParsedPrompt, entry: Entry) -> bool:
    """Whether this request meets all the `only_*` conditions that are set."""
    concurrency, temperature = faults.only_above_concurrency, faults.only_above_temperature
    return (
        (not faults.only_cached or entry.cached_tokens > 0)
        and (concurrency is None or entry.concurrency > concurrency)
        and (temperature is None or prompt.temperature > temperature)
        and faults.only_rank in (None, entry.rank)
    )


class Model:
    """Chooses each reply: from the request's `simulate` field, else a script, else at random."""

    def __init__(self, seed: int) -> None:
        self.scripts: list[Script] = []
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        # Two generators, so that which turns go bad does not depend on what was said in them.
        self._fault_random, self._text_random = Random(seed), Random(f"words {seed}")

    def answer(
        self, prompt: ParsedPrompt, faults: Faults, entry: Entry
    ) -> tuple[str, ScriptedReply]:
        """Returns the kind of turn, for the journal, and the reply."""
        wanted = prompt.simulate
        if wanted is None and not prompt.is_probe:
            wanted = self._scripted(prompt) or self._failure(faults)
            wanted = wanted or self._random_fault(prompt, faults, entry)
        if isinstance(wanted, ScriptedReply):
            return "scripted", rest_of(wanted, prompt.begun, prompt.text)
        if wanted is not None and wanted not in BAD_TURNS:
            raise RequestError(400, f"simulate must be a reply or one of: {', '.join(BAD_TURNS)}")
        make = BAD_TURNS[wanted] if wanted else healthy
        words = Random(0) if prompt.is_probe else self._text_random
        return wanted or "healthy", limit(make(prompt.tools, words), prompt.max_tokens)

    def _scripted(self, prompt: ParsedPrompt) -> ScriptedReply | str | None:
        for index, script in enumerate(self.scripts):
            if not any(script.match in part for part in prompt.parts):
                continue
            if len(script.replies) > 1:
                return script.replies.pop(0)
            if not script.repeat:
                del self.scripts[index]
            return script.replies[0]
        return None

    def _failure(self, faults: Faults) -> ScriptedReply | None:
        if faults.error_share and self._fault_random.random() < faults.error_share:
            return ScriptedReply("Internal server error.", status=500)
        if faults.abort_share and self._fault_random.random() < faults.abort_share:
            return ScriptedReply(
                "This answer is aborted before it comes to its end.", error_after=5
            )
        return None

    def _random_fault(self, prompt: ParsedPrompt, faults: Faults, entry: Entry) -> str | None:
        eligible = meets_conditions(faults, prompt, entry)
        if not eligible or self._fault_random.random() >= faults.bad_share:
            return None
        return self._fault_random.choices(list(faults.mix), list(faults.mix.values()))[0]
