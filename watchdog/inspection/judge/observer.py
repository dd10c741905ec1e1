"""Judges a response from a copy of its bytes."""

from ...common.slices import pause_point
from ...wire import sse
from ...wire.compression import Inflater, is_plain
from ...wire.decoding import MAX_DOCUMENT, TooLarge, Unreadable
from ...wire.routes import ApiFormat
from ..markup.scanner import compile_patterns
from ..settings import InspectionSettings
from .judgement import Judgement, Skip
from .transcript import JudgedRequest, ModelLookup, Transcript, model_named


class Observer:
    def __init__(self, request: JudgedRequest, content_type: str, encoding: str = "") -> None:
        streamed = sse.is_stream(content_type)
        self.transcript = Transcript(request, streamed=streamed)
        self.reader = request.api.spec.reader()
        self.last_frames = b""
        self._inflater = None if is_plain(encoding) else Inflater(encoding)
        self._splitter = sse.Splitter() if streamed else None
        self._body = bytearray()
        self._reading = True

    @property
    def between_frames(self) -> bool:
        return self._splitter is not None and not self._splitter.rest

    def stop(self, error: Unreadable) -> None:
        self.transcript.give_up(error)
        self._reading = False
        self._body = bytearray()

    def feed(self, data: bytes) -> None:
        if not self._reading:
            return
        try:
            for piece in self._inflater.feed(data) if self._inflater else (data,):
                self._take(piece)
        except Unreadable as error:
            self.stop(error)

    def finish(self, complete: bool) -> Judgement:
        """Returns the judgement. `complete` says whether the HTTP body arrived in full."""
        transcript = self.transcript
        try:
            if self._reading and not complete and not self._splitter:
                transcript.skipped = Skip.CUT_SHORT
            elif self._reading and complete and self._splitter:
                self._read_frames(self._splitter.flush())
            elif self._reading and complete:
                for delta in self.reader.whole(bytes(self._body)):
                    transcript.add(delta)
        except Unreadable as error:
            self.stop(error)
        pause_point()
        return transcript.judge()

    def _take(self, data: bytes) -> None:
        if self._splitter:
            self._read_frames(self._splitter.feed(data))
        elif len(self._body) + len(data) > MAX_DOCUMENT:
            raise TooLarge(f"the response is longer than {MAX_DOCUMENT >> 20} MiB")
        else:
            self._body += data

    def _read_frames(self, frames: bytes) -> None:
        if frames:
            self.last_frames = frames if self.transcript.request.api.raw else b""
            for delta in self.reader.frames(frames):
                self.transcript.add(delta)


class Judge:
    """Makes an observer for each response."""

    def __init__(self, settings: InspectionSettings, model: ModelLookup = model_named) -> None:
        compile_patterns(settings.markers)
        self.settings = settings
        self.model = model

    def observer(
        self, api: ApiFormat, request: bytes, content_type: str, encoding: str = ""
    ) -> Observer:
        return Observer(
            JudgedRequest(api, request, self.settings, self.model), content_type, encoding
        )
