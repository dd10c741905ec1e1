"""What an operator can change about repair."""

from pydantic import Field, field_validator

from ...common.setting_types import Duration, Section
from ...inspection.markup.engine_parsers import TOOL_PARSERS


class RepairSettings(Section):
    """How bad responses are repaired in repair mode."""

    parser: str | None = None
    """The SGLang parser whose format repair makes calls from; unset, the engine's or model's."""

    retry_share: float = Field(default=0.2, ge=0, le=1)
    """Retries may be at most this share of recent requests, so as not to feed an overload."""

    retry_floor: int = Field(default=10, ge=0)
    """This many recent retries are allowed whatever the share; set both to 0 for no retries."""

    keep_alive: Duration = Field(default=1.0, gt=0)
    """How often a stream gets an SSE comment while a call is held or a retry is awaited."""

    @field_validator("parser")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        if name and name.lower() not in TOOL_PARSERS:
            raise ValueError(f"{name!r} is not one of {', '.join(sorted(TOOL_PARSERS))}")
        return name.lower() if name else None
