"""What every way of restarting an engine offers."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from .changeover import Changeover

# The watchdog's own keys, and systemd's handles on it, mean nothing to a program that it starts.
_OWN_VARIABLES = ("SGLANG_WATCHDOG_", "NOTIFY_SOCKET", "LISTEN_FD", "LISTEN_PID", "WATCHDOG_")


def inherited_environment() -> dict[str, str]:
    return {name: text for name, text in os.environ.items() if not name.startswith(_OWN_VARIABLES)}


class RestartError(Exception):
    """A way failed, or would. The message may go into a page; `output` may not."""

    def __init__(self, message: str, *, fix: str = "", output: str = "") -> None:
        super().__init__(message)
        self.fix = fix
        self.output = output


class Status(StrEnum):
    """The engine, as its own supervisor sees it."""

    UNKNOWN = "unknown"
    RUNNING = "running"
    RESTARTING = "restarting"
    STOPPED = "stopped"
    """By someone's choice."""
    DEAD = "dead"
    """It has ended, and nothing else will start it."""


@dataclass(frozen=True, slots=True)
class Supervision:
    status: Status = Status.UNKNOWN
    instance: str | None = None
    """Differs for each launch of the engine."""


class Way(ABC):
    name: ClassVar[str]
    is_hook: ClassVar[bool] = False
    """A hook only asks: its success does not show that the old engine is gone."""
    revives: ClassVar[bool] = False
    """An engine that dies is always started again by its own supervisor."""

    @abstractmethod
    async def restart(self, changeover: "Changeover") -> str:
        """Replace the engine and say what was done, or raise `RestartError`."""

    @abstractmethod
    async def check(self) -> str:
        """Say what a restart is known to be allowed, or raise `RestartError`. Never acts."""

    async def supervision(self) -> Supervision:
        """Ask the engine's own supervisor. Called once a minute, and more often in trouble."""
        return Supervision()
