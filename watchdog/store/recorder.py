"""Keeps rows, captures, evidence and epochs, off the event loop and within their limits."""

import asyncio
import codecs
import contextlib
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ..common.masking import mask_bytes
from ..common.metrics import Families
from ..common.private_files import write_private
from . import retention, text_files
from .age_clock import AgeClock, Moment
from .epochs import EpochWriter, LaunchRecord
from .held_requests import HeldRequests
from .records import Capture, ResponseRow
from .settings import CaptureSettings
from .writer import StoreWriter

MAX_WAITING_ROWS = 50_000
MAX_WAITING_CAPTURES = 256
MAX_WAITING_BYTES = 64 << 20
_TIDY_INTERVAL = 60.0
_PIECE = 256 << 10
_STATEMENT_SIZES = (64, 8, 1)
"""Rows per INSERT. Each statement takes the GIL once, so large ones disturb the relay less."""


class _Waiting(NamedTuple):
    size: int
    make: Callable[[], Capture]
    request: bytes
    keys: Collection[str]


@cache
def _insert_rows(count: int) -> str:
    """The SQL that inserts `count` rows, and looks up each one's epoch."""
    names = ResponseRow._fields
    epoch = "SELECT max(id) FROM epochs WHERE began_at <= column1 AND engine = column2"
    columns = ", ".join(
        f"coalesce(({epoch}), 0)" if name == "epoch" else f"column{number}"
        for number, name in enumerate(names, 1)
    )
    values = ", ".join([f"({', '.join('?' * len(names))})"] * count)
    return f"INSERT INTO responses ({', '.join(names)}) SELECT {columns} FROM (VALUES {values})"


def _json_string(data: bytes) -> msgspec.Raw:
    """UTF-8 as a JSON string. Decoded whole, one emoji would make it four times as large."""
    pieces = (data[at : at + _PIECE] for at in range(0, len(data), _PIECE))
    texts = codecs.iterdecode(pieces, "utf-8", "replace")
    return msgspec.Raw(b"".join([b'"', *(msgspec.json.encode(t)[1:-1] for t in texts), b'"']))


