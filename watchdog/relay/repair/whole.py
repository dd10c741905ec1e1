"""Repairs a response that is not streamed."""

from ...inspection.judge.judgement import Skip
from ...inspection.judge.transcript import JudgedRequest, Transcript
from ...wire.codecs import READERS, WRITERS
from ...wire.compression import Inflater, is_plain
from ...wire.decoding import MAX_DOCUMENT, TooLarge, Unreadable
from ...wire.deltas import Text
from .actions import Action, Ending, RepairOutcome
from .base import MayRetry, Repairer
from .choice import ChoiceRepairer, RepairedChoice


class WholeRepairer(Repairer):
    def __init__(self, request: JudgedRequest, request_body: bytes, encoding: str) -> None:
        super().__init__(request, request_body)
        self._encoding = encoding
        self._body = bytearray()
        self._too_large = False
        self._first = Ending(b"")
        self._first_repaired: dict[int, RepairedChoice] = {}

    def feed(self, data: bytes) -> bytes:
        if self._too_large:
            return b"" if self._retrying else data
        self._body += data
        self._too_large = len(self._body) > MAX_DOCUMENT
        return self.abandon() if self._too_large and not self._retrying else b""

    def abandon(self) -> bytes:
        body, self._body = bytes(self._body), bytearray()
        return body

    def end(self, *, complete: bool, may_retry: MayRetry) -> Ending:
        transcript = Transcript(self._request, streamed=False)
        repaired: dict[int, RepairedChoice] = {}
        body = b""
        try:
            if self._too_large:
                raise TooLarge
            if complete:
                body = self._inflated()
                repaired = self._repair(body, transcript)
            else:
                transcript.skipped = Skip.CUT_SHORT
        except Unreadable as error:
            transcript.give_up(error)
        was_retry = self._retrying
        retry = self._retry_body(transcript, repaired, may_retry, late=False)
        if was_retry and self.actions[-1] != (Action.RETRY, RepairOutcome.SUCCEEDED):
            return self._fall_back_to_first()
        rewrites = [choice.rewrite for choice in repaired.values() if choice.actions]
        if rewrites:
            body = WRITERS[self._request.api]().whole(body, rewrites)
        original = self.abandon()
        ending = Ending(body, changed=True) if rewrites or was_retry else Ending(original)
        if retry:
            self._first, self._first_repaired = ending, repaired
            return Ending(b"", retry)
        self._note_actions(repaired)
        return ending

    def retry_failed(self) -> Ending:
        self.actions.append((Action.RETRY, RepairOutcome.FAILED))
        return self._fall_back_to_first()

    def _fall_back_to_first(self) -> Ending:
        self._note_actions(self._first_repaired)
        return self._first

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
        deltas = READERS[self._request.api]().whole(body)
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
