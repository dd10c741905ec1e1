"""The `spikes` section: what share of bad responses opens an incident."""

from typing import Self

from pydantic import Field, model_validator

from ...common.setting_types import Duration, PositiveDuration, Section, Share


class SpikeSettings(Section):
    enabled: bool = True
    """Whether a high share of bad responses opens an incident."""
    threshold: Share = 0.02
    """A spike fires when the lower confidence bound of the share of bad responses passes this."""
    confidence: Share = 0.99
    """The confidence level of the two-sided interval whose lower bound is used."""
    min_bad: int = Field(5, ge=1, le=10_000)
    """The fewest bad responses in the window that can fire."""
    window: PositiveDuration = 300.0
    """How far back responses count."""
    resolve_below: Share | None = None
    """A spike resolves below this share; by default three quarters of the threshold."""
    resolve_after: Duration = 30.0
    """How long the share must stay below `resolve_below` first."""

    @model_validator(mode="after")
    def _resolves_below_the_threshold(self) -> Self:
        if self.resolve_below is not None and self.resolve_below > self.threshold:
            raise ValueError("resolve_below cannot be above the threshold")
        return self
