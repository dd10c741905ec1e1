"""Scores a delivered turn on its own cache and on a fresh one, and says whose fault it was.

Scorings on its own cache cost only the scored tokens. Spoilt entries make them all differ from the
fresh one, and a stale read makes just one of them differ. The fresh scoring costs a whole prefill,
so the caller is asked first, and is told how much doubt the cheap ones have raised.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import IntEnum
from random import Random
from statistics import median_low

from ...common.aio import all_of
from ...wire.cache_salt import new_salt
from ...wire.decoding import Json
from .audit import Audit, AuditOutcome
from .delivered import DOUBTFUL, FAR_TOO_UNLIKELY, Likelihood, weigh
from .reads import TIERS, Read, Source
from .request import ProbeRequest
from .scores import Noise, Scores, compare
from .scoring_server import ScoringServer
from .tester import Send, source_of
from .turns import CannotAudit, NotAudited, RealTurn, ScoredTurn, TurnText, text_of, to_score

_TIMES_CONTROL = 6
"""A difference must also be this many times that of two fresh scorings of the same turn."""
_SURELY_NOISE = 1 / 3
"""Between this share of the tolerance and all of it, a cache is called neither sound nor spoilt."""
_SHORT_ROWS = 12
"""A stale read moves logprobs so far that these few tokens show it."""
_SHORT_READS, _MORE_SHORT_READS = 5, 12
_LEAST_WEIGHED = 12
"""Fewer delivered tokens could not show a fault of decode, however wrong they were."""
_SHORTEST_PROMPT = 4
_MAX_RANKS_TRIED = 16


class Doubt(IntEnum):
    NONE = 0
    SOME = 1
    """Some delivered tokens are unlikely."""
    GRAVE = 2
    """Two reads of the cache disagree, or the delivered tokens are far too unlikely."""


@dataclass(frozen=True, slots=True)
class _Subject:
    """A turn as the engine scores it."""

    text: TurnText
    scored: ScoredTurn
    prompt_tokens: int
    rank: int | None
    hit_whole: bool
    """Its whole prompt was in the cache, which also shows that it was tokenized as before."""
    faithful: bool
    """The ids are known to be those of the prompt that the engine answered."""

    def request(self, *, fresh: bool) -> ProbeRequest:
        salt = new_salt() if fresh else self.text.salts
        return ProbeRequest(self.scored.ids, self.scored.scored_from, salt, self.rank)

    @property
    def short_request(self) -> ProbeRequest:
        end = self.scored.scored_from + 1 + _SHORT_ROWS
        return self.request(fresh=False)._replace(text=self.scored.ids[:end])

    def likelihood(self, scores: Scores) -> Likelihood:
        if self.text.steered or not self.faithful:
            return Likelihood()
        found = weigh(scores, self.scored.delivered, greedy=self.text.greedy)
        begins_answer = self.scored.scored_from < self.prompt_tokens
        return found._replace(first_lost=found.first_lost and begins_answer)


@dataclass(frozen=True, slots=True)
class Auditor:
    send: Send
    tokenize: Callable[[Json], Awaitable[list[int]]]
    server: ScoringServer
    noise: Noise
    clock: Callable[[], float]
    random: Random
    together: Callable[..., Awaitable[list[Scores]]] = all_of

    async def audit(
        self,
        turn: RealTurn,
        may_prefill: Callable[[Doubt], bool] = lambda _: True,
        *,
        search: bool = True,
        learns: bool = False,
    ) -> Audit | None:
        """None if the fresh scoring was not allowed. Raises `CannotAudit`, and what `send` does.

        A response does not name its DP rank. Without a `search` for it, any rank's copy is read.
        """
        subject, first = await self._find(turn, search=search)
        is_cached = source_of(first, subject.prompt_tokens, cached=True) in TIERS
        again = await self._short_reads(subject, _SHORT_READS) if is_cached else []
        turn.evicted |= not subject.hit_whole  # This audit has just put other entries there.
        odds = subject.likelihood(first).log_odds
        differ = any(_spread(first, each) > self.noise.stale_tolerance for each in again)
        doubt = Doubt.GRAVE if differ or odds >= FAR_TOO_UNLIKELY else Doubt(odds >= DOUBTFUL)
        if not may_prefill(doubt):
            return None
        return await self._judge(subject, first, again, turn, learns=learns)

    async def _short_reads(self, subject: _Subject, count: int) -> list[Scores]:
        """They are sent at once, so that they cost the engine one step."""
        return await self.together(*(self.send(subject.short_request) for _ in range(count)))

    async def _find(self, turn: RealTurn, *, search: bool) -> tuple[_Subject, Scores]:
        """The turn on the DP rank that has most of it, with its first scoring there."""
        server = self.server
        # A prefill server caches nothing of an audit, so only there may a salt be left out.
        text = text_of(
            turn, server.identity.model, salts_lost=server.identity.role.is_disaggregated
        )
        prompt = text.prompt if isinstance(text.prompt, list) else await self.tokenize(text.prompt)
        question = {"prompt": text.answer, "add_special_tokens": False}
        answer = await self.tokenize(question) if text.answer else []
        if len(prompt) < _SHORTEST_PROMPT:
            raise CannotAudit(NotAudited.UNSUPPORTED, "The prompt is too short to be cached.")
        scored = to_score(prompt, answer, text, self.random)
        if len(scored.ids) + 2 > (server.identity.context_length or len(scored.ids) + 2):
            raise CannotAudit(NotAudited.TOO_LARGE)
        ranks = self.random.sample(server.dp_ranks, len(server.dp_ranks))
        if turn.router is None and turn.dp_rank in ranks:
            ranks = [turn.dp_rank]
        tried = []
        for rank in ranks[: _MAX_RANKS_TRIED if search else 1]:
            scores = await self.send(ProbeRequest(scored.ids, scored.scored_from, text.salts, rank))
            tried.append((rank, scores))
            if scores.cached_tokens >= len(prompt) - 1:
                break
        rank, scores = max(tried, key=lambda each: each[1].cached_tokens)
        hit_whole = scores.cached_tokens >= max(len(prompt) - server.uncached_end, len(prompt) / 2)
        counted = turn.judgement.usage.prompt_tokens
        faithful = counted == len(prompt) if counted else hit_whole
        return _Subject(text, scored, len(prompt), rank, hit_whole, faithful), scores

    async def _judge(
        self, subject: _Subject, first: Scores, again: list[Scores], turn: RealTurn, *, learns: bool
    ) -> Audit:
        fresh = await self.send(anew := subject.request(fresh=True))
        source = source_of(first, subject.prompt_tokens, cached=True)
        read = Read(self.clock(), source, subject.rank, turn_tokens=subject.prompt_tokens)
        if source_of(fresh, subject.prompt_tokens, cached=False) is not Source.UNCACHED:
            read = read._replace(source=Source.UNBYPASSED)
            return Audit(AuditOutcome.UNKNOWN, "A new salt did not bypass the cache.", (read,))
        if fresh.is_broken:
            read = read._replace(source=Source.UNCACHED, wrong=True)
            return Audit(AuditOutcome.UNKNOWN, "The engine gave logprobs that are NaN.", (read,))
        tolerance, likelihood = self.noise.turn_tolerance, subject.likelihood(fresh)
        whole, short = [_spread(fresh, first)], [_spread(fresh, each) for each in again]
        unlikely = likelihood.log_odds >= FAR_TOO_UNLIKELY and not likelihood.first_lost
        controls, stale = [], 0
        if unlikely or whole[0] > tolerance or max(short, default=0) > self.noise.stale_tolerance:
            # The fresh scoring itself may be at fault, or this turn may be unusually noisy.
            check = _spread(fresh, await self.send(subject.request(fresh=True)))
            if check > tolerance:
                return Audit(AuditOutcome.UNKNOWN, "Two fresh scorings of it disagree.")
            tolerance = max(tolerance, _TIMES_CONTROL * check)
            controls.append(Read(self.clock(), Source.UNCACHED, subject.rank, control=True))
            # The audit's own reads may be stale, and seldom three in a row.
            while again and len(whole) < 3 and whole[-1] > tolerance:
                whole.append(_spread(fresh, await self.send(subject.request(fresh=False))))
            if again and whole[-1] <= tolerance:
                stale = await self._count_stale(subject, fresh, [*whole, *short], tolerance)
        elif learns and again:
            self.noise.learn_turn(whole[0])
        spoilt = bool(again) and min(whole) > tolerance
        if spoilt and await self._misreads_sound_entries(anew, fresh, tolerance):
            spoilt, stale = False, 2
        weighed = likelihood.tokens >= _LEAST_WEIGHED and not likelihood.first_lost
        read = read._replace(
            at=self.clock(), wrong=spoilt or stale > 0, spoilt=spoilt, weighed=weighed
        )
        if unlikely and not read.wrong:
            read = read._replace(source=Source.UNCACHED, wrong=True, only_in_decode=True)
        if spoilt and not turn.evicted:
            outcome = AuditOutcome.CACHE
        elif unlikely:
            outcome = AuditOutcome.DECODE
        else:
            is_sound = bool(again) and not turn.evicted and min(whole) <= _SURELY_NOISE * tolerance
            outcome = _whose(subject.text, likelihood, turn.judgement.bad, cache_is_sound=is_sound)
        evidence = _evidence(subject, first, min(whole), tolerance, likelihood)
        evidence += " Its own entries had left the cache." * (turn.evicted and subject.hit_whole)
        evidence += " The audit itself has just read the cache wrongly, though." * (stale > 0)
        reads = [read] * max(stale, 1) + [each._replace(at=read.at) for each in controls]
        return Audit(outcome, evidence, tuple(reads))

    async def _misreads_sound_entries(
        self, anew: ProbeRequest, fresh: Scores, tolerance: float
    ) -> bool:
        """If nearly every read is stale, so are those of fresh entries, and no turn is to blame."""
        if self.server.identity.role.is_disaggregated:
            return False  # It has not cached them.
        for _ in range(2):
            if _spread(fresh, await self.send(anew)) <= tolerance:
                return False
        return True

    async def _count_stale(
        self, subject: _Subject, fresh: Scores, spreads: list[float], tolerance: float
    ) -> int:
        """Read on after a stale read, since that is the cheapest evidence. At most two count.

        So a page takes two turns, in case one prompt is unstable by itself.
        """
        own_noise = _TIMES_CONTROL * median_low(spreads)
        limit = max(self.noise.stale_tolerance, tolerance, own_noise)
        stale = sum(spread > limit for spread in spreads)
        more = await self._short_reads(subject, _MORE_SHORT_READS) if stale == 1 else []
        stale += sum(_spread(fresh, each) > limit for each in more)
        return min(stale, 2)


def _spread(reference: Scores, scores: Scores) -> float:
    found = compare(reference, scores)
    if found is None or reference.weight_version != scores.weight_version:
        raise CannotAudit(NotAudited.NO_ANSWER, "The engine changed between two scorings.")
    return found.spread


def _whose(
    text: TurnText, found: Likelihood, is_bad: bool, *, cache_is_sound: bool
) -> AuditOutcome:
    """For a turn in which no fault of the engine's was shown."""
    is_weighed = found.tokens > 0 and not found.first_lost and (text.shows_finding or not is_bad)
    if is_weighed and text.greedy and found.is_all_first_choices:
        return AuditOutcome.MODEL  # Whatever its cache held, a sound engine gives these tokens.
    if not cache_is_sound:
        return AuditOutcome.UNKNOWN
    if text.steered:
        return AuditOutcome.REQUEST
    is_likely = is_weighed and not text.greedy and found.log_odds < DOUBTFUL
    return AuditOutcome.MODEL if is_likely else AuditOutcome.CACHE_SOUND


def _evidence(
    subject: _Subject, first: Scores, spread: float, tolerance: float, found: Likelihood
) -> str:
    size = subject.prompt_tokens
    cache = f"{min(first.cached_tokens, size):,} of its prompt's {size:,} tokens were in the cache"
    if first.cached_tokens:
        cache += (
            f". Scored there and afresh, it differs by {spread:.4f} for each token; "
            f"noise explains up to {tolerance:.4f}"
        )
    if not found.tokens:
        return f"{cache}. Its delivered tokens were not weighed."
    how = "greedy" if subject.text.greedy else "sampled"
    return f"{cache}. {found.lost} of {found.tokens} {how} tokens are not the model's first choice."