class Recorder:
    def __init__(
        self, state_dir: Path, settings: CaptureSettings, writer: StoreWriter, families: Families
    ) -> None:
        self.settings = settings
        self.held = HeldRequests(state_dir)
        self._state_dir = state_dir
        self._writer = writer
        self._clock = AgeClock(state_dir)
        dropped = families.counter(
            "store_dropped_records",
            "Response rows and captures that were not kept, because the disk failed or lagged.",
            "record",
        )
        self._dropped_rows = dropped.labels("response")
        self._dropped_captures = dropped.labels("capture")
        self._written_captures = families.counter("captures", "Captures that were written.")
        self._rows: list[ResponseRow] = []
        self._audits: deque[tuple[str, float, str]] = deque(maxlen=MAX_WAITING_CAPTURES)
        self._captures: deque[_Waiting] = deque()
        self._waiting_bytes = 0
        self._launches: dict[str, LaunchRecord] = {}
        self._behind: dict[str, Sequence[str]] = {}

    def add_row(self, row: ResponseRow) -> None:
        if len(self._rows) >= MAX_WAITING_ROWS:
            self._dropped_rows.inc()
        elif self.settings.max_rows:
            self._rows.append(row)

    def add_audit(self, engine: str, at: float, outcome: str) -> None:
        """Mark the row that was added with this time."""
        self._audits.append((outcome, at, engine))

    def add_capture(
        self, size: int, make: Callable[[], Capture], request: bytes, keys: Collection[str]
    ) -> None:
        """`make` runs in the store's thread, since masking a long prompt takes time."""
        if len(self._captures) >= MAX_WAITING_CAPTURES or self._waiting_bytes > MAX_WAITING_BYTES:
            self._dropped_captures.inc()
        elif self.settings.max_size:
            self._waiting_bytes += size
            self._captures.append(_Waiting(size, make, request, keys))

    def add_evidence(
        self, incident: str, slot: int, details: dict[str, Any], lines: list[str]
    ) -> None:
        values = (incident, slot, time.time(), msgspec.json.encode(details).decode())

        def store(connection: sqlite3.Connection) -> None:
            connection.execute("INSERT OR REPLACE INTO evidence VALUES (?, ?, ?, ?)", values)
            if lines and self.settings.keep_text:
                path = text_files.log_path(self._state_dir, incident, slot)
                write_private(path, msgspec.json.encode(lines))

        self._writer.keep(("evidence", incident, slot), store)

    def watch(self, engine: str, url: str, behind: Sequence[str] = ()) -> None:
        """Watch a router after the engines that are `behind` it."""
        now, self._behind[engine] = time.time(), behind
        self._writer.keep(
            ("watch", engine),
            lambda c: EpochWriter(c, self._state_dir).watch(engine, url, now, behind),
        )
        if launch := self._launches.get(engine):
            self._store_launch(engine, launch, surely_new=False)

    def add_launch(self, engine: str, launch: LaunchRecord) -> None:
        self._store_launch(engine, launch, surely_new=engine in self._launches)
        self._launches[engine] = launch

    def _store_launch(self, engine: str, launch: LaunchRecord, *, surely_new: bool) -> None:
        routers = {name: behind for name, behind in self._behind.items() if engine in behind}

        def store(connection: sqlite3.Connection) -> None:
            epochs = EpochWriter(connection, self._state_dir)
            epochs.start(engine, launch, surely_new=surely_new)
            for router, behind in routers.items():
                epochs.follow(router, behind, launch.at)

        self._writer.keep(("launch", engine, launch.at), store)

    async def run(self) -> None:
        await self._writer.attempt(lambda c: retention.reindex_captures(c, self._state_dir))
        tidied_at = -_TIDY_INTERVAL
        while True:
            await self.flush()
            if time.monotonic() - tidied_at >= _TIDY_INTERVAL:
                tidied_at = time.monotonic()
                await self._tidy()
            await asyncio.sleep(0.5)

    async def flush(self) -> None:
        rows, self._rows = self._rows, []
        audits = list(self._audits)
        self._audits.clear()
        moment = await self._clock.read()
        if rows and not await self._writer.attempt(partial(self._store_rows, rows, moment)):
            self._dropped_rows.inc(len(rows))
        if audits:
            await self._writer.attempt(partial(self._store_audits, audits))
        for _ in range(len(self._captures)):
            if not self._captures:
                return
            waiting = self._captures.popleft()
            self._waiting_bytes -= waiting.size
            stored = await self._writer.attempt(partial(self._store_capture, waiting))
            (self._written_captures if stored else self._dropped_captures).inc()

    def _store_rows(
        self, rows: list[ResponseRow], moment: Moment, connection: sqlite3.Connection
    ) -> None:
        done = 0
        for size in _STATEMENT_SIZES:
            while len(rows) - done >= size:
                values = list(chain.from_iterable(rows[done : done + size]))
                connection.execute(_insert_rows(size), values)
                done += size
        retention.trim_responses(connection, self.settings, moment)

    def _store_audits(
        self, audits: list[tuple[str, float, str]], connection: sqlite3.Connection
    ) -> None:
        connection.executemany("UPDATE responses SET audit = ? WHERE at = ? AND engine = ?", audits)
        self.held.announce()

    def _store_capture(self, waiting: _Waiting, connection: sqlite3.Connection) -> None:
        capture = waiting.make()
        if capture.held and self.settings.keep_prompts:
            request = _json_string(mask_bytes(waiting.request, waiting.keys))
            capture = msgspec.structs.replace(capture, request=request, held=False)
        data = msgspec.json.encode(capture)
        write_private(text_files.capture_path(self._state_dir, capture.id), data)
        if capture.held:
            self.held.add(capture.id, waiting.request, waiting.keys)
        retention.index_capture(connection, capture, len(data))
        retention.fit_captures(connection, self._state_dir, self.settings.max_size)

    async def _tidy(self) -> None:
        moment = await self._clock.read()

        def tidy(connection: sqlite3.Connection) -> None:
            retention.reindex_captures(connection, self._state_dir)
            retention.fit_captures(connection, self._state_dir, self.settings.max_size)
            retention.trim_responses(connection, self.settings, moment)
            retention.trim_history(connection)

        with contextlib.suppress(OSError):
            await asyncio.to_thread(
                retention.expire_text, self._state_dir, self.settings.max_age, moment
            )
            await asyncio.to_thread(self.held.tidy)
        await self._writer.attempt(tidy)
