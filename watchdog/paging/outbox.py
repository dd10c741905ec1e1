"""Delivers one receiver's pages in order, until each has arrived.

A page that the receiver rejects is set aside, so that it blocks no other. It is sent again when the
receiver's settings change or the watchdog starts, since a wrong key or secret is rejected too.
"""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable

import structlog

from ..common.aio import sleep_or_wake
from ..common.metrics import Families
from ..store.writer import StoreWriter
from .delivery import DeliveryResult, deliver
from .page import Page
from .receivers.alertmanager import REPEAT_RESOLVED_FOR
from .settings import PagingSettings, ReceiverSettings

MAX_PAGES = 200
FIRST_DELAY = 1.0
MAX_DELAY = 60.0

# A page is stored before it is sent, so that its resolve survives a crash. A stalled disk may
# hold it up for no longer than this.
_STORE_TIME_LIMIT = 1.0

_log = structlog.get_logger()


def back_off(failures: int, retry_after: float, jitter: float) -> float:
    """Seconds until the next attempt. `jitter`, from 0 to 1, spreads out a fleet's retries."""
    delay = min(FIRST_DELAY * 2.0 ** min(failures - 1, 30), MAX_DELAY)
    return max(delay * (1 - jitter / 4), retry_after)


class OutboxMetrics:
    def __init__(self, make: Families) -> None:
        self.deliveries = make.counter(
            "page_deliveries",
            "Attempts to deliver a page, by outcome: delivered, failed (it is kept) or dropped "
            "(it is not).",
            "receiver",
            "outcome",
        )
        self.outbox_pages = make.gauge(
            "outbox_pages", "Pages that wait to be delivered.", "receiver"
        )
        self.outbox_age = make.gauge(
            "outbox_oldest_age_seconds",
            "How long the oldest undelivered page has waited, or 0 when there is none.",
            "receiver",
        )


