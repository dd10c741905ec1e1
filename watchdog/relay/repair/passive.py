"""Passes on a response that cannot be rewritten. The only repair is to stop a runaway."""

from ...inspection.judge.observer import Observer
from ...wire import sse
from ...wire.chat import cut_completion
from ...wire.generate import GenerateReader, cut_generation
from ...wire.text_batching import TextBatcher
from ..steps import Ending, FastPath, Step, StopEngine
from .actions import Action, RepairOutcome
from .base import Repairer


class PassiveRepairer(Repairer):
    def __init__(self, observer: Observer, *, stops_runaways: bool) -> None:
        super().__init__(observer.transcript.request)
        self._observer = observer
        self._stops_runaways = stops_runaways
        self._stopped = False
        self._unfed = b""
        self._text = TextBatcher()
        self._fast_path = FastPath(self._text)

    def catch_up(self, batch: bytes) -> Step:
        self._observer.feed(batch)
        return Step(then=None if self._has_run_away() else self._fast_path)

    def feed(self, data: bytes) -> Step:
        self._unfed = data
        observer = self._observer
        observer.feed(data)
        self._unfed = b""
        # A flood's reads seldom end where a frame does, so the read is cut at its last frame.
        if self._has_run_away() and (whole := sse.whole_frames(data)):
            self._stopped = True
            return Step(whole, StopEngine())
        in_step = observer.between_frames and self._request.api.sends_deltas
        return Step(data, self._fast_path if in_step and self._text.open_after(data) else None)

    def _has_run_away(self) -> bool:
        observer = self._observer
        choice = observer.transcript.choices.get(0) if self._stops_runaways else None
        is_open = choice and not choice.reason and b"{" in observer.last_frames
        return bool(choice and is_open and choice.inspector.runaway)

    def abandon(self) -> bytes:
        return self._unfed

    def end(self, *, complete: bool) -> Step:
        self.judgement = self._observer.finish(complete)
        if self.judgement.repairable:
            self.actions.append((Action.SALVAGE, RepairOutcome.NOT_ALLOWED))
        return Step()

    def ending(self) -> Ending:
        if not self._stopped:
            return Ending()
        self.actions.append((Action.STOP_RUNAWAY, RepairOutcome.SUCCEEDED))
        reader = self._observer.reader
        last = [frame for frame in sse.split(self._observer.last_frames) if b"{" in frame][-1]
        if isinstance(reader, GenerateReader):
            return Ending(cut_generation(last, cumulative=bool(reader.cumulative)))
        return Ending(cut_completion(last))
