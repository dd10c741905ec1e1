"""What an operator can change about inspection."""

from typing import Annotated

from pydantic import Field, StringConstraints

from ..common.setting_types import Section

Marker = Annotated[str, StringConstraints(min_length=3, max_length=128, pattern=r"^[^\s`][^\n`]*$")]


class InspectionSettings(Section):
    """How responses are judged."""

    markers: tuple[Marker, ...] = Field(default=(), max_length=64)
    """Further literal strings that count as leaked markup unless they are quoted or echoed."""

    runaway_chars: int = Field(default=2048, ge=512, le=32768)
    """How many characters of attribute salad make leaked markup a runaway, which repair stops."""
