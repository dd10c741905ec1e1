"""Reading the store, whether the watchdog runs or not."""

import math
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import msgspec

from ..common.errors import UserError
from ..common.rate import Rate
from . import database, references, text_files
from .records import (
    BEHIND_KEY,
    CLEAN,
    Capture,
    CaptureSummary,
    Epoch,
    Evidence,
    Incident,
    ResponseRow,
)

MAX_MATCHES = 100
_MAX_SHARING = 20
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Selection:
    """Which responses or captures. `since` and `until` are both inclusive."""

    engine: str | None = None
    since: float | None = None
    until: float | None = None
    verdict: str | None = None
    cause: str | None = None
    min_tools: int | None = None
    """For responses only."""

    def sql(self) -> tuple[str, list[object]]:
        tests = {
            "engine = ?": self.engine,
            "at >= ?": self.since,
            "at <= ?": self.until,
            "verdict = ?": self.verdict,
            "cause = ?": self.cause,
            "tools >= ?": self.min_tools,
        }
        given = {test: value for test, value in tests.items() if value is not None}
        return " AND ".join(given) or "1", list(given.values())


EVERYTHING = Selection()


class Exposure(NamedTuple):
    """The responses of a time, the later turns of their conversations, and all those of a
    conversation in which one was shown wrong.
    """

    engines: Sequence[str]
    since: float
    until: float
    margin: float
    """How far before and after that time those other turns are looked for."""
    wrong: Sequence[str]
    """The outcomes of an audit that show a response to be wrong."""
    only_cached: bool
    """Leave out those that are known not to have read the cache."""

    def sql(self) -> tuple[str, list[object]]:
        engines = f"engine IN ({', '.join('?' * len(self.engines))})"
        during = f"{engines} AND at BETWEEN ? AND ?"
        among = f"conversation IN (SELECT conversation FROM responses WHERE {during}"
        is_wrong = f"audit IN ({', '.join('?' * len(self.wrong))})"
        test = (
            f"{during} AND (at BETWEEN ? AND ? OR {is_wrong} OR (at > ? AND {among}))"
            f" OR {among} AND {is_wrong}))"
        )
        if self.only_cached:
            test += " AND (cached_tokens IS NOT 0 OR audit IS NOT NULL)"
        time = self.since, self.until
        wider = (*self.engines, self.since - self.margin, self.until + self.margin)
        later = (self.until, *self.engines, *time)
        return test, [*wider, *time, *self.wrong, *later, *wider, *self.wrong]


class GroupCount(NamedTuple):
    key: Any
    """The value that the responses were grouped by."""
    bad: int
    total: int


