"""Compares the logprobs of a probe or a turn with those of its uncached run. No I/O."""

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
_OUTLIERS = 2
"""A GPU's rounding moves a single logprob by up to 1.25 (vllm-project/vllm#54521)."""
_FIRST_TURNS = 5
_LEAST_SPREAD, _LEAST_SPREAD_AT_FIRST = 0.01, 0.03
"""The second holds until the noise of real turns is known. Sound GPUs are reported up to 0.013."""
_SPREAD_TIMES_NOISE = 20
"""On real SGLang in bfloat16, a turn after a stale read lies about 50 times further out."""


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
    best: tuple[float | None, ...] = ()
    """The logprob of the model's first choice at each scored place, if that was asked for.

    It is None where that choice begins the same text, which may only have been split differently.
    """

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
    spread: float = 0.0
    """The distance without its few largest terms. Wrong data in a prefix moves many tokens."""


def compare(reference: Scores, scores: Scores) -> ScoreDistance | None:
    """The reference has scored the answer too. None if the two were tokenized differently."""
    pairs = list(zip(reference.scored, scores.scored, strict=False))
    if len(pairs) < len(scores.scored) or any(old[0] != new[0] for old, new in pairs):
        return None
    falls = [(old, old - new) for (_, old), (_, new) in pairs]
    terms = sorted(min(abs(fall), _FORGOTTEN) ** 2 / 2 / len(falls) for _, fall in falls)
    distance, spread = sum(terms), sum(terms[:-_OUTLIERS])
    forgotten = sum(old > _RECALLED and fall > _FORGOTTEN for old, fall in falls)
    answer = zip(reference.scored[len(pairs) :], scores.generated, strict=False)
    for place, ((expected, logprob), token) in enumerate(answer):
        if token != expected:
            odds = logprob - math.log(-math.expm1(min(logprob, -1e-9)))
            return ScoreDistance(distance, forgotten, place, odds, spread)
    return ScoreDistance(distance, forgotten, spread=spread)


class Noise:
    """How far correct runs of one prompt lie apart, as batch sizes change a GPU's rounding."""

    def __init__(self) -> None:
        self._distances: deque[float] = deque(maxlen=_SAMPLES)
        self._spreads: deque[float] = deque(maxlen=_SAMPLES)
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

    @property
    def knows_turns(self) -> bool:
        return len(self._spreads) >= _FIRST_TURNS

    @property
    def turn_tolerance(self) -> float:
        """The spread above which two scorings of a real turn differ by more than noise.

        A turn's cache was partly computed by decode, so it may be noisier than any probe's.
        """
        least = _LEAST_SPREAD if self.knows_turns else _LEAST_SPREAD_AT_FIRST
        level = max(self.level, median(self._spreads) if self._spreads else 0.0)
        return max(least, _SPREAD_TIMES_NOISE * level)

    @property
    def stale_tolerance(self) -> float:
        """The same for a single read of the cache, of which an audit makes several."""
        return max(_LEAST_TOLERANCE, 2 * self.turn_tolerance)

    def learn_turn(self, spread: float) -> None:
        self._spreads.append(spread)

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
