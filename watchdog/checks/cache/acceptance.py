"""Watches the share of drafted tokens that speculative decoding accepts. No I/O.

A model that reads wrong KV data stops agreeing with its draft model, or falls into a loop in which
every draft is accepted. A change of workload can do the same, so this only calls for probes.
"""

from collections import deque
from statistics import median

_SAMPLE_GAP = 10.0
_RECENT, _USUAL = 6, 360
_FEWEST_USUAL = 30
_COLLAPSED = 0.5
"""As a share of the usual rate."""
_LOOPING, _USUALLY_BELOW = 0.96, 0.85


class Acceptance:
    def __init__(self) -> None:
        self._rates: deque[float] = deque(maxlen=_USUAL + _RECENT)
        self._sampled_at = -_SAMPLE_GAP
        self.remark = ""
        """A sentence while the last minute's rate is far from the last hour's."""

    def note(self, rate: float | None, now: float) -> None:
        """An idle engine repeats its last rate, which is no new sample."""
        if not rate or now - self._sampled_at < _SAMPLE_GAP or rate in list(self._rates)[-1:]:
            return
        self._rates.append(rate)
        self._sampled_at, self.remark = now, ""
        if len(rates := list(self._rates)) >= _FEWEST_USUAL + _RECENT:
            usual, recent = median(rates[:-_RECENT]), median(rates[-_RECENT:])
            if recent < usual * _COLLAPSED or (recent > _LOOPING and usual < _USUALLY_BELOW):
                self.remark = (
                    f"Speculative decoding accepts {recent:.0%} of its drafts, "
                    f"against its usual {usual:.0%}."
                )
