"""The interface that every restarter implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from ..policy import SupervisorStatus
from ..replacement import Replacement


@dataclass(frozen=True, slots=True)
class Supervision:
    status: SupervisorStatus = SupervisorStatus.UNKNOWN
    instance: str | None = None
    """An identifier that differs for each launch of the engine."""


class Restarter(ABC):
    name: ClassVar[str]
    is_hook: ClassVar[bool] = False
    """A hook only requests a restart, so its success does not show that the old engine is gone."""
    always_restarts_dead_engine: ClassVar[bool] = False
    """Whether the engine's own supervisor starts it again whenever it dies."""

    @abstractmethod
    async def restart(self, replacement: Replacement) -> str:
        """Replace the engine and say what was done, or raise `RestartError`."""

    @abstractmethod
    async def check(self) -> str:
        """Say which permissions were verified, or raise `RestartError`. It changes nothing."""

    async def supervision(self) -> Supervision:
        """Ask the engine's supervisor: once a minute, or each second while it is not ready."""
        return Supervision()
