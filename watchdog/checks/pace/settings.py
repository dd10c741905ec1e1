"""The `degraded` section: when an engine that still serves opens an incident."""

from pydantic import Field

from ...common.setting_types import PositiveDuration, Section, Share


class DegradedSettings(Section):
    enabled: bool = True
    """Whether failed, lost or slow requests open an incident, and lost ones are sent again."""
    failed_share: Share = 0.02
    """It opens when the lower confidence bound of the share of failed requests passes this."""
    slowdown: float = Field(4.0, ge=1.5, le=1e6)
    """It opens when tokens come this many times more slowly than they have at like load."""
    slow_for: PositiveDuration = 20.0
    """How long tokens must be slow first, and the least time at normal pace that resolves."""