class Store:
    """A read-only view, for the thread that opened it. Every call blocks.

    A missing, damaged or newer store raises `UserError`, which says what to do.
    """

    def __init__(self, connection: sqlite3.Connection, state_dir: Path) -> None:
        self._connection = connection
        self.state_dir = state_dir

    @classmethod
    @contextmanager
    def open(cls, state_dir: Path) -> Iterator[Self]:
        with database.for_command(state_dir) as connection:
            yield cls(connection, state_dir)

    def incidents(self, limit: int = 100, *, only_open: bool = False) -> list[Incident]:
        """Newest first."""
        where = "resolved_at IS NULL" if only_open else "1"
        rows = self._connection.execute(
            f"SELECT record FROM incidents WHERE {where} ORDER BY opened_at DESC, rowid DESC"
            " LIMIT ?",
            (limit,),
        )
        return [msgspec.json.decode(record, type=Incident) for (record,) in rows]

    def incident(self, incident_id: str) -> Incident | None:
        row = self._connection.execute(
            "SELECT record FROM incidents WHERE id = ?", (_normalize_id(incident_id),)
        ).fetchone()
        return msgspec.json.decode(row[0], type=Incident) if row else None

    def evidence(self, incident: Incident) -> list[Evidence]:
        """Oldest first: as the incident opened, then before each restart."""
        rows = self._connection.execute(
            "SELECT slot, at, details FROM evidence WHERE incident = ? ORDER BY at", (incident.id,)
        )
        found = []
        for slot, at, details in rows:
            log = _read(text_files.log_path(self.state_dir, incident.id, slot), list[str])
            found.append(Evidence(at=at, details=msgspec.json.decode(details), log=log or []))
        return found

    def outbox(self, page_type: type[_T]) -> list[tuple[str, _T]]:
        """The undelivered pages, oldest first, each with its receiver's name."""
        rows = self._connection.execute("SELECT receiver, page FROM outbox ORDER BY rowid")
        return [(receiver, msgspec.json.decode(page, type=page_type)) for receiver, page in rows]

    def captures(self, where: Selection = EVERYTHING, limit: int = 100) -> list[CaptureSummary]:
        """Newest first."""
        return self._captures(*where.sql(), limit)

    def captures_for(self, reference: str) -> list[CaptureSummary]:
        """Those with this response id, `X-Request-Id`, trace id or own id. Newest first."""
        test = "id = ? OR id IN (SELECT capture FROM capture_references WHERE digest = ?)"
        values: list[object] = [_normalize_id(reference), references.digest(reference)]
        return self._captures(test, values, MAX_MATCHES)

    def _captures(self, test: str, values: list[object], limit: int) -> list[CaptureSummary]:
        fields = CaptureSummary.__struct_fields__
        rows = self._connection.execute(
            f"SELECT {', '.join(fields)} FROM captures WHERE {test} ORDER BY at DESC LIMIT ?",
            (*values, limit),
        )
        return [CaptureSummary(**dict(zip(fields, row, strict=True))) for row in rows]

    def captures_of(self, incident: Incident, limit: int = 100) -> list[CaptureSummary]:
        """Its engine's captures from the time of the incident, those of its own cause first."""
        during = Selection(incident.engine, incident.began_at, incident.resolved_at)
        found = self.captures(during, limit=-1)
        return sorted(found, key=lambda capture: capture.cause != incident.reason_code)[:limit]

    def capture_counts(self, where: Selection, by: str = "cause") -> dict[str, int]:
        """How many captures there are for each value of the column `by`."""
        test, values = where.sql()
        query = f"SELECT {by}, count(*) FROM captures WHERE {test} GROUP BY 1 ORDER BY 1"
        return dict(self._connection.execute(query, values))

    def capture(self, capture_id: str) -> Capture | None:
        if not text_files.CAPTURE_ID.fullmatch(capture_id := _normalize_id(capture_id)):
            return None
        return _read(text_files.capture_path(self.state_dir, capture_id), Capture)

    def epochs(self, engine: str | None = None) -> list[Epoch]:
        """Oldest first."""
        test, values = Selection(engine).sql()
        return self._epochs(f"{test} ORDER BY id", values)

    def epoch_at(self, engine: str, at: float = math.inf) -> Epoch | None:
        """The epoch in force at that time; by default the latest."""
        found = self._epochs("engine = ? AND began_at <= ? ORDER BY id DESC LIMIT 1", [engine, at])
        return found[0] if found else None

    def engines(self) -> list[str]:
        rows = self._connection.execute("SELECT DISTINCT engine FROM epochs ORDER BY engine")
        return [engine for (engine,) in rows]

    def routers_before(self, engine: str) -> list[str]:
        """The routers whose latest epoch has this engine behind it."""
        latest = filter(None, map(self.epoch_at, self.engines()))
        return [epoch.engine for epoch in latest if engine in epoch.behind]

    def responses(self, where: Selection = EVERYTHING) -> Iterator[ResponseRow]:
        """Oldest first. The rows are read lazily."""
        return self._responses(*where.sql(), order="at")

    def responses_for(self, reference: str) -> list[ResponseRow]:
        """The rows of the response with this capture id, response id, request id or trace id.

        It has one for each relay that it passed. Raises `UserError` if several responses share it.
        """
        given = references.trace_id(reference) or _normalize_id(reference)
        test = "? IN (lower(response_id), lower(request_id), trace_id)"
        rows = list(islice(self._responses(test, [given], order="at DESC"), _MAX_SHARING))
        captures = () if rows else (self.capture(each.id) for each in self.captures_for(reference))
        for own in (capture.response for capture in captures if capture):
            rows.append(next(self.responses(Selection(own.engine, own.at, own.at)), own))
        if len(names := dict.fromkeys(row.response_id or str(row.at) for row in rows)) > 1:
            raise UserError(f"several responses have that id; give one of {', '.join(names)}")
        return rows

    def exposed(self, exposure: Exposure) -> Iterator[ResponseRow]:
        """By client. Those that were shown wrong lead, and then the oldest."""
        (test, values), first = exposure.sql(), exposure.wrong
        order = f"client, ifnull(audit, '') NOT IN ({', '.join('?' * len(first))}), at"
        return self._responses(test, [*values, *first], order=order)

    def exposed_counts(self, exposure: Exposure) -> list[tuple[int | None, str | None, int, int]]:
        """Each client and audit outcome, with the number of its bad and of all its responses."""
        test, values = exposure.sql()
        columns = f"client, audit, sum(verdict != '{CLEAN}'), count(*)"
        query = f"SELECT {columns} FROM responses WHERE {test} GROUP BY 1, 2 ORDER BY 1"
        return self._connection.execute(query, values).fetchall()

    def _responses(self, test: str, values: list[object], order: str) -> Iterator[ResponseRow]:
        query = (
            f"SELECT {', '.join(ResponseRow._fields)} FROM responses WHERE {test} ORDER BY {order}"
        )
        return map(ResponseRow._make, self._connection.execute(query, values))

    def counts(self, where: Selection = EVERYTHING) -> dict[int, Rate]:
        """The bad rate of each epoch that has responses."""
        return {epoch: Rate(bad, total) for epoch, bad, total in self._grouped("epoch", where)}

    def series(self, step: float, where: Selection) -> list[GroupCount]:
        """Oldest first. Each key is the start of a bucket of `step` seconds."""
        bucket = f"CAST(at / {float(step)} AS INTEGER) * {float(step)}"
        return list(map(GroupCount._make, self._grouped(bucket, where)))

    def _grouped(self, by: str, where: Selection) -> sqlite3.Cursor:
        test, values = where.sql()
        query = f"SELECT {by}, sum(verdict != '{CLEAN}'), count(*) FROM responses WHERE {test}"
        return self._connection.execute(f"{query} GROUP BY 1 ORDER BY 1", values)

    def _epochs(self, test: str, values: list[object]) -> list[Epoch]:
        fields, found = [name for name in Epoch.__struct_fields__ if name != "behind"], []
        query = f"SELECT {', '.join(fields)} FROM epochs WHERE {test}"
        for row in self._connection.execute(query, values):
            epoch = dict(zip(fields, row, strict=True))
            epoch |= {name: msgspec.json.decode(epoch[name]) for name in ("arguments", "changes")}
            epoch["behind"] = epoch["arguments"].pop(BEHIND_KEY, {})
            found.append(msgspec.convert(epoch, Epoch))
        return found


def _normalize_id(given: str) -> str:
    """Accept an id as it was pasted, with any case and surrounding spaces."""
    return given.strip().lower().encode(errors="replace").decode()


def _read(path: Path, shape: type[_T]) -> _T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError):
        raise UserError(f"{path} is damaged") from None
