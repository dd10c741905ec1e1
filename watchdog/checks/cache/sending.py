"""Sends one engine's probes and audits, but only while that is safe."""

import asyncio
import math
from collections.abc import Callable
from enum import StrEnum
from time import monotonic

import structlog

from .crash_file import CrashCount, CrashFile
from .crash_guard import CrashGuard
from .request import ProbeRequest, send_probe, why_not_probed
from .scores import Scores
from .scoring_server import ScoringServer
from .settings import IntegritySettings
from .target import Target

log = structlog.get_logger()

PATIENCE, LOOK_AGAIN = 10.0, 0.1
"""How long a request waits for an engine that has just been ready, and how often it looks."""
FINISH_WAIT = 5.0
"""How long the open request gets to end, and then how long the engine gets to notice its cancel."""
_AUDITS_OFF = "Audits are off (integrity.audit, or else as probes are)."


class CheckKind(StrEnum):
    """They take different paths through the engine, so each has a crash guard of its own."""

    PROBES = "probes"
    AUDITS = "audits"


class Interrupted(Exception):
    """The engine may not be asked now, or is no longer the one that the round began with."""


class ScoreSender:
    def __init__(
        self, name: str, target: Callable[[], Target], settings: IntegritySettings
    ) -> None:
        self._name, self._target = name, target
        self.launch: object = object()
        """The one that requests are meant for."""
        self.suspended_until = self._ready_at = -math.inf
        self.crash_file: CrashFile | None = None
        self._open: set[asyncio.Task[Scores]] = set()
        self.begin_anew(settings)

    def begin_anew(self, settings: IntegritySettings) -> None:
        """Crashes that were counted under other settings are forgotten."""
        self._settings_text = settings.model_dump_json(exclude_defaults=True)
        self._guard(CrashCount())

    async def load_crashes(self) -> None:
        if self.crash_file:
            stored = await asyncio.to_thread(self.crash_file.read)
            if stored.settings == self._settings_text:
                self._guard(stored)

    async def store_crashes(self) -> None:
        if file := self.crash_file:
            probes, audits = (
                self._guards[kind].crashes_to_store(monotonic()) for kind in CheckKind
            )
            file.wanted = CrashCount(probes, self._settings_text, audits)
            if file.wanted != file.written:
                await asyncio.wait([asyncio.create_task(asyncio.to_thread(file.write))], timeout=2)

    def ruled_out(self, kind: CheckKind, target: Target) -> str | None:
        """Why the engine gets none of these, as a sentence."""
        is_off = (
            target.ruled_out if kind is CheckKind.PROBES else None if target.audits else _AUDITS_OFF
        )
        by_kind = why_not_probed(target.identity) if target.identity else None
        return is_off or by_kind or self._guards[kind].objection

    def watch(self, target: Target, now: float) -> None:
        """Call it often, also while a request waits for its answer."""
        if target.ready:
            self._ready_at = now
        for guard in self._guards.values():
            objected = guard.objection
            if target.healthy:
                guard.note_recovery()
            if target.out:
                guard.note_outage(now)
            if guard.objection and not objected:
                log.error(guard.objection, engine=self._name)
        for sent in self._open if target.out or target.launch != self.launch else ():
            sent.cancel()

    async def finish(self, quiet_for: float) -> None:
        """Wait for the open requests or cancel them, and send none for `quiet_for` more seconds."""
        self.suspended_until = monotonic() + 2 * FINISH_WAIT + quiet_for
        if self._open and (late := (await asyncio.wait(self._open, timeout=FINISH_WAIT))[1]):
            for sent in late:
                sent.cancel()
            await asyncio.sleep(FINISH_WAIT)
        self.suspended_until = monotonic() + quiet_for

    async def when_ready(self, kind: CheckKind) -> Target:
        """A loaded engine is often suspect for a moment, or waits for its peer.

        Giving up then would end a burst, or lose a wrong read for want of its control.
        """
        while True:
            target, now = self._target(), monotonic()
            is_barred = now < self.suspended_until or self.ruled_out(kind, target)
            if is_barred or target.launch != self.launch:
                raise Interrupted
            if target.ready:
                return target
            if target.out or now - self._ready_at > PATIENCE:
                raise Interrupted
            await asyncio.sleep(LOOK_AGAIN)

    async def send(self, kind: CheckKind, server: ScoringServer, request: ProbeRequest) -> Scores:
        """Call it straight after `when_ready`."""

        async def send() -> Scores:
            await self.store_crashes()
            return await send_probe(server.client, server.identity, request)

        guard = self._guards[kind]
        guard.note_probe_sent()
        self._open.add(sent := asyncio.create_task(send()))
        try:
            await asyncio.wait([sent])
        except asyncio.CancelledError:
            guard.note_probe_withdrawn()
            raise
        finally:
            self._open.discard(sent)
            sent.cancel()
            guard.note_probe_ended(monotonic())
        if sent.cancelled():
            raise Interrupted
        scores = sent.result()
        guard.note_answer()
        return scores

    def _guard(self, stored: CrashCount) -> None:
        counts = zip(CheckKind, (stored.count, stored.audits), strict=True)
        self._guards = {kind: CrashGuard(count, kind) for kind, count in counts}
