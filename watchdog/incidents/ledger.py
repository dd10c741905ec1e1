"""The recent incidents, in memory. Every change is stored, and each fault is paged once."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import structlog
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from ..common.masking import one_line
from ..common.metrics import Families
from ..paging.page import Page, page_for
from ..paging.pager import Pager
from ..paging.settings import PagingSettings
from ..store.records import Event, Figures, Incident, IncidentKind, new_id
from ..store.writer import StoreWriter
from .condition import ConditionSource, EngineCondition

MAX_RECENT = 200
MAX_EVENTS = 100
MAX_TEXT = 1000

ACTION_WAIT = 1.0
"""How long a page waits to learn what is being done about its incident."""
MAX_UPDATES = 10
UPDATE_GAP = 1.0
"""How long an update waits for more news. The least time between two doubles from this."""

_log = structlog.get_logger()


class Ledger:
    def __init__(
        self,
        state_dir: Path,
        engines: Iterable[str],
        settings: PagingSettings,
        writer: StoreWriter,
        registry: CollectorRegistry,
        mask: Callable[[str], str],
    ) -> None:
        self.pager = Pager(settings, writer, Families(registry), self._note_delivery)
        self.state_dir = state_dir
        self.admin = ""
        """Where this machine reaches the admin listener."""
        self._writer = writer
        self._mask = mask
        self._recent: dict[str, Incident] = {}
        make = Families(registry, "engine", "kind")
        self._open_now = make.gauge("open_incidents", "Incidents that have not resolved yet.")
        self._opened = make.counter("incidents", "Incidents that were opened.")
        self._pages_now = make.gauge(
            "open_pages",
            "Faults that have not ended, by the incident that paged first. A spike and the "
            "corruption that explains it are one.",
        )
        self._pages = make.counter(
            "opened_pages", "Incidents that were opened and did not join the page of another."
        )
        for labels in product(engines, IncidentKind):
            for family in self._open_now, self._opened, self._pages_now, self._pages:
                family.labels(*labels)
        self._updated_at: dict[str, float] = {}
        self._conditions: dict[str, EngineCondition[Any] | None] = {}
        """What the source of each open incident said last."""

    def recent(self) -> list[Incident]:
        """Newest first."""
        return list(reversed(self._recent.values()))

    def get(self, incident_id: str) -> Incident | None:
        return self._recent.get(incident_id)

    def unresolved(self, engine: str | None = None, *kinds: IncidentKind) -> list[Incident]:
        return [
            incident
            for incident in self._recent.values()
            if incident.resolved_at is None
            and engine in (None, incident.engine)
            and (not kinds or incident.kind in kinds)
        ]

    def open_incident(self, engine: str, *kinds: IncidentKind) -> Incident | None:
        return next(iter(self.unresolved(engine, *kinds)), None)

    def sharing(self, incident: Incident) -> list[Incident]:
        """The incidents of the same fault, oldest first, this one among them."""
        found = [each for each in self._recent.values() if each.fault_id == incident.fault_id]
        return found or [incident]

    def resume(self, incidents: Iterable[Incident], outbox: list[tuple[str, Page]]) -> None:
        """Take over the previous process's incidents, and send the pages that it had not."""
        for incident in sorted(incidents, key=lambda incident: incident.opened_at):
            self._recent[incident.id] = incident
        for incident in self._recent.values():
            if self._leads(incident) and not self._is_over(incident):
                self._pages_now.labels(incident.engine, incident.kind).inc()
            if incident.update_due:
                self._schedule_update(incident)
            if incident.resolved_at is None:
                self._open_now.labels(incident.engine, incident.kind).inc()
                self.note(incident, "resumed", "The watchdog restarted, and took this over.")
            waiting = {name for name, page in outbox if page.incident == incident.id}
            self.pager.resume(self._page(incident), set(incident.receivers or ()) - waiting)
        for name, page in outbox:
            self.pager.send(page, [name])
        self.announce_all()

    def hand_over(self, source: ConditionSource[Any]) -> None:
        """Give a source the condition that the previous process left open, if it left one."""
        if (incident := self.open_incident(source.engine, source.kind)) is None:
            return
        try:
            earlier = EngineCondition(
                code=incident.reason_code,
                reason=incident.reason,
                figures=msgspec.convert(incident.figures, source.figures_type),
                began_at=time.monotonic() - max(0.0, time.time() - incident.began_at),
                diagnosis=incident.diagnosis,
                suspect=incident.suspect,
            )
            source.resume(earlier)
        except (ValueError, TypeError):
            self.resolve(incident, "Its stored figures cannot be read, so the fault may remain.")
        else:
            self._conditions[incident.id] = source.current()

    def reconcile(self, source: ConditionSource[Any]) -> None:
        """Open, restate or resolve the source's incident, so that it says what the source does."""
        found, incident = source.current(), self.open_incident(source.engine, source.kind)
        if found is None:
            if incident:
                self.resolve(incident, source.resolution())
        elif incident is None:
            incident = self.open(
                source.kind,
                source.engine,
                headline=found.headline,
                reason=found.reason,
                details=found.details,
                reason_code=found.code,
                action=source.action,
                figures=msgspec.to_builtins(found.figures),
                lasted=max(0.0, time.monotonic() - found.began_at),
                joins=source.same_fault(),
            )
            self._conditions[incident.id] = found
        elif found != (before := self._conditions.get(incident.id)):
            self._restate(incident, found)
            if not before or (before.code, before.update_key) != (found.code, found.update_key):
                if not before or before.reason != found.reason:
                    self.note(incident, "state", incident.summary)
                self.update(incident)

    def open(
        self,
        kind: IncidentKind,
        engine: str,
        *,
        headline: str,
        reason: str,
        reason_code: str,
        action: str,
        figures: Figures,
        lasted: float = 0.0,
        details: str = "",
        joins: Incident | None = None,
    ) -> Incident:
        """Open an incident. It is paged after `ACTION_WAIT`, or sooner by a call to `announce`.

        One that `joins` another updates that one's page, and pages only receivers that lack it.
        """
        now = time.time()
        incident = Incident(
            id=new_id("inc"),
            kind=kind,
            engine=engine,
            severity=self.pager.settings.severities[kind],
            summary=self.as_sentence(f"{headline}: {reason} {details}"),
            reason=self.as_sentence(reason),
            reason_code=reason_code,
            action=self.as_sentence(action),
            figures=figures,
            began_at=now - lasted,
            opened_at=now,
            joined=joins.fault_id if joins else None,
        )
        self._recent[incident.id] = incident
        self._forget_oldest()
        self._opened.labels(engine, kind).inc()
        self._open_now.labels(engine, kind).inc()
        self.note(incident, "opened", incident.summary)
        if joins:
            self.note(incident, "diagnosis", f"It shares the page of {joins.id}, as one fault.")
            self.note(joins, "diagnosis", f"{incident.id} shares this page. {incident.summary}")
            self.update(joins)
        else:
            self._pages.labels(engine, kind).inc()
            self._pages_now.labels(engine, kind).inc()
        _log.error("incident opened", id=incident.id, kind=kind.value, summary=incident.summary)
        asyncio.get_running_loop().call_later(ACTION_WAIT, self.announce, incident)
        return incident

    def announce(self, incident: Incident) -> None:
        paged: set[str] = set()
        for each in self.sharing(incident):
            if each.receivers is None:
                each.receivers = [name for name in self.pager.route(each) if name not in paged]
                self._writer.keep_incident(each)
                self.pager.send(self._page(each), each.receivers)
            paged.update(each.receivers)

    def announce_all(self) -> None:
        for incident in self.unresolved():
            self.announce(incident)

    def update(self, incident: Incident) -> None:
        """Send its page again to the receivers that have it. Close changes share one update."""
        for each in self.sharing(incident):
            if each.receivers and not each.update_due and each.updates < MAX_UPDATES:
                each.update_due = True
                self._writer.keep_incident(each)
                self._schedule_update(each)

    def resolve(self, incident: Incident, resolution: str) -> None:
        self.announce(incident)
        self._conditions.pop(incident.id, None)
        incident.resolved_at = max(time.time(), incident.opened_at)
        incident.resolution = self.as_sentence(resolution)
        self._open_now.labels(incident.engine, incident.kind).dec()
        self.note(incident, "resolved", resolution)
        _log.info("incident resolved", id=incident.id, summary=incident.resolution)
        if not self._is_over(incident):
            self.update(incident)
            return
        sharing = self.sharing(incident)
        self._pages_now.labels(sharing[0].engine, sharing[0].kind).dec()
        for each in sharing:
            self.pager.send(self._page(each), each.receivers or ())

    def add_to_summary(self, incident: Incident, text: str) -> None:
        """The text is never cut off, and those who have the page are told."""
        text = self.as_sentence(text)
        incident.summary = f"{one_line(incident.summary, max(MAX_TEXT - len(text) - 1, 80))} {text}"
        self.note(incident, "diagnosis", text)
        self.update(incident)

    def set_action(self, incident: Incident, action: str) -> None:
        incident.action = self.as_sentence(action)
        self._writer.keep_incident(incident)

    def note(self, incident: Incident, kind: str, text: str) -> None:
        incident.timeline.append(Event(time.time(), kind, self.as_sentence(text)))
        if len(incident.timeline) > MAX_EVENTS:
            # Drop from the middle, since the first and the latest events matter most.
            del incident.timeline[MAX_EVENTS // 2]
        self._writer.keep_incident(incident)

    def as_sentence(self, text: str) -> str:
        line = one_line(self._mask(text), MAX_TEXT)
        return line if line.endswith((".", "…", "!", "?")) else f"{line}."

    def store_again(self) -> None:
        for incident in self._recent.values():
            self._writer.keep_incident(incident)
        self.pager.store_again()

    def _restate(self, incident: Incident, found: EngineCondition[Any]) -> None:
        self._conditions[incident.id] = found
        incident.summary = self.as_sentence(f"{found.headline}: {found.reason} {found.details}")
        incident.reason, incident.reason_code = self.as_sentence(found.reason), found.code
        incident.figures = msgspec.to_builtins(found.figures)
        incident.diagnosis, incident.suspect = found.diagnosis, found.suspect
        self._writer.keep_incident(incident)

    def _leads(self, incident: Incident) -> bool:
        return self.sharing(incident)[0] is incident

    def _is_over(self, incident: Incident) -> bool:
        return all(each.resolved_at is not None for each in self.sharing(incident))

    def _forget_oldest(self) -> None:
        """An incident that has ended stays for as long as its page fires."""
        firing = {incident.fault_id for incident in self.unresolved()}
        ended = [
            known.id
            for known in self._recent.values()
            if known.fault_id not in firing
            or (known.resolved_at is not None and known.joined and not known.receivers)
        ]
        for known in ended[: max(0, len(self._recent) - MAX_RECENT)]:
            del self._recent[known]
            self._updated_at.pop(known, None)

    def _schedule_update(self, incident: Incident) -> None:
        since = time.monotonic() - self._updated_at.get(incident.id, -math.inf)
        wait = max(UPDATE_GAP, UPDATE_GAP * 2**incident.updates - since)
        asyncio.get_running_loop().call_later(wait, self._send_update, incident)

    def _send_update(self, incident: Incident) -> None:
        incident.update_due = False
        # After its resolve, an update would open the page again.
        if incident.id in self._recent and not self._is_over(incident):
            incident.updates += 1
            self._updated_at[incident.id] = time.monotonic()
            page = replace(self._page(incident), update=incident.updates, updated_at=time.time())
            self.pager.send(page, incident.receivers or ())
        self._writer.keep_incident(incident)

    def _note_delivery(self, incident_id: str, text: str) -> None:
        if incident := self.get(incident_id):
            self.note(incident, "page", text)

    def _page(self, incident: Incident) -> Page:
        return page_for(
            incident, self.sharing(incident), self.pager.settings, self.state_dir, self.admin
        )
