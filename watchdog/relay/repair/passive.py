"""Passes on a response that cannot be rewritten. The only repair is to stop a runaway."""

from ...inspection.judge.observer import Observer
from ...wire import sse
from ...wire.chat import cut_completion
from ...wire.generate import GenerateReader, cut_generation
from ...wire.text_batching import TextBatcher
from .actions import Action, Ending, RepairOutcome
from .base import MayRetry, Repairer


class PassiveRepairer(Repairer):
    def __init__(self, observer: Observer, *, stops_runaways: bool) -> None:
        super().__init__(observer.transcript.request, b"")
        self._observer = observer
        self._stops_runaways = stops_runaways
        self._unfed = b""
        self._text = TextBatcher()

    def catch_up(self, batch: bytes) -> None:
        self._observer.feed(batch)
        if self._has_run_away():
            self.batcher = None

    def feed(self, data: bytes) -> bytes:
        self._unfed = data
        observer = self._observer
        observer.feed(data)
        self._unfed = b""
        # A flood's reads seldom end where a frame does, so the read is cut at its last frame.
        if self._has_run_away() and (whole := sse.whole_frames(data)):
            self.runaway = True
            return whole
        in_step = observer.between_frames and self._request.api.sends_deltas
        self.batcher = self._text if in_step and self._text.open_after(data) else None
        return data

    def _has_run_away(self) -> bool:
        observer = self._observer
        choice = observer.transcript.choices.get(0) if self._stops_runaways else None
        is_open = choice and not choice.reason and b"{" in observer.last_frames
        return bool(choice and is_open and choice.inspector.runaway)

    def abandon(self) -> bytes:
        return self._unfed

    def end(self, *, complete: bool, may_retry: MayRetry) -> Ending:
        self.judgement = self._observer.finish(complete)
        if self.judgement.repairable:
            self.actions.append((Action.SALVAGE, RepairOutcome.NOT_ALLOWED))
        if not self.runaway:
            return Ending(b"")
        self.actions.append((Action.STOP_RUNAWAY, RepairOutcome.SUCCEEDED))
        reader = self._observer.reader
        last = [frame for frame in sse.split(self._observer.last_frames) if b"{" in frame][-1]
        if isinstance(reader, GenerateReader):
            return Ending(cut_generation(last, cumulative=bool(reader.cumulative)), changed=True)
        return Ending(cut_completion(last), changed=True)
