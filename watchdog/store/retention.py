"""Keeps the store within its limits, and deletes its text on request. Every function blocks."""

import contextlib
import os
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..common.errors import UserError
from . import database, references, text_files
from .age_clock import DAY, Moment
from .reader import Store
from .records import Capture
from .settings import CaptureSettings

MAX_CAPTURES = 10_000
MAX_INCIDENTS = 1000
MAX_EPOCHS_PER_ENGINE = 500

_PERIOD = 600
_ROWS_PER_STEP = 20_000


class Purged(NamedTuple):
    captures: int
    logs: int
    size: int


class CaptureGroup(NamedTuple):
    """The captures of one engine and cause from one period of ten minutes."""

    engine: str
    cause: str
    period: int
    captures: int
    size: int


def to_evict(
    groups: Sequence[CaptureGroup], max_size: int, max_count: int
) -> Counter[CaptureGroup]:
    """Choose how many captures to delete from each group.

    They come from the busiest ten minutes of the engine and cause that take the most room, so a
    flood of one cause does not push out the captures of others.
    """
    kinds: dict[tuple[str, str], Counter[CaptureGroup]] = defaultdict(Counter)
    sizes: Counter[tuple[str, str]] = Counter()
    counts: Counter[tuple[str, str]] = Counter()
    for group in sorted(groups, key=lambda group: group.period):
        kind = (group.engine, group.cause)
        kinds[kind][group] = group.captures
        sizes[kind] += group.size
        counts[kind] += group.captures
    evicted: Counter[CaptureGroup] = Counter()
    while (is_too_large := sizes.total() > max_size) or counts.total() > max_count:
        [(kind, _)] = (sizes if is_too_large else counts).most_common(1)
        [(group, left)] = kinds[kind].most_common(1)
        kinds[kind][group] -= 1
        sizes[kind] -= (
            group.size * left // group.captures - group.size * (left - 1) // group.captures
        )
        counts[kind] -= 1
        evicted[group] += 1
    return evicted


def index_capture(connection: sqlite3.Connection, capture: Capture, size: int) -> None:
    response = capture.response
    connection.execute(
        "INSERT OR REPLACE INTO captures VALUES (?, ?, ?, ?, ?, ?)",
        (capture.id, response.at, response.engine, response.verdict, response.cause or "", size),
    )
    known = capture.references
    connection.executemany(
        "INSERT OR IGNORE INTO capture_references VALUES (?, ?)",
        [
            (capture.id, references.digest(each))
            for each in (*known.response_ids, *known.request_ids, *known.trace_ids)
        ],
    )


def reindex_captures(connection: sqlite3.Connection, state_dir: Path) -> None:
    """Make the index agree with the files, after a crash or when a new database has begun."""
    files = 0
    for entry in text_files.listed(state_dir, text_files.CAPTURES):
        known = "SELECT 1 FROM captures WHERE id = ?"
        if entry.name.endswith(".part"):
            Path(entry).unlink(missing_ok=True)
        elif connection.execute(known, (entry.name.removesuffix(".json"),)).fetchone():
            files += 1
        else:
            # One that cannot be read is left for `expire_text`.
            with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeError):
                data = Path(entry).read_bytes()
                index_capture(connection, msgspec.json.decode(data, type=Capture), len(data))
                files += 1
    if connection.execute("SELECT count(*) FROM captures").fetchone() != (files,):
        folder = state_dir / text_files.CAPTURES
        indexed = connection.execute("SELECT id FROM captures")
        gone = [found for (found,) in indexed if not os.path.exists(f"{folder}/{found}.json")]
        _delete_captures(connection, state_dir, gone)


def fit_captures(connection: sqlite3.Connection, state_dir: Path, max_size: int) -> None:
    over = "SELECT total(size) > ? OR count(*) > ? FROM captures"
    period = f"CAST(at / {_PERIOD} AS INTEGER)"
    groups = f"SELECT engine, cause, {period}, count(*), sum(size) FROM captures GROUP BY 1, 2, 3"
    oldest = (
        "SELECT id FROM captures WHERE engine = ? AND cause = ? AND at >= ? AND at < ?"
        " ORDER BY at LIMIT ?"
    )
    # A group's oldest captures may be smaller than its mean, so one round may not be enough.
    while connection.execute(over, (min(max_size, 2**62), MAX_CAPTURES)).fetchone()[0]:
        found = list(map(CaptureGroup._make, connection.execute(groups)))
        # Make a little more room than is needed, or every new capture would cost this search.
        evicted = to_evict(found, int(max_size * 0.95), int(MAX_CAPTURES * 0.95))
        ids = []
        for group, count in evicted.items():
            during = group.period * _PERIOD, (group.period + 1) * _PERIOD
            rows = connection.execute(oldest, (group.engine, group.cause, *during, count))
            ids += [capture_id for (capture_id,) in rows]
        if not ids:
            return
        _delete_captures(connection, state_dir, ids)


