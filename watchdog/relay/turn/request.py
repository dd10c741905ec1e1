"""What the relay knows of a generation request, and the form in which each attempt sends it."""

import contextlib
from functools import cached_property

from ...wire.cache_salt import with_fresh_salt
from ...wire.decoding import Unreadable
from ...wire.marks import CONTINUED_HEADER, MOVED_HEADER, Proofs, marks_of
from ...wire.peek import Peek, peek
from ...wire.request import with_fields
from ...wire.routes import CHAT_PATH, ApiFormat
from ..continuation.cut import Cut
from ..http.messages import HttpRequest
from .preparation import needs_preparation

_RANK_HEADER = b"x-data-parallel-rank"
_COUNTED_HEADER = b"x-request-id-watchdog-counted"
"""The watchdog before a router counts this turn. SGLang's router passes such a name on."""
_NO_ID = {"rid": None, "request_id": None}
"""The first request's id may still be live at the engine, which refuses a duplicate."""


class TurnRequest:
    concurrency = 0
    """How many requests were at its engine when it was last admitted."""
    admitted_at = 0.0

    def __init__(self, http: HttpRequest, api: ApiFormat, proofs: Proofs) -> None:
        self.http, self.api = http, api
        self.body_api = api
        """The format of `http.body`. It is no longer the client's once a cut has translated it."""
        self.marks = marks_of(http.fields, proofs)
        rank = http.text(_RANK_HEADER)
        self.header_rank = int(rank) if rank and rank.isdecimal() and len(rank) < 6 else None
        self.abridged: bytes | None = None
        """What is judged in the place of a body that has no room. Empty if this has none either."""
        self._peeked: Peek | None = None

    def peek(self) -> Peek:
        """The few fields of the body that the relay needs, read when they are first asked for."""
        self._peeked = self._peeked or peek(self.http.body or b"")
        return self._peeked

    @property
    def dp_rank(self) -> int | None:
        """The rank as far as it is known. A large body is not read only to learn it."""
        if self.header_rank is None and self._peeked:
            return self._peeked.dp_rank
        return self.header_rank

    @property
    def paired(self) -> bool:
        """A router sent it to both a prefill and a decode server, so only that may resend it."""
        fields = self.http.fields
        # A compressed request cannot be read, so it is assumed to be paired.
        hidden = b"x-override-bootstrap-room" in fields or b"content-encoding" in fields
        return hidden or self.peek().has_bootstrap_room

    @property
    def counted_at_router(self) -> bool:
        return _COUNTED_HEADER in self.http.fields

    @property
    def movable(self) -> bool:
        """Whether another engine could answer it, and the relay is free to send it there."""
        tied = self.http.body is None or self.marks.moved or self.paired
        return not (tied or self.peek().needs_state)

    @cached_property
    def needs_preparation(self) -> bool:
        return needs_preparation(self.http.body)

    @property
    def judged_body(self) -> bytes | None:
        return self.http.body if self.abridged is None else self.abridged or None

    def replace_body(self, cut: Cut) -> None:
        """From a cut on, the request is needed only in the form in which it is continued."""
        self.peek()
        self.http.body, self.body_api = cut.request, cut.api

    def retry_body(self) -> bytes:
        assert self.http.body
        return with_fresh_salt(with_fields(self.http.body, _NO_ID))

    def drop_id(self) -> None:
        """For another attempt at the same engine. A body without an id stays as it is."""
        body = self.http.body
        if body and any(b'"%b"' % name.encode() in body for name in _NO_ID):
            with contextlib.suppress(Unreadable):
                self.http.body = with_fields(body, _NO_ID)

    def head(
        self, *, stream_begun: bool, continues: Proofs | None, moved: bool, to_router: bool
    ) -> HttpRequest:
        """The head for an attempt. One that `continues` a stream carries that proof."""
        head = self.http
        if stream_begun:  # The client's stream has begun uncompressed.
            target = None if self.body_api is self.api else CHAT_PATH
            head = head.rewritten(without=(b"accept-encoding",), target=target)
        if continues:
            head = head.rewritten((CONTINUED_HEADER, continues.value), without=(CONTINUED_HEADER,))
        if moved:
            head = head.rewritten((MOVED_HEADER, b"0"), without=(_RANK_HEADER,))
        if to_router:
            head = head.rewritten((_COUNTED_HEADER, b"1"))
        return head
