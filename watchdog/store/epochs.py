"""Config epochs: what an engine ran with, and what changed."""

import math
import sqlite3
import time
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ..common.errors import UserError
from ..common.masking import mask, one_line
from . import database
from .reader import Store
from .records import BEHIND_KEY, ArgumentChange, Epoch, ServerEpoch

MAX_NOTE = 500

# The engine picks these anew at each start, so they show a restart but no change of settings.
_PER_LAUNCH = frozenset({"random_seed", "nccl_port", "startup_time"})


class LaunchRecord(NamedTuple):
    at: float
    version: str | None
    arguments: dict[str, Any]


def changes(before: Epoch, after: Epoch) -> list[ArgumentChange]:
    found = _differences(before.server, after.server, "")
    if before.behind and before.behind.keys() != after.behind.keys():
        found.append(ArgumentChange("engines", list(before.behind), list(after.behind)))
    for name, server in after.behind.items():
        if name in before.behind:
            found += _differences(before.behind[name], server, f"{name}.")
    return found


def flags_differ(before: dict[str, Any], after: dict[str, Any]) -> bool:
    return bool(_differences(ServerEpoch(0, None, before), ServerEpoch(0, None, after), ""))


def _differences(before: ServerEpoch, after: ServerEpoch, prefix: str) -> list[ArgumentChange]:
    if not before.has_reported:
        return []
    old, new = (server.arguments | {"version": server.version} for server in (before, after))
    names = ["version", *sorted((old.keys() | new.keys()) - _PER_LAUNCH - {"version"})]
    return [
        ArgumentChange(prefix + name, old.get(name), new.get(name))
        for name in names
        if old.get(name) != new.get(name)
    ]


class EpochWriter:
    """Use it inside a transaction."""

    def __init__(self, connection: sqlite3.Connection, state_dir: Path) -> None:
        self._connection = connection
        self._store = Store(connection, state_dir)

    def watch(self, engine: str, upstream: str, now: float, behind: Iterable[str] = ()) -> None:
        """Make sure that the engine has an epoch, since some never report their arguments.

        Watch a router after the engines that are `behind` it.
        """
        if latest := self._store.epoch_at(engine):
            self._put(replace(latest, upstream=upstream))
            self.follow(engine, behind, now)
        else:
            servers = self._servers(behind)
            self._put(Epoch(id=0, engine=engine, began_at=now, upstream=upstream, behind=servers))

    def start(self, engine: str, launch: LaunchRecord, *, surely_new: bool) -> None:
        """Record a launch. Unless it is `surely_new`, an earlier watchdog may have recorded it."""
        latest = self._store.epoch_at(engine)
        assert latest is not None
        epoch = replace(latest, version=launch.version, arguments=launch.arguments)
        if not latest.server.has_reported:
            self._put(epoch)
        elif surely_new or epoch != latest:
            self._begin(latest, epoch, launch.at)

    def follow(self, router: str, behind: Iterable[str], now: float) -> None:
        """Bring a router's epoch up to date. A new one begins if one has begun behind it."""
        if (latest := self._store.epoch_at(router)) is None:
            return
        epoch = replace(latest, behind=self._servers(behind))
        old, new = ({name: s.epoch for name, s in each.behind.items()} for each in (latest, epoch))
        if old == new:
            self._put(epoch)
        else:
            self._begin(latest, epoch, now)

    def mark(self, note: str, engine: str | None, at: float, *, past: bool = False) -> list[Epoch]:
        """A mark in the `past` must lie within the latest epoch, since ids rise with time."""
        known = self._store.engines()
        if not known or engine not in (None, *known):
            wanted = "engine" if engine is None else f"engine named {engine!r}"
            raise UserError(f"the store knows no {wanted}; it has {', '.join(known) or 'none'}")
        names = known if engine is None else [engine, *self._store.routers_before(engine)]
        chosen = list(filter(None, map(self._store.epoch_at, names)))
        if past and (last := max(chosen, key=lambda latest: latest.began_at)).began_at > at:
            began = datetime.fromtimestamp(math.ceil(last.began_at))
            hint = ", or another --engine" if len(known) > 1 and engine is None else ""
            raise UserError(
                f"epoch {last.id} of {last.engine} began later, at {began}, and a mark cannot go "
                f"before it; give that time or a later one{hint}"
            )
        # Routers come last, since their epochs refer to those of the other engines.
        begun = [
            self._begin(latest, replace(latest, behind=self._servers(latest.behind)), at, note)
            for latest in sorted(chosen, key=lambda latest: bool(latest.behind))
        ]
        # A response that is written later finds its epoch by its time, so only these need moving.
        self._connection.executemany(
            "UPDATE responses SET epoch = ? WHERE at >= ? AND engine = ?",
            [(epoch.id, at, epoch.engine) for epoch in begun],
        )
        return begun

    def _servers(self, names: Iterable[str]) -> dict[str, ServerEpoch]:
        latest = filter(None, map(self._store.epoch_at, names))
        return {epoch.engine: epoch.server for epoch in latest}

    def _begin(self, latest: Epoch, epoch: Epoch, now: float, note: str | None = None) -> Epoch:
        found = changes(latest, epoch)
        return self._put(replace(epoch, id=0, began_at=now, changes=found, note=note))

    def _put(self, epoch: Epoch) -> Epoch:
        """Insert or update an epoch. One with the id 0 is given the next free id."""
        stored = epoch.arguments | ({BEHIND_KEY: epoch.behind} if epoch.behind else {})
        arguments, found = map(msgspec.json.encode, (stored, epoch.changes))
        values = (epoch.id or None, epoch.engine, epoch.began_at, epoch.upstream, epoch.version)
        cursor = self._connection.execute(
            "INSERT OR REPLACE INTO epochs VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (*values, arguments.decode(), found.decode(), epoch.note),
        )
        return replace(epoch, id=cursor.lastrowid)


def mark(
    state_dir: Path, text: str, engine: str | None = None, at: float | None = None
) -> list[Epoch]:
    """Begin an epoch for one engine and its routers, or for each. A running watchdog finds it.

    It begins now, or `at` a time in the past.
    """
    if len(text) > MAX_NOTE or not (note := one_line(mask(text), MAX_NOTE)):
        raise UserError(f"say what was changed, in 1 to {MAX_NOTE} characters")
    with database.for_command(state_dir, write=True) as connection:
        writer = EpochWriter(connection, state_dir)
        return writer.mark(note, engine, time.time() if at is None else at, past=at is not None)
