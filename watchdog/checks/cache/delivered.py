"""Weighs whether the model would have written the tokens that were delivered. No I/O.

Each token multiplies the odds by a factor whose mean is at most 1 on a sound engine. So however
long the answer, those odds reach N in at most one of N runs of tokens (Ville's inequality).
"""

import math
from typing import NamedTuple

from .scores import Scores

DOUBTFUL, FAR_TOO_UNLIKELY = math.log(20), math.log(1e6)
_MARGIN = 0.5
"""A token has lost to the model's first choice if its logprob is lower by this much."""
_SOUND_LOSSES = 0.05
"""Rounding makes 2% of greedy tokens lose, and tokenizing their text again up to 3% more."""
_STAKE = 0.3
_UNIFORM = -12.0
"""The logprob of a token that is drawn blindly from a vocabulary of 160,000."""


class Likelihood(NamedTuple):
    tokens: int = 0
    lost: int = 0
    log_odds: float = 0.0
    """Against a sound engine, over the worst run of tokens."""
    first_lost: bool = False
    """Prefill makes the first token. If the model would not, the text may lack an opening tag."""

    @property
    def is_all_first_choices(self) -> bool:
        return self.lost <= _SOUND_LOSSES * self.tokens


def weigh(scores: Scores, delivered: int, *, greedy: bool) -> Likelihood:
    """For the first `delivered` scored tokens, which were chosen at a temperature of 1 or less."""
    if len(scores.best) != len(scores.scored):
        return Likelihood()
    losses, odds, worst = [], 0.0, 0.0
    for (_, logprob), best in zip(scores.scored[:delivered], scores.best, strict=False):
        if best is None:
            losses.append(False)
            continue
        losses.append(lost := best - logprob > _MARGIN)
        if greedy:
            ratio = lost / _SOUND_LOSSES
        else:
            # Salad makes the model unsure, so there only a token's own rarity tells.
            rarity = math.exp(min(_UNIFORM - logprob, -math.log(_SOUND_LOSSES)))
            ratio = (lost / (_SOUND_LOSSES - math.expm1(min(best, 0.0))) + rarity) / 2
        odds = max(odds + math.log(1 - _STAKE + _STAKE * ratio), 0.0)
        worst = max(worst, odds)
    first_lost = any(losses[:1]) and (greedy or (scores.best[0] or 0.0) > math.log(0.9))
    return Likelihood(len(losses), sum(losses), worst, first_lost)
