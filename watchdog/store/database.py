"""The SQLite file: its schema, its versions, and how it is opened."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from ..common.errors import UserError

FILE_NAME = "incidents.db"
_APPLICATION_ID = 0x53475744  # "SGWD"
_BUSY_TIMEOUT = 5.0
_WRITER_CACHE_KIB = 256
"""The writer mostly appends. SQLite's default of 2 MiB fills over hours, and looks like a leak."""

_SINCE_3 = ("response_id", "request_id", "trace_id", "audit")
_ABSENT_BEFORE_3 = ", ".join(f"NULL AS {name}" for name in _SINCE_3)

# Entry N takes a file from version N to N + 1. A released entry is never edited: add another.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE incidents (
            id TEXT PRIMARY KEY, opened_at REAL NOT NULL, resolved_at REAL,
            record TEXT NOT NULL)""",
        "CREATE INDEX incidents_by_time ON incidents (opened_at)",
        """CREATE TABLE evidence (
            incident TEXT NOT NULL, slot INTEGER NOT NULL, at REAL NOT NULL, details TEXT NOT NULL,
            PRIMARY KEY (incident, slot))""",
        """CREATE TABLE outbox (
            receiver TEXT NOT NULL, incident TEXT NOT NULL, status TEXT NOT NULL,
            page TEXT NOT NULL, PRIMARY KEY (receiver, incident, status))""",
        """CREATE TABLE epochs (
            id INTEGER PRIMARY KEY AUTOINCREMENT, engine TEXT NOT NULL, began_at REAL NOT NULL,
            upstream TEXT NOT NULL, version TEXT, arguments TEXT NOT NULL, changes TEXT NOT NULL,
            note TEXT)""",
        "CREATE INDEX epochs_by_engine ON epochs (engine, id)",
        """CREATE TABLE responses (
            at REAL NOT NULL, engine TEXT NOT NULL, api TEXT NOT NULL, verdict TEXT NOT NULL,
            cause TEXT, concurrency INTEGER NOT NULL, rounds INTEGER, tools INTEGER NOT NULL,
            temperature REAL, prompt_tokens INTEGER, cached_tokens INTEGER,
            completion_tokens INTEGER, dp_rank INTEGER, conversation INTEGER,
            epoch INTEGER NOT NULL)""",
        "CREATE INDEX responses_by_time ON responses (at)",
        """CREATE TABLE captures (
            id TEXT PRIMARY KEY, at REAL NOT NULL, engine TEXT NOT NULL, verdict TEXT NOT NULL,
            cause TEXT NOT NULL, size INTEGER NOT NULL)""",
        "CREATE INDEX captures_by_time ON captures (at)",
    ),
    # None of these reads or rewrites a row, so the size of the store does not matter.
    (
        "ALTER TABLE responses ADD COLUMN client INTEGER",
        """CREATE TABLE capture_references (
            capture TEXT NOT NULL, digest BLOB NOT NULL, PRIMARY KEY (capture, digest))
            WITHOUT ROWID""",
        "CREATE INDEX capture_references_by_digest ON capture_references (digest)",
        """CREATE TRIGGER forget_references AFTER DELETE ON captures
            BEGIN DELETE FROM capture_references WHERE capture = old.id; END""",
    ),
    tuple(f"ALTER TABLE responses ADD COLUMN {name} TEXT" for name in _SINCE_3),
)

# Only a watchdog migrates the file, since one of an older release may still be using it. For a
# reader, these make a file of an older version look like the latest, without changing it.
_AS_LATEST = {
    1: (
        f"CREATE TEMP VIEW responses AS SELECT *, NULL AS client, {_ABSENT_BEFORE_3}"
        " FROM main.responses",
        "CREATE TEMP VIEW capture_references AS SELECT NULL AS capture, NULL AS digest WHERE 0",
    ),
    2: (f"CREATE TEMP VIEW responses AS SELECT *, {_ABSENT_BEFORE_3} FROM main.responses",),
}


class NewerStoreError(UserError):
    """A later release wrote the file. It is left exactly as it is."""


class ForeignFileError(sqlite3.DatabaseError):
    """A valid SQLite file that belongs to another program."""


def is_damage(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    damaged = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    return isinstance(error, ForeignFileError) or code in damaged


def open_for_writing(state_dir: Path, *, migrate: bool = True) -> sqlite3.Connection:
    """Create the store, or with `migrate` bring it to this release's version."""
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = state_dir / FILE_NAME
    if not path.exists():
        # SQLite gives its write-ahead log and index the same permissions as this file.
        path.touch(mode=0o600)
    connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT, isolation_level=None)
    try:
        version = _version(connection, path)
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute(f"PRAGMA journal_size_limit = {8 * 2**20}")
        connection.execute(f"PRAGMA cache_size = -{_WRITER_CACHE_KIB}")
        if version == 0 or (migrate and version < len(MIGRATIONS)):
            _migrate(connection, path)
    except BaseException:
        connection.close()
        raise
    return connection


