"""Compares a probe's logprobs with those of its first, uncached run. No I/O."""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

from .reads import Source

NOT_A_NUMBER = -1e4
"""Stands for a logprob that the engine gave as null, which is how it writes NaN and infinity."""
_LEAST_MARGIN, _TIMES_DEVIATION = 2.2, 20
"""The lead in log-odds above which rounding cannot make greedy decoding pick another token."""
_RECALLED = math.log(0.3)
"""A token with a higher logprob than this was copied from the list, and not guessed."""
_FORGOTTEN = 2.0
"""A fall of the logprob by this much makes a token seven times less likely."""
_LEAST_TOLERANCE = 0.06
"""Three times the most that SGLang's own tests allow between a cached and an uncached run."""
_TIMES_NOISE = 6
_FIRST_SAMPLES, _SAMPLES = 3, 64


class Scores(NamedTuple):
    """An engine's response to a probe."""

    scored: tuple[tuple[int, float], ...]
    """The id and the logprob of each token of the prompt after the list."""
    generated: tuple[int, ...] = ()
    cached_tokens: int = 0
    tier: Source = Source.DEVICE
    """The slowest tier from which any of them came."""
    computed_tokens: int = 0
    dp_rank: int | None = None
    weight_version: str | None = None

    @property
    def is_broken(self) -> bool:
        return any(logprob == NOT_A_NUMBER for _, logprob in self.scored)

    @property
    def recalls(self) -> bool:
        """Whether the model has read the list at all. If not, it has nothing to forget."""
        return sum(logprob > _RECALLED for _, logprob in self.scored) > len(self.scored) / 8


class ScoreDistance(NamedTuple):
    distance: float
    """An estimate of the KL divergence for each token, in which one token counts for 2 at most."""
    forgotten: int
    """The tokens that the model had recalled from the list, and now does not."""
    other_token: int | None = None
    """The place of the first generated token that is not the known answer's."""
    margin: float = 0.0
    """The log-odds that the model had given to the answer's token in that place."""


def compare(reference: Scores, scores: Scores) -> ScoreDistance | None:
    """The reference has scored the answer too. None if the two were tokenized differently."""
    pairs = list(zip(reference.scored, scores.scored, strict=False))
    if len(pairs) < len(scores.scored) or any(old[0] != new[0] for old, new in pairs):
        return None
    falls = [(old, old - new) for (_, old), (_, new) in pairs]
    distance = sum(min(abs(fall), _FORGOTTEN) ** 2 for _, fall in falls) / 2 / len(falls)
    forgotten = sum(old > _RECALLED and fall > _FORGOTTEN for old, fall in falls)
    answer = zip(reference.scored[len(pairs) :], scores.generated, strict=False)
    for place, ((expected, logprob), token) in enumerate(answer):
        if token != expected:
            odds = logprob - math.log(-math.expm1(min(logprob, -1e-9)))
            return ScoreDistance(distance, forgotten, place, odds)
    return ScoreDistance(distance, forgotten)


class Noise:
    """How far correct runs of one prompt lie apart, as batch sizes change a GPU's rounding."""

    def __init__(self) -> None:
        self._distances: deque[float] = deque(maxlen=_SAMPLES)
        self.tolerance = _LEAST_TOLERANCE

    @property
    def known(self) -> bool:
        return len(self._distances) >= _FIRST_SAMPLES

    @property
    def level(self) -> float:
        return median(self._distances) if self._distances else 0.0

    def learn(self, distance: float) -> None:
        self._distances.append(distance)
        self.tolerance = max(_LEAST_TOLERANCE, _TIMES_NOISE * self.level)

    def misread(self, difference: ScoreDistance) -> bool:
        """Noise moves logprobs both ways. Wrong data also makes the model lose what it recalled.

        Heavy noise can cost one token by itself, so a single one needs twice the margin over it.
        """
        if not difference.forgotten or difference.distance <= self.tolerance:
            return False
        return difference.forgotten > 1 or difference.distance > 2 * _TIMES_NOISE * self.level

    def misanswered(self, difference: ScoreDistance) -> bool:
        """Whether the engine generated another token than one of which the model was sure."""
        deviation = math.sqrt(2 * self.level)
        return difference.margin > max(_LEAST_MARGIN, _TIMES_DEVIATION * deviation)