class Outbox:
    def __init__(
        self,
        name: str,
        receiver: ReceiverSettings,
        settings: PagingSettings,
        writer: StoreWriter,
        metrics: OutboxMetrics,
        note: Callable[[str, str], None],
    ) -> None:
        """`note` takes an incident's id and a line for its timeline."""
        self.name = name
        self.receiver = receiver
        self.pages: deque[Page] = deque()
        self.problem: str | None = None
        self._settings = settings
        self._writer = writer
        self._metrics = metrics
        self._note = note
        self._rejected: dict[tuple[str, str], str] = {}
        """Why each page was set aside, by its incident and key. It stays among `pages`."""
        self._sending: Page | None = None
        self._clock_ahead = time.time() - time.monotonic()
        self._repeated: dict[str, Page] = {}
        self._repeated_at = -float("inf")
        self._failures = 0
        self._has_work = asyncio.Event()
        self._was_changed = asyncio.Event()
        for outcome in ("delivered", "failed", "dropped"):
            metrics.deliveries.labels(name, outcome)
        metrics.outbox_pages.labels(name).set_function(lambda: len(self.pages))
        metrics.outbox_age.labels(name).set_function(self._oldest_age)

    @property
    def next_page(self) -> Page | None:
        return next((page for page in self.pages if not self._is_rejected(page)), None)

    @property
    def rejection(self) -> str | None:
        """Why the oldest of the pages that are set aside was rejected."""
        return next(iter(self._rejected.values()), None)

    def reconfigure(self, receiver: ReceiverSettings, settings: PagingSettings) -> None:
        if receiver != self.receiver:
            self._rejected.clear()
            if self._failures:
                self._was_changed.set()
        self.receiver, self._settings = receiver, settings
        self._has_work.set()

    def add(self, page: Page) -> None:
        if page.update:
            if not self.receiver.updates:
                self._writer.delete_page(self.name, page.incident, page.key)
                return
            # An update says all that the earlier ones do.
            for waiting in self._pages_of(page.incident):
                if waiting.update and waiting is not self._sending:
                    self._remove(waiting)
        self.pages.append(page)
        self.store(page)
        if len(self.pages) > MAX_PAGES:
            self._make_room()
        self._has_work.set()

    def store(self, page: Page) -> None:
        self._writer.keep_page(self.name, page.incident, page.key, page)

    def repeat(self, page: Page) -> None:
        """Keep resending a delivered page to Alertmanager, which would otherwise expire it."""
        if self.receiver.type == "alertmanager":
            self._repeated[page.incident] = page

    def close(self) -> None:
        for page in list(self.pages):
            self._drop(page, "it is no longer a receiver")
        self._metrics.outbox_pages.remove(self.name)
        self._metrics.outbox_age.remove(self.name)

    async def run(self) -> None:
        while True:
            try:
                for page in list(self.pages):
                    if self._is_rejected(page) and self._ended_long_ago(page):
                        self._drop(page, "its incident ended long ago")
                self._sending = self.next_page
                await (self._send(self._sending) if self._sending else self._idle())
            except Exception as error:
                # Log only the type, since the message might hold the URL.
                _log.error("paging failed", receiver=self.name, error=type(error).__name__)
                await asyncio.sleep(MAX_DELAY)

    async def _send(self, page: Page) -> None:
        # Its firing page may have arrived, so a resolve is always worth one attempt.
        if self._ended_long_ago(page) and (self._failures or not page.resolved_at):
            self._drop(page, "its incident ended long ago")
            return
        await self._writer.flush(_STORE_TIME_LIMIT)
        receiver = self.receiver
        attempt = await self._attempt(page)
        if attempt.problem is None:
            # Sent after this one, an earlier page could reopen an incident that has resolved.
            same = self._pages_of(page.incident)
            for earlier in same[: same.index(page)]:
                self._drop(earlier, "it was rejected, and a later one has arrived")
            self._remove(page)
            self.repeat(page)
            self._metrics.deliveries.labels(self.name, "delivered").inc()
            self._note(page.incident, f"The {page.stage} page reached {self.name}.")
            _log.info("paged", receiver=self.name, incident=page.incident, status=page.stage)
        elif attempt.rejected:
            if receiver == self.receiver:  # Otherwise the new settings get their own attempt.
                self._set_aside(page, attempt.problem)
        else:
            self._failures += 1
            self._metrics.deliveries.labels(self.name, "failed").inc()
            if self._failures == 1:
                text = f"The {page.stage} page has not reached {self.name}: {attempt.problem}."
                self._note(page.incident, f"{text} It will be tried again.")
            delay = back_off(self._failures, attempt.retry_after, random.random())
            await sleep_or_wake(self._was_changed, delay)

    def _set_aside(self, page: Page, problem: str) -> None:
        self._rejected[page.incident, page.key] = problem
        self._failures = 0
        self._stop_repeating(page)
        self._metrics.deliveries.labels(self.name, "failed").inc()
        text = f"The {page.stage} page was rejected by {self.name}: {problem}."
        self._note(page.incident, f"{text} It is sent again when that receiver's settings change.")

    async def _idle(self) -> None:
        interval = self._settings.resend_interval
        wait = self._repeated_at + interval - time.monotonic()
        if wait > 0 or not self._repeated:
            await sleep_or_wake(self._has_work, wait if self._repeated else interval)
            return
        self._repeated_at = time.monotonic()
        for page in list(self._repeated.values()):
            is_over = page.resolved_at and time.time() > page.resolved_at + REPEAT_RESOLVED_FOR
            if is_over or self.receiver.type != "alertmanager":
                del self._repeated[page.incident]
            elif (attempt := await self._attempt(page)).problem:
                self._metrics.deliveries.labels(self.name, "failed").inc()
                self._repeated_at = time.monotonic() + max(0, attempt.retry_after - interval)
                return

    async def _attempt(self, page: Page) -> DeliveryResult:
        attempt = await deliver(page, self.receiver, self._settings)
        if attempt.problem and attempt.problem != self.problem:
            _log.warning("a receiver fails", receiver=self.name, problem=attempt.problem)
        self.problem = attempt.problem
        return attempt

    def _pages_of(self, incident: str | None) -> list[Page]:
        return [page for page in self.pages if page.incident == incident]

    def _is_rejected(self, page: Page) -> bool:
        return (page.incident, page.key) in self._rejected

    def _ended_long_ago(self, page: Page) -> bool:
        """Whether to give up on a page, because its incident resolved over `retry_for` ago."""
        ends = [other.resolved_at for other in self._pages_of(page.incident)]
        now = min(
            time.time(), time.monotonic() + self._clock_ahead
        )  # In case the clock jumps ahead.
        return any(end and now > end + self._settings.retry_for for end in ends)

    def _make_room(self) -> None:
        """Drop the oldest resolved incident, unless a page of it may be in flight."""
        busy = self._sending.incident if self._sending else None
        ended = [page.incident for page in self.pages if page.resolved_at]
        victim = next((found for found in ended if found != busy), None)
        for page in self._pages_of(victim):
            self._drop(page, "the outbox is full")

    def _stop_repeating(self, undelivered: Page) -> None:
        if not undelivered.update:  # The page that it would have updated still fires.
            self._repeated.pop(undelivered.incident, None)

    def _drop(self, page: Page, why: str) -> None:
        self._remove(page)
        self._stop_repeating(page)
        self._metrics.deliveries.labels(self.name, "dropped").inc()
        self._note(page.incident, f"The {page.stage} page to {self.name} was dropped: {why}.")
        _log.error("a page was dropped", receiver=self.name, incident=page.incident, why=why)

    def _remove(self, page: Page) -> None:
        if page is self._sending:
            self._failures = 0
        self._rejected.pop((page.incident, page.key), None)
        self.pages.remove(page)
        self._writer.delete_page(self.name, page.incident, page.key)

    def _oldest_age(self) -> float:
        # Copy the queue, since a scrape may call this from another thread.
        oldest = list(self.pages)[:1]
        return max(0.0, time.time() - oldest[0].at) if oldest else 0.0
