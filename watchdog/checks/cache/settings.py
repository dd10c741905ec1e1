"""The `integrity` section: how often probes and audits run, and what they may cost."""

from pydantic import Field

from ...common.setting_types import PositiveDuration, Section, Share


class IntegritySettings(Section):
    enabled: bool | None = None
    """Whether probes check the cache; unset, as `health.canary`, but off with `delete_pod`."""
    audit: bool | None = None
    """Whether a sample of real turns is scored again; unset, wherever probes are on."""
    interval: PositiveDuration = 10.0
    """The shortest time between two routine probes of one DP rank."""
    token_share: Share = 0.01
    """What probes and audits may add together, as a share of the tokens computed for clients."""
    token_floor: int = Field(1000, ge=100, le=10_000_000)
    """The tokens that they may have the engine compute each minute, if that is more."""
