"""What the writers of the formats that can be repaired share."""

import secrets
from abc import ABC, abstractmethod
from typing import NamedTuple

from .deltas import Text, Usage


class WholeCall(NamedTuple):
    id: str
    """Empty for a call that needs a fresh one."""
    name: str
    arguments: str


class Turn(NamedTuple):
    """How one choice ends: the text that is still to come, its calls, and why it stopped."""

    choice: int
    texts: list[Text]
    calls: list[WholeCall]
    reason: str

    def joined(self, *, reasoning: bool) -> str:
        return "".join(text.text for text in self.texts if text.reasoning == reasoning)


class Writer(ABC):
    """Continues a stream from whatever the client has been sent."""

    has_blocks = True
    """Text stands in numbered blocks, so the engine's frames stop fitting once one is added."""

    @abstractmethod
    def learn(self, frame: bytes, *, sent: bool) -> None:
        """Take note of one of the engine's frames that is not plain text."""

    def sent_text(self, text: Text, frame: bytes) -> None:  # noqa: B027 (few need it)
        """A frame with this text was passed on."""

    def fits(self, text: Text) -> bool:
        """Whether the text can be written with no new block."""
        return True

    def without_text(self, frame: bytes) -> bytes:
        """What else a frame with text holds; empty if nothing."""
        return b""

    def following(self, frames: bytes) -> bytes:
        """The engine's own last frames, made to fit after those that were written."""
        return frames

    @abstractmethod
    def text(self, text: Text) -> bytes: ...

    @abstractmethod
    def ending(self, turns: list[Turn], usage: Usage) -> bytes:
        """All frames to the stream's end."""

    @abstractmethod
    def whole(self, body: bytes, turns: list[Turn]) -> bytes:
        """A whole response with these choices replaced."""


def fresh_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
