"""Puts probes in the cache of one launch, reads them again, and says which reads were wrong."""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from random import Random

from ...wire.cache_salt import new_salt
from .cached_probes import READS_BEFORE_AGEING, CachedProbe, ProbePool
from .prompts import new_prompt
from .reads import Read, Source
from .request import NoAnswer, ProbeRequest
from .scores import Noise, ScoreDistance, Scores, compare
from .target import CacheLayout

Send = Callable[[ProbeRequest], Awaitable[Scores]]

_UNCACHED_EVERY, _UNCACHED_EVERY_IN_BURST = 10, 4
"""Every so many rounds, a read bypasses the cache."""
_LONG_EVERY = 12


def source_of(scores: Scores, prefix_tokens: int, *, cached: bool) -> Source:
    """If a salt is dropped on the way, the first token or two can match another prompt's."""
    if scores.cached_tokens > prefix_tokens / 8:
        return scores.tier if cached else Source.UNBYPASSED
    return Source.MISSED if cached else Source.UNCACHED


class CacheTester:
    def __init__(
        self,
        send: Send,
        layout: CacheLayout,
        dp_ranks: Sequence[int | None],
        clock: Callable[[], float],
        random: Random,
    ) -> None:
        self._send, self._layout, self._clock, self._random = send, layout, clock, random
        self._ranks = itertools.cycle(dp_ranks)
        self._rounds = {rank: itertools.count(1) for rank in dp_ranks}
        self._forget()
        self._weight_version: str | None = None

    async def run_round(self, interval: float, *, in_burst: bool = False) -> list[Read]:
        """Make one read on the next DP rank, with the new probe and the control that it may need.

        A burst does not wait for the ageing probes to be due. Raises whatever `send` raises.
        """
        rank = next(self._ranks)
        number = next(self._rounds[rank])
        bypasses = number % (_UNCACHED_EVERY_IN_BURST if in_burst else _UNCACHED_EVERY) == 0
        cached = self.noise.known and bool(self._layout.tiers) and not bypasses
        adds_long = cached and self._layout.long_probes and not in_burst
        if adds_long and number % _LONG_EVERY == 0 and self._pools[rank].wants_long():
            planted, reads = await self.plant(rank, long=True)
            self._pools[rank].add_long(planted)
            return reads
        if cached and (in_burst or number % 2):
            share = 0.5 if in_burst else 1.0
            if probe := self._pools[rank].next_due(self._clock(), interval, share):
                return await self.read(probe, cached=True)
        return await self._read_hot(rank, cached=cached)

    async def read_uncached(self, dp_ranks: Sequence[int]) -> list[Read]:
        """Make one read that bypasses the cache, on one of these ranks if they can be chosen."""
        ranks = [rank for rank in self._rounds if rank in dp_ranks] or list(self._rounds)
        return await self._read_hot(self._random.choice(ranks), cached=False)

    async def plant(self, rank: int | None, *, long: bool) -> tuple[CachedProbe, list[Read]]:
        """A new probe, with the reads that every write policy needs to keep it in a lower tier."""
        probe = await self._new_probe(rank, long=long)
        probe.retired = not probe.reference.recalls
        reads = []
        while not probe.retired and probe.reads < READS_BEFORE_AGEING:
            reads += await self.read(probe, cached=True)
        return probe, reads

    async def _read_hot(self, rank: int | None, *, cached: bool) -> list[Read]:
        if not (probe := self._pools[rank].hot()):
            probe = await self._new_probe(rank)
            if probe.reference.is_broken:
                return [Read(self._clock(), Source.UNCACHED, rank, wrong=True)]
            if not probe.reference.recalls:
                raise NoAnswer("The model recalled nothing of a probe's prompt.")
            self._pools[rank].add(probe)
        return await self.read(probe, cached=cached)

    def _forget(self) -> None:
        self._pools = {rank: ProbePool(self._layout.ageing_probes) for rank in self._rounds}
        self.noise = Noise()

    async def _new_probe(self, rank: int | None, *, long: bool = False) -> CachedProbe:
        """Prefill scores the known answer here, so a wrong decode cannot become the reference."""
        layout, salt = self._layout, new_salt()
        prompt = new_prompt(self._random, layout.page_size, sparse=layout.sparse, long=long)
        text = prompt.text + prompt.ending
        reference = await self._send(ProbeRequest(text, prompt.scored_from, salt, rank))
        if reference.weight_version != self._weight_version:
            self._weight_version = reference.weight_version
            self._forget()
        return CachedProbe(prompt, salt, rank, reference, self._clock())

    async def read(self, probe: CachedProbe, *, cached: bool) -> list[Read]:
        read, difference = await self._compare(probe, cached=cached)
        if difference is None:
            probe.retired = True
            return []
        if cached:
            probe.note_read(read.source, read.at)
        judged = self._judge(read, difference)
        if not self.noise.known or not judged.wrong:
            self.noise.learn(difference.distance)
            return [read]
        # The reference itself may be at fault, or the weights may have changed unseen. So the read
        # is wrong only if a new uncached one still agrees with the reference.
        probe.retired = True
        control, check = await self._compare(probe, cached=False)
        if check is None:
            return []
        if control.source is not Source.UNCACHED:
            return [control]
        reference_holds = check.distance <= self.noise.tolerance
        self.noise.learn(check.distance)
        control = self._judge(control._replace(control=True), check)
        return [judged, control] if reference_holds else []

    async def _compare(
        self, probe: CachedProbe, *, cached: bool
    ) -> tuple[Read, ScoreDistance | None]:
        prompt, salt = probe.prompt, probe.salt if cached else new_salt()
        request = ProbeRequest(prompt.text, prompt.scored_from, salt, probe.dp_rank, True)
        scores = await self._send(request)
        source = source_of(scores, prompt.cached_tokens, cached=cached)
        rank = scores.dp_rank if probe.dp_rank is None else probe.dp_rank
        same_weights = scores.weight_version == probe.reference.weight_version
        difference = compare(probe.reference, scores) if same_weights else None
        return Read(self._clock(), source, rank), difference

    def _judge(self, read: Read, difference: ScoreDistance) -> Read:
        misread, misanswered = self.noise.misread(difference), self.noise.misanswered(difference)
        # Prefill makes the first token, so only the later ones depend on decode.
        only_in_decode = misanswered and not misread and difference.other_token != 0
        return read._replace(wrong=misread or misanswered, only_in_decode=only_in_decode)