def expire_text(state_dir: Path, max_age: float, moment: Moment) -> None:
    """Delete old text. It uses only the files, so it works even if the database does not."""
    cutoff, spared = moment.expiry(max_age)
    for folder in (text_files.CAPTURES, text_files.LOGS):
        for entry in text_files.listed(state_dir, folder):
            with contextlib.suppress(FileNotFoundError):
                at = entry.stat().st_mtime
                if at < cutoff and not any(first <= at <= last for first, last in spared):
                    os.unlink(entry)
                elif moment.is_sure and at > moment.now + DAY:
                    os.utime(entry, (moment.now, moment.now))


def trim_responses(
    connection: sqlite3.Connection, settings: CaptureSettings, moment: Moment
) -> None:
    """Change a bounded number of rows, so that a page never waits long for the store."""
    connection.execute(
        "DELETE FROM responses WHERE rowid IN (SELECT rowid FROM responses"
        " WHERE rowid <= (SELECT max(rowid) FROM responses) - ? LIMIT ?)",
        (min(settings.max_rows, 2**62), _ROWS_PER_STEP),
    )
    cutoff, spared = moment.expiry(settings.max_row_age)
    connection.execute(
        "DELETE FROM responses WHERE rowid IN (SELECT rowid FROM responses WHERE at < ?"
        f"{' AND at NOT BETWEEN ? AND ?' * len(spared)} LIMIT ?)",
        (cutoff, *chain.from_iterable(spared), _ROWS_PER_STEP),
    )
    if moment.is_sure:
        for table, column in (("responses", "at"), ("captures", "at"), ("epochs", "began_at")):
            connection.execute(
                f"UPDATE {table} SET {column} = ? WHERE rowid IN"
                f" (SELECT rowid FROM {table} WHERE {column} > ? LIMIT ?)",
                (moment.now, moment.now + DAY, _ROWS_PER_STEP),
            )


def trim_history(connection: sqlite3.Connection) -> None:
    """Delete the oldest incidents and epochs. Age goes by rowid, which no clock can disturb."""
    connection.execute(
        "DELETE FROM incidents WHERE id IN (SELECT id FROM incidents"
        " WHERE resolved_at IS NOT NULL ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
        (MAX_INCIDENTS,),
    )
    connection.execute("DELETE FROM evidence WHERE incident NOT IN (SELECT id FROM incidents)")
    connection.execute(
        "DELETE FROM epochs WHERE id IN (SELECT id FROM (SELECT id, row_number()"
        " OVER (PARTITION BY engine ORDER BY id DESC) AS place FROM epochs) WHERE place > ?)",
        (MAX_EPOCHS_PER_ENGINE,),
    )


def purge(state_dir: Path) -> Purged:
    """Delete every capture and stored log line, even when the database is unusable."""
    try:
        captures = list(text_files.listed(state_dir, text_files.CAPTURES))
        logs = list(text_files.listed(state_dir, text_files.LOGS))
        size = 0
        for entry in captures + logs:
            with contextlib.suppress(FileNotFoundError):
                size += entry.stat().st_size
                os.unlink(entry)
    except OSError as error:
        raise UserError(f"cannot delete {error.filename}: {error.strerror}") from None
    try:
        with database.for_command(state_dir, write=True) as connection:
            gone = [found.id for found in Store(connection, state_dir).captures(limit=-1)]
            _delete_captures(connection, state_dir, gone)
    except UserError:
        # The index holds no text and the watchdog rebuilds it, so report only a wrong directory.
        if not captures and not logs and not (state_dir / database.FILE_NAME).exists():
            raise
    return Purged(len(captures), len(logs), size)


def _delete_captures(connection: sqlite3.Connection, state_dir: Path, ids: list[str]) -> None:
    for capture_id in ids:
        text_files.capture_path(state_dir, capture_id).unlink(missing_ok=True)
    connection.executemany("DELETE FROM captures WHERE id = ?", [(found,) for found in ids])
