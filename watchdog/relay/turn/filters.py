"""What a generation's response passes through on its way to the client."""

from ...common.traffic import RequestMeta
from ...wire.text_batching import Batcher, FrameBatcher, TextBatcher
from ..http.messages import ResponseHead
from ..inspection_queue import InspectionQueue, ResponseCopy
from ..repair.actions import Ending
from ..repair.base import MayRetry

BATCH = 64
"""Events that pass on the fast path before the filter sees them."""
TEXT_BATCH = 256
"""The same when only their text is kept, and no repair waits for it."""
_SHAPELESS_BATCH = 8
"""The same for events of no known shape, after which a shape is looked for again."""
MAX_ERROR = 64 * 1024
_NOTHING_MORE = Ending(b"")


class ResponseFilter:
    """Passes a response on unchanged and unjudged. The other filters add to this."""

    batcher: Batcher | None = None
    """If set, the events that it accepts need no `feed`, and may take the fast path."""
    batch_size = BATCH
    """How many events may take the fast path before `catch_up`."""
    busy = False
    """The last `feed` or `end` has paused. Repeat it soon, and with no data, to let it go on."""
    may_pause = True
    runaway = False
    """The engine's output has degenerated, so the attempt should be cancelled."""
    retrying = False
    crashed = False
    """Repair itself has failed, and the rest of the response passes unchanged."""

    def __init__(self, head: ResponseHead) -> None:
        self.head = head
        """The head that belongs to the bytes which the filter releases."""

    @property
    def holds_finish(self) -> bool:
        """Whether the engine has finished the turn, and the client does not know it yet."""
        return False

    @property
    def wants_room(self) -> bool:
        """It is `busy`, and about to read a large prompt. That waits for `give_room`."""
        return False

    def give_room(self) -> None: ...

    def feed(self, data: bytes) -> bytes:
        """Take a piece of the body, and return what the client should get now."""
        self.batcher = self.batcher or FrameBatcher()
        return data

    def catch_up(self, batch: bytes) -> bytes:
        """Take what was drained from `batcher`, and return what should follow it."""
        return b""

    def end(self, *, complete: bool, may_retry: MayRetry) -> Ending:
        return _NOTHING_MORE

    def accept_retry(self, head: ResponseHead) -> bool:
        """Whether the response to the retry that `end` asked for can take the first one's place."""
        return False

    def retry_failed(self) -> Ending:
        return _NOTHING_MORE

    def flush(self) -> bytes:
        """Return what is held, if the response was cut before `end`."""
        return b""

    def close(self, meta: RequestMeta, *, complete: bool) -> None:
        """Count the response, which is the one that the client got."""

    def discard(self) -> None:
        """Forget the response, since the request is sent again."""


class ErrorFilter(ResponseFilter):
    """Keeps an error answer until it is whole, since the client may not get it in this form."""

    def __init__(self, head: ResponseHead, *, may_pass: bool) -> None:
        """With `may_pass`, an answer that is too long to keep is released. Otherwise it is cut."""
        self.head = head
        self.body = b""
        self._may_pass = may_pass
        self.released = False

    def feed(self, data: bytes) -> bytes:
        if self.released:
            return data
        whole = self.body + data
        self.body, self.released = whole[:MAX_ERROR], self._may_pass and len(whole) > MAX_ERROR
        return whole if self.released else b""


class ObserveFilter(ResponseFilter):
    """Passes the response on unchanged, and gives a copy to inspection."""

    def __init__(self, head: ResponseHead, queue: InspectionQueue, copy: ResponseCopy) -> None:
        self.head = head
        self._queue = queue
        self._copy = copy
        self._text = TextBatcher() if copy.api.sends_deltas else None

    def feed(self, data: bytes) -> bytes:
        self._queue.add(self._copy, data)
        if not self.head.is_event_stream:
            return data
        if self._text and data[-2:] == b"\n\n" and self._text.open_after(data):
            self.batcher, self.batch_size = self._text, TEXT_BATCH
        else:
            self.batcher = FrameBatcher()
            self.batch_size = _SHAPELESS_BATCH if self._text else BATCH
        return data

    def catch_up(self, batch: bytes) -> bytes:
        dense = self.batcher is self._text
        self._queue.add(self._copy, batch, dense=dense)
        if self._text and not dense:
            self.batcher = None
        return b""

    def close(self, meta: RequestMeta, *, complete: bool) -> None:
        self._queue.close(self._copy, complete, meta)
