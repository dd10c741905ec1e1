"""Plants puzzles in one launch of an engine, reads them again, and says which reads were wrong."""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from random import Random

from ...wire.cache_salt import new_salt
from .asking import CacheLayout, NoAnswer, Question
from .plants import Plant, Plants
from .puzzles import new_puzzle
from .reads import Read, Source
from .scores import Noise, ScoreDistance, Scores, compare

Ask = Callable[[Question], Awaitable[Scores]]

_UNCACHED_TURN, _UNCACHED_TURN_IN_BURST = 10, 4
"""Every so many turns, a read bypasses the cache."""


class Examiner:
    def __init__(
        self,
        ask: Ask,
        layout: CacheLayout,
        dp_ranks: Sequence[int | None],
        clock: Callable[[], float],
        random: Random,
    ) -> None:
        self._ask, self._layout, self._clock, self._random = ask, layout, clock, random
        self._ranks = itertools.cycle(dp_ranks)
        self._turns = {rank: itertools.count(1) for rank in dp_ranks}
        self._forget()
        self._weight_version: str | None = None

    async def take_turn(self, interval: float, *, in_burst: bool = False) -> list[Read]:
        """Make one read on the next DP rank, with the planting and the control that it needs.

        A burst does not wait for the ageing plants to be due. Raises whatever `ask` raises.
        """
        rank = next(self._ranks)
        turn = next(self._turns[rank])
        uncached_turn = turn % (_UNCACHED_TURN_IN_BURST if in_burst else _UNCACHED_TURN) == 0
        cached = self.noise.known and bool(self._layout.tiers) and not uncached_turn
        if cached and (in_burst or turn % 2):
            share = 0.5 if in_burst else 1.0
            if plant := self._plants[rank].next_due(self._clock(), interval, share):
                return await self._read(plant, cached=True)
        return await self._read_hot(rank, cached=cached)

    async def read_uncached(self, dp_ranks: Sequence[int]) -> list[Read]:
        """Make one read that bypasses the cache, on one of these ranks if they can be chosen."""
        ranks = [rank for rank in self._turns if rank in dp_ranks] or list(self._turns)
        return await self._read_hot(self._random.choice(ranks), cached=False)

    async def _read_hot(self, rank: int | None, *, cached: bool) -> list[Read]:
        if not (plant := self._plants[rank].hot()):
            plant = await self._plant(rank)
            if plant.reference.is_broken:
                return [Read(self._clock(), Source.UNCACHED, rank, wrong=True)]
            if not plant.reference.recalls:
                raise NoAnswer("The model recalled nothing of a probe's prompt.")
            self._plants[rank].add(plant)
        return await self._read(plant, cached=cached)

    def _forget(self) -> None:
        self._plants = {rank: Plants(self._layout.ageing_plants) for rank in self._turns}
        self.noise = Noise()

    async def _plant(self, rank: int | None) -> Plant:
        """Prefill scores the known answer here, so a wrong decode cannot become the reference."""
        puzzle, salt = new_puzzle(self._random, self._layout.page_size), new_salt()
        text = puzzle.question + puzzle.answer
        reference = await self._ask(Question(text, puzzle.cached_tokens, salt, rank, decodes=False))
        if reference.weight_version != self._weight_version:
            self._weight_version = reference.weight_version
            self._forget()
        return Plant(puzzle, salt, rank, reference, self._clock())

    async def _read(self, plant: Plant, *, cached: bool) -> list[Read]:
        read, difference = await self._compare(plant, cached=cached)
        if difference is None:
            plant.spoiled = True
            return []
        if cached:
            plant.note_read(read.source, read.at)
        judged = self._judge(read, difference)
        if not self.noise.known or not judged.wrong:
            self.noise.learn(difference.distance)
            return [read]
        # The reference itself may be at fault, or the weights may have changed unseen. So the read
        # is wrong only if a new uncached one still agrees with the reference.
        plant.spoiled = True
        control, check = await self._compare(plant, cached=False)
        if check is None:
            return []
        if control.source is not Source.UNCACHED:
            return [control]
        stands = check.distance <= self.noise.tolerance
        self.noise.learn(check.distance)
        return [judged, self._judge(control._replace(control=True), check)] if stands else []

    async def _compare(self, plant: Plant, *, cached: bool) -> tuple[Read, ScoreDistance | None]:
        puzzle, salt = plant.puzzle, plant.salt if cached else new_salt()
        question = Question(puzzle.question, puzzle.cached_tokens, salt, plant.dp_rank, True)
        scores = await self._ask(question)
        # Where a salt is dropped, the first token or two can match another prompt's.
        if scores.cached_tokens > puzzle.cached_tokens / 8:
            source = scores.tier if cached else Source.UNBYPASSED
        else:
            source = Source.MISSED if cached else Source.UNCACHED
        rank = scores.dp_rank if plant.dp_rank is None else plant.dp_rank
        same_weights = scores.weight_version == plant.reference.weight_version
        difference = compare(plant.reference, scores) if same_weights else None
        return Read(self._clock(), source, rank), difference

    def _judge(self, read: Read, difference: ScoreDistance) -> Read:
        misread, misanswered = self.noise.misread(difference), self.noise.misanswered(difference)
        # Prefill makes the first token, so only the later ones depend on decode.
        only_in_decode = misanswered and not misread and difference.other_token != 0
        return read._replace(wrong=misread or misanswered, only_in_decode=only_in_decode)
