"""Keeps the store within its limits, and deletes its text on request. It all blocks."""

import contextlib
import sqlite3
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..common.errors import UserError
from . import database, text_files
from .records import Capture, CaptureSummary
from .settings import CaptureSettings
from .store import Store

MAX_CAPTURES = 10_000
MAX_INCIDENTS = 1000
MAX_EPOCHS_PER_ENGINE = 500

_PERIOD = 600
_ROWS_PER_STEP = 20_000


class Purged(NamedTuple):
    captures: int
    logs: int
    size: int


def to_evict(captures: Sequence[CaptureSummary], max_size: int, max_count: int) -> list[str]:
    """Which captures must go, so that a flood pushes out only its own.

    The kind that takes the most room pays, from its busiest ten minutes, oldest first.
    """
    kinds: dict[tuple[str, str], dict[float, deque[CaptureSummary]]] = defaultdict(dict)
    sizes: Counter[tuple[str, str]] = Counter()
    counts: Counter[tuple[str, str]] = Counter()
    for capture in sorted(captures, key=lambda capture: capture.at):
        kind = (capture.engine, capture.cause)
        kinds[kind].setdefault(capture.at // _PERIOD, deque()).append(capture)
        sizes[kind] += capture.size
        counts[kind] += 1
    evicted = []
    while (is_too_large := sizes.total() > max_size) or counts.total() > max_count:
        [(kind, _)] = (sizes if is_too_large else counts).most_common(1)
        capture = max(kinds[kind].values(), key=len).popleft()
        sizes[kind] -= capture.size
        counts[kind] -= 1
        evicted.append(capture.id)
    return evicted


def index_capture(connection: sqlite3.Connection, capture: Capture, size: int) -> None:
    response = capture.response
    connection.execute(
        "INSERT OR REPLACE INTO captures VALUES (?, ?, ?, ?, ?, ?)",
        (capture.id, response.at, response.engine, response.verdict, response.cause or "", size),
    )


def reindex_captures(connection: sqlite3.Connection, state_dir: Path) -> None:
    """Make the index agree with the files, after a crash or when a new database has begun."""
    unseen = {found for (found,) in connection.execute("SELECT id FROM captures")}
    for path in text_files.listed(state_dir, text_files.CAPTURES):
        if path.stem in unseen:
            unseen.remove(path.stem)
        elif path.suffix == ".part":
            path.unlink(missing_ok=True)
        else:
            # One that cannot be read is left for `expire`.
            with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeError):
                data = path.read_bytes()
                index_capture(connection, msgspec.json.decode(data, type=Capture), len(data))
    _delete_captures(connection, state_dir, list(unseen))


def fit_captures(connection: sqlite3.Connection, state_dir: Path, max_size: int) -> None:
    size, count = connection.execute("SELECT total(size), count(*) FROM captures").fetchone()
    if size > max_size or count > MAX_CAPTURES:
        # Make a little more room than is needed, or every new capture would cost this search.
        captures = Store(connection, state_dir).captures(limit=-1)
        evicted = to_evict(captures, int(max_size * 0.95), int(MAX_CAPTURES * 0.95))
        _delete_captures(connection, state_dir, evicted)


def expire_text(state_dir: Path, max_age: float, now: float) -> None:
    """This needs no database, so text grows no older than its limit whatever befalls that."""
    for folder in (text_files.CAPTURES, text_files.LOGS):
        for path in text_files.listed(state_dir, folder):
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime < now - max_age:
                    path.unlink()


def trim_responses(connection: sqlite3.Connection, settings: CaptureSettings, now: float) -> None:
    """One bounded step, so that a page never waits long for the store."""
    connection.execute(
        "DELETE FROM responses WHERE rowid IN (SELECT rowid FROM responses"
        " WHERE rowid <= (SELECT max(rowid) FROM responses) - ? LIMIT ?)",
        (min(settings.max_rows, 2**62), _ROWS_PER_STEP),
    )
    connection.execute(
        "DELETE FROM responses WHERE rowid IN (SELECT rowid FROM responses WHERE at < ? LIMIT ?)",
        (now - settings.max_row_age, _ROWS_PER_STEP),
    )


def trim_history(connection: sqlite3.Connection) -> None:
    connection.execute(
        "DELETE FROM incidents WHERE id IN (SELECT id FROM incidents"
        " WHERE resolved_at IS NOT NULL ORDER BY opened_at DESC LIMIT -1 OFFSET ?)",
        (MAX_INCIDENTS,),
    )
    connection.execute("DELETE FROM evidence WHERE incident NOT IN (SELECT id FROM incidents)")
    connection.execute(
        "DELETE FROM epochs WHERE id IN (SELECT id FROM (SELECT id, row_number()"
        " OVER (PARTITION BY engine ORDER BY id DESC) AS place FROM epochs) WHERE place > ?)",
        (MAX_EPOCHS_PER_ENGINE,),
    )


def purge(state_dir: Path) -> Purged:
    """Delete every capture and stored log line, even when the database is beyond use."""
    try:
        captures = text_files.listed(state_dir, text_files.CAPTURES)
        logs = text_files.listed(state_dir, text_files.LOGS)
        size = 0
        for path in captures + logs:
            with contextlib.suppress(FileNotFoundError):
                size += path.stat().st_size
                path.unlink()
    except OSError as error:
        raise UserError(f"cannot delete {error.filename}: {error.strerror}") from None
    try:
        with (
            database.for_command(state_dir, write=True) as connection,
            database.transaction(connection),
        ):
            gone = [found.id for found in Store(connection, state_dir).captures(limit=-1)]
            _delete_captures(connection, state_dir, gone)
    except UserError:
        # The index holds no text, and the watchdog mends it. But a wrong directory must not pass.
        if not captures and not logs and not (state_dir / database.FILE_NAME).exists():
            raise
    return Purged(len(captures), len(logs), size)


def _delete_captures(connection: sqlite3.Connection, state_dir: Path, ids: list[str]) -> None:
    for capture_id in ids:
        text_files.capture_path(state_dir, capture_id).unlink(missing_ok=True)
    connection.executemany("DELETE FROM captures WHERE id = ?", [(found,) for found in ids])
