"""What a check says is wrong with an engine that still serves. The ledger makes incidents of it."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from ..store.records import Incident, IncidentKind

F = TypeVar("F", bound=Struct)


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineCondition(Generic[F]):
    code: str
    headline: str = ""
    reason: str
    figures: F
    """They go on the page. They are also stored, so never rename a field."""
    began_at: float
    """A reading of `time.monotonic`."""
    details: str = ""
    """The sentences that follow the reason in the incident's summary."""
    diagnosis: str = ""
    suspect: str = ""
    update_key: object = None
    """The page is updated when this or the code changes. Other changes are only stored."""


class ConditionSource(Protocol[F]):
    """One check of one engine."""

    engine: str
    kind: IncidentKind
    figures_type: type[F]
    action: str
    """What a new incident says is being done."""

    def current(self) -> EngineCondition[F] | None: ...

    def resume(self, earlier: EngineCondition[F]) -> None:
        """Hold on to what an earlier process found, until there is evidence that it has ended."""

    def resolution(self) -> str:
        """A sentence on why there is no condition any more."""

    def same_fault(self) -> Incident | None:
        """The open incident whose page a new one should share."""
