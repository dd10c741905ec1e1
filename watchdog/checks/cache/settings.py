"""The `integrity` section: how often known-answer probes run, and what they may cost."""

from pydantic import Field

from ...common.setting_types import PositiveDuration, Section, Share


class IntegritySettings(Section):
    enabled: bool | None = None
    """Whether probes check the cache; unset, as `health.canary`, but off with `delete_pod`."""
    interval: PositiveDuration = 10.0
    """The shortest time between two routine probes of one DP rank."""
    token_share: Share = 0.005
    """The share of the tokens that the engine computes for clients which probes may add."""
    token_floor: int = Field(1000, ge=100, le=10_000_000)
    """The tokens that probes may have the engine compute each minute, if that is more."""
