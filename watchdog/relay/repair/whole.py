"""Repairs a response that is not streamed."""

from ...inspection.judge.judgement import Skip
from ...inspection.judge.transcript import JudgedRequest, Transcript
from ...wire.compression import Inflater, is_plain
from ...wire.decoding import MAX_DOCUMENT, TooLarge, Unreadable
from ...wire.deltas import Text
from ..steps import Ending, Step
from .base import Repairer
from .choice import ChoiceRepairer, RepairedChoice


class WholeRepairer(Repairer):
    def __init__(self, request: JudgedRequest, encoding: str, *, is_retry: bool = False) -> None:
        super().__init__(request)
        self._encoding = encoding
        self._is_retry = is_retry
        self._body = bytearray()
        self._plain = b""
        self._too_large = False
        self._repaired: dict[int, RepairedChoice] = {}

    def for_retry(self) -> Repairer:
        return WholeRepairer(self._request, self._encoding, is_retry=True)

    def feed(self, data: bytes) -> Step:
        if self._too_large:
            return Step(data)
        self._body += data
        self._too_large = len(self._body) > MAX_DOCUMENT
        return Step(self.abandon() if self._too_large else b"")

    def abandon(self) -> bytes:
        body, self._body = bytes(self._body), bytearray()
        return body

    def end(self, *, complete: bool) -> Step:
        transcript = Transcript(self._request, streamed=False)
        try:
            if self._too_large:
                raise TooLarge
            if complete:
                self._plain = self._inflated()
                self._repaired = self._repair(self._plain, transcript)
            else:
                transcript.skipped = Skip.CUT_SHORT
        except Unreadable as error:
            transcript.give_up(error)
        return Step(then=self._judge(transcript, self._repaired))

    def ending(self) -> Ending:
        self._note_actions(self._repaired)
        body = self._plain
        if rewrites := [choice.rewrite for choice in self._repaired.values() if choice.actions]:
            body = self._request.api.new_writer().whole(body, rewrites)
        elif not self._is_retry:
            return Ending(self.abandon())
        return Ending(body, repairs=", ".join(dict.fromkeys(action for action, _ in self.actions)))

    def _inflated(self) -> bytes:
        if is_plain(self._encoding):
            return bytes(self._body)
        body = bytearray()
        for piece in Inflater(self._encoding).feed(bytes(self._body)):
            body += piece
            if len(body) > MAX_DOCUMENT:
                raise TooLarge
        return bytes(body)

    def _repair(self, body: bytes, transcript: Transcript) -> dict[int, RepairedChoice]:
        deltas = self._request.api.spec.reader().whole(body)
        for delta in deltas:
            if isinstance(delta, Text):
                transcript.keep(delta)
            else:
                transcript.add(delta)
        choices, usage = transcript.choices, transcript.own_usage
        by_index = {i: ChoiceRepairer(i, choice, streaming=False) for i, choice in choices.items()}
        for delta in deltas:
            if isinstance(delta, Text):
                by_index[delta.choice].feed(delta)
        return {i: by_index[i].finish(choice.finish, usage) for i, choice in choices.items()}
