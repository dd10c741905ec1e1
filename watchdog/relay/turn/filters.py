"""What an attempt's response passes through on its way to the client."""

from ...common.traffic import RequestMeta
from ...wire.text_batching import FrameBatcher, TextBatcher
from ..inspection_queue import InspectionQueue, Judged, ResponseCopy
from ..repair.base import Repairer
from ..steps import BATCH, Ending, ErrorAnswer, FastPath, Step

TEXT_BATCH = 256
"""Events that pass on the fast path when only their text is kept, and no repair waits for it."""
_SHAPELESS_BATCH = 8
"""The same for events of no known shape, after which a shape is looked for again."""
MAX_ERROR = 64 * 1024
_NOTHING, _NO_MORE = Step(), Ending()


class ResponseFilter:
    """Passes a response on unchanged and unjudged. The other filters add to this.

    The relay calls `feed` and `catch_up` with the body, and then `end`, `ending` and `close`.
    """

    repairer: Repairer | None = None
    """Set in repair mode, where a call may take long, and so is run in slices."""

    def feed(self, data: bytes) -> Step:
        return Step(data, FastPath(FrameBatcher()))

    def catch_up(self, batch: bytes) -> Step:
        """Take what has passed on the fast path. That goes on if the step asks for it again."""
        return Step(then=FastPath(FrameBatcher()))

    def end(self, *, complete: bool) -> Step:
        """The engine's response has ended, `complete` or not. A filter judges it here."""
        return _NOTHING

    def ending(self) -> Ending:
        """What is still held. It is not asked for if a second answer takes this one's place."""
        return _NO_MORE

    def for_retry(self) -> "ResponseFilter":
        """The filter of a retry's response. Only one that reports a `BadTurn` needs this."""
        raise NotImplementedError

    def close(self, meta: RequestMeta, then: Judged, *, complete: bool) -> None:
        """Count the response. One that another attempt replaces is never closed."""
        then(None)


class ErrorFilter(ResponseFilter):
    """Keeps an error answer until it is whole, since the client may not get it in this form."""

    def __init__(self, *, may_pass: bool) -> None:
        """With `may_pass`, an answer that is too long to keep is released. Otherwise it is cut."""
        self._body = b""
        self._may_pass = may_pass
        self._released = False

    def feed(self, data: bytes) -> Step:
        if self._released:
            return Step(data)
        whole = self._body + data
        self._released = self._may_pass and len(whole) > MAX_ERROR
        self._body = b"" if self._released else whole[:MAX_ERROR]
        return Step(whole if self._released else b"")

    def end(self, *, complete: bool) -> Step:
        return _NOTHING if self._released else Step(then=ErrorAnswer(self._body))

    def ending(self) -> Ending:
        return Ending(self._body if self._may_pass else b"")


class ObserveFilter(ResponseFilter):
    """Passes the response on unchanged, and gives a copy to inspection."""

    def __init__(self, queue: InspectionQueue, copy: ResponseCopy, *, is_stream: bool) -> None:
        self._queue = queue
        self._copy = copy
        self._is_stream = is_stream
        self._text = TextBatcher() if is_stream and copy.api.sends_deltas else None
        self._fast_path: FastPath | None = None

    def feed(self, data: bytes) -> Step:
        self._queue.add(self._copy, data)
        if self._text and data[-2:] == b"\n\n" and self._text.open_after(data):
            self._fast_path = FastPath(self._text, TEXT_BATCH)
        elif self._is_stream:
            self._fast_path = FastPath(FrameBatcher(), _SHAPELESS_BATCH if self._text else BATCH)
        return Step(data, self._fast_path)

    def catch_up(self, batch: bytes) -> Step:
        dense = self._fast_path is not None and self._fast_path.batcher is self._text
        self._queue.add(self._copy, batch, dense=dense)
        return Step(then=None if self._text and not dense else self._fast_path)

    def close(self, meta: RequestMeta, then: Judged, *, complete: bool) -> None:
        self._queue.close(self._copy, complete, meta, then)