def open_for_reading(state_dir: Path) -> sqlite3.Connection:
    path = (state_dir / FILE_NAME).absolute()
    try:
        return _read_only(path, "mode=ro")
    except sqlite3.OperationalError:
        # A reader must create an index of the write-ahead log, which a full or read-only disk
        # forbids. If that log is empty, the main file holds everything and can be read alone.
        log = Path(f"{path}-wal")
        if log.exists() and log.stat().st_size:
            raise
        return _read_only(path, "immutable=1")


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    try:
        yield
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


@contextmanager
def for_command(state_dir: Path, *, write: bool = False) -> Iterator[sqlite3.Connection]:
    """Open an existing store, in a transaction if `write`. Any failure raises `UserError`."""
    path = state_dir / FILE_NAME
    try:
        if not path.exists():
            raise UserError(f"there is no store in {state_dir}; has a watchdog run with it?")
        if not os.access(path, os.R_OK):
            raise UserError(f"cannot read {path}; run this as the watchdog's own user")
        connection = (
            open_for_writing(state_dir, migrate=False) if write else open_for_reading(state_dir)
        )
        with closing(connection), transaction(connection) if write else nullcontext():
            yield connection
    except (sqlite3.Error, OSError) as error:
        if is_damage(error):
            raise UserError(
                f"{path} is damaged ({error}); the watchdog sets it aside and begins a new one"
            ) from None
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot {'write' if write else 'read'} {path}: {cause}") from None


def set_aside(state_dir: Path) -> Path:
    """Rename a damaged store and its write-ahead log, and return the new name."""
    path = state_dir / FILE_NAME
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    aside, number = Path(f"{path}.damaged-{stamp}"), 1
    while aside.exists():
        number += 1
        aside = Path(f"{path}.damaged-{stamp}-{number}")
    # Move the log first: if it were left behind, it would be applied to the new file.
    for suffix in ("-wal", "-shm", ""):
        if (part := Path(f"{path}{suffix}")).exists():
            part.rename(f"{aside}{suffix}")
    return aside


def _read_only(path: Path, how: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        f"{path.as_uri()}?{how}", uri=True, timeout=_BUSY_TIMEOUT, isolation_level=None
    )
    try:
        if (version := _version(connection, path)) in _AS_LATEST:
            connection.execute("PRAGMA temp_store = MEMORY")
            for statement in _AS_LATEST[version]:
                connection.execute(statement)
        elif version < len(MIGRATIONS):
            raise UserError(
                f"{path} has schema version {version}; start the watchdog once to bring it to "
                f"version {len(MIGRATIONS)}"
            )
    except BaseException:
        connection.close()
        raise
    return connection


def _version(connection: sqlite3.Connection, path: Path) -> int:
    version, application, tables = connection.execute(
        "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_user_version, pragma_application_id"
    ).fetchone()
    if application != _APPLICATION_ID and tables:
        raise ForeignFileError("it is another program's database")
    if version > len(MIGRATIONS):
        raise NewerStoreError(
            f"{path} has schema version {version} and this release knows {len(MIGRATIONS)}; "
            "use a newer sglang-watchdog, or move the file away"
        )
    return int(version)


def _migrate(connection: sqlite3.Connection, path: Path) -> None:
    with transaction(connection):
        # Read again under the lock: another process may have been quicker.
        for statements in MIGRATIONS[_version(connection, path) :]:
            for statement in statements:
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
