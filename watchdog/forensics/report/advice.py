"""What every report concludes."""

from collections.abc import Sequence
from typing import NamedTuple

from .markdown import bullets, section


class ReportAdvice(NamedTuple):
    title: str
    """Plain text. The other fields are Markdown."""
    cause: str
    steps: Sequence[str]
    workaround: str

    def sections(self) -> list[str]:
        return [
            section("Likely cause", self.cause),
            section("What to try", bullets(self.steps)),
            section("Workaround", self.workaround),
        ]
