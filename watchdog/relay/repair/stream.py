"""Repairs a stream as it passes.

The engine's frames are sent whole and in order, each as soon as repair has passed all of its text.
Calls and the closing frames are held until the choice can be judged. Only once repair has changed
something does it write frames of its own.
"""

from contextlib import suppress

from ...common.slices import pause_point
from ...inspection.judge.transcript import JudgedRequest, Transcript, place_of
from ...inspection.output import NO_USAGE, Finish
from ...wire import sse
from ...wire.codecs import READERS, WRITERS
from ...wire.decoding import TooLarge, Unreadable
from ...wire.deltas import CallDelta, ChoiceStop, Delta, ReportedError, Text, Usage
from ...wire.errors import error_event
from ...wire.text_batching import TextBatcher
from .actions import Action, Ending, RepairOutcome
from .base import CanContinue, MayRetry, Repairer
from .choice import ChoiceRepairer, RepairedChoice
from .fast_frames import ArgumentBatcher, PlainTextLane
from .held_frames import Frame, HeldFrames

_FRAMES_PER_BATCH = 32
"""A read of many frames is inspected in batches of this size, and may pause after each."""


class EngineStream:
    """The state of one stream from the engine. A retry gets a new one."""

    def __init__(self, request: JudgedRequest) -> None:
        self.reader = READERS[request.api]()
        self.splitter = sse.Splitter()
        self.transcript = Transcript(request, streamed=True)
        self.choices: dict[int, ChoiceRepairer] = {}
        self.repaired: dict[int, RepairedChoice] = {}
        self.single_choice = request.parsed is not None and request.parsed.choices == 1
        self.held = HeldFrames()
        self.plain_text = TextBatcher(PlainTextLane)
        self.arguments = ArgumentBatcher()
        self.sound_choices: set[int] = set()
        """The choices that have ended while others go on, and need no repair."""
        self.edited = False
        """Some text has been changed, so from here on held text is written in new frames."""

    def choice_repairer(self, index: int) -> ChoiceRepairer:
        if index not in self.choices:
            choice = self.transcript.choice(index)
            self.choices[index] = ChoiceRepairer(
                index, choice, streaming=True, may_retry=self.single_choice
            )
        return self.choices[index]

    @property
    def holding(self) -> bool:
        return bool(self.held.frames) or any(choice.holding for choice in self.choices.values())


class StreamRepairer(Repairer):
    def __init__(self, request: JudgedRequest, request_body: bytes) -> None:
        super().__init__(request, request_body)
        self._writer = WRITERS[request.api]()
        self._current = self._first = EngineStream(request)
        self._rewriting = False
        """The engine's frames no longer fit what the client has, so none is passed on."""
        self._first_rewriting = False
        """What `_rewriting` must go back to if the retry fails and the first response is used."""
        self._gave_up = False
        self._sent_content = False
        self._saw_first_event = False
        self._pending: list[bytes] = []
        """The frames of the current `feed` that are still to be processed, in reverse order."""
        self._out: list[bytes] = []

    @property
    def holding(self) -> bool:
        return not self._gave_up and self._current.holding

    @property
    def holds_finish(self) -> bool:
        return any(choice.reason for choice in self._current.transcript.choices.values())

    def allow_continuation(self, can_continue: CanContinue) -> None:
        parsed = self._request.parsed
        if parsed and self._first.single_choice and not parsed.paired:
            self._can_continue = can_continue

    def catch_up(self, batch: bytes) -> None:
        stream = self._current
        if arguments := stream.arguments.take_frames():
            # They are the same call's as the frame before, and are held for the same reason.
            stream.held.add(Frame(arguments, [], stream.held.frames[-1].others))
        for frame in sse.split(batch):
            for delta in stream.reader.frame(frame):
                if isinstance(delta, Text):
                    self._writer.note_sent_text(delta, frame)
                    self._repair(stream, delta)
                else:
                    if not arguments:
                        self._writer.note_frame(frame, sent=True)
                    stream.transcript.add(delta)
        if self._has_run_away() or stream.held.is_full:
            self.batcher = None

    def _inspect_batch(self) -> None:
        if self.batcher and (batch := self.batcher.drain()):
            self.catch_up(batch)

    def feed(self, data: bytes) -> bytes:
        if self._gave_up:
            return data
        stream = self._current
        try:
            frames = stream.splitter.feed(data)
            one = frames.find(b"\n\n") == len(frames) - 2
            self._pending = pending = [frames] if one else sse.split(frames)[::-1]
            while pending:
                self._process(stream, pending[-1])
                pending.pop()
                if stream.held.is_full:
                    raise TooLarge
                if pending and not len(pending) % _FRAMES_PER_BATCH:
                    self._inspect_batch()
                    pause_point()
                if pending and self._has_run_away():
                    pending.clear()  # The stream is cut here, however large the read was.
            self._inspect_batch()
        except Unreadable as error:
            stream.transcript.give_up(error)
            self._gave_up = True
            return self.abandon()
        if stream.splitter.rest:
            self.batcher = None
        self.runaway = self._has_run_away()
        out, self._out = self._out, []
        return out[0] if len(out) == 1 else b"".join(out)

    def abandon(self) -> bytes:
        stream, self.batcher = self._current, None
        frames = self._out
        with suppress(Exception):  # The error that led here may be raised again.
            for choice in stream.choices.values() if stream.edited else ():
                frames += map(self._writer.text, choice.abandon())
        frames += [frame.data for frame in stream.held.take_all()[1]]
        frames.append(stream.arguments.take_frames())
        frames += [*self._pending[::-1], bytes(stream.splitter.rest)]
        self._out, self._pending = [], []
        stream.splitter.rest.clear()
        return b"".join(frames)

    def end(self, *, complete: bool, may_retry: MayRetry) -> Ending:
        self._inspect_batch()
        stream, self.batcher = self._current, None
        rest = stream.splitter.flush()
        data = self.feed(rest) if complete and sse.is_whole(rest) else b""
        transcript = stream.transcript
        if self._gave_up:
            self.judgement = self.judgement or transcript.judge()
            return Ending(data)
        usage = transcript.own_usage
        for index, choice in transcript.choices.items():
            finish = Finish.LENGTH if self.runaway else choice.finish
            if index not in stream.repaired:
                stream.repaired[index] = stream.choice_repairer(index).finish(finish, usage)
        if data:  # The relay examines what the client has, which does not include this yet.
            self._can_continue = None
        retry = self._retry_body(transcript, stream.repaired, may_retry, late=self._sent_content)
        if retry is None:
            return Ending(data + self._ending(stream), changed=bool(self.actions))
        if self._sent_content:
            return Ending(data, retry, continues=True)
        self._first_rewriting, self._rewriting = self._rewriting or self.runaway, True
        self._current, self.runaway = EngineStream(self._request), False
        return Ending(data, retry)

    def retry_failed(self) -> Ending:
        self.actions.append((Action.RETRY, RepairOutcome.FAILED))
        if self._sent_content:
            message = "The engine was lost while it repeated this turn."
            return Ending(error_event(self._request.api, 502, "engine_unreachable", message))
        self._rewriting = self._first_rewriting or bool(self._current.choices)
        return Ending(self._ending(self._first))

    def first_ending(self) -> bytes:
        return self._ending(self._first)

    def _has_run_away(self) -> bool:
        choice = self._current.transcript.choices.get(0) if self._current.single_choice else None
        return bool(choice and not choice.reason and choice.inspector.runaway)

    def _process(self, stream: EngineStream, data: bytes) -> None:
        if self.batcher and self.batcher.try_append(data, 0, len(data)):
            if self.batcher.passes:
                self._out.append(data)
            return
        self._inspect_batch()
        self.batcher = None
        deltas = stream.reader.frame(data)
        if not self._saw_first_event:
            self._writer.note_frame(data, sent=False)
            self._saw_first_event = bool(deltas) or b"{" in data
        texts = [delta for delta in deltas if isinstance(delta, Text)]
        others: list[Delta] = [delta for delta in deltas if not isinstance(delta, Text)]
        frame, results = Frame(data, texts, others), [self._repair(stream, text) for text in texts]
        for delta in others:
            stream.transcript.add(delta)
        in_step = not (self._rewriting or stream.held.frames)
        if in_step and results == [None] and not others:
            self._send(frame)
        else:
            self._hold(stream, frame, results, in_step=in_step)
        self.batcher = self._batcher_after(stream, frame)

    def _hold(
        self, stream: EngineStream, frame: Frame, results: list[list[Text] | None], *, in_step: bool
    ) -> None:
        """`results` has what repair releases for each text of the frame, or None for all of it."""
        released: list[Text] = []
        for text, result in zip(frame.texts, results, strict=True):
            released += [text] if result is None else result
        edits = any(stream.edited or stream.choices[t.choice].removed_markup for t in frame.texts)
        passes_now = (
            in_step and all(r is None for r in results) and not frame.has(CallDelta, ChoiceStop)
        )
        if self._rewriting or (edits and not passes_now):
            self._begin_editing(stream)
            self._hold_without_text(stream, frame)
            self._release(stream)
            self._write(released)
        else:
            stream.held.approve(released)
            stream.held.add(frame)
        self._finish_early(stream, frame)
        self._release(stream)

    def _release(self, stream: EngineStream) -> None:
        for frame in stream.held.release(stream.sound_choices):
            self._send(frame)

    def _batcher_after(self, stream: EngineStream, frame: Frame) -> TextBatcher | None:
        """Lets in more frames like this one, if they would only be passed, or only be held."""
        plain_text, held = stream.plain_text, stream.held.frames
        for choice in frame.choices:
            plain_text.close(choice)
        if self._rewriting:
            return None
        match [delta for delta in (*frame.texts, *frame.others) if not isinstance(delta, Usage)]:
            case [CallDelta(id="", name="")] if stream.single_choice:
                return stream.arguments if stream.arguments.open(0, frame.data) else None
            case [Text()] if self._request.settings.markers:
                pass  # A lane knows only how the built-in markers begin.
            case [Text() as text] if not held and b'"role":"' not in frame.data:
                if stream.choices[text.choice].may_batch(place_of(text)):
                    lane = plain_text.open(text.choice, frame.data)
                    if isinstance(lane, PlainTextLane):
                        lane.preceding = text.text[-2:]
        return plain_text if plain_text.lanes and not held else None

    def _repair(self, stream: EngineStream, text: Text) -> list[Text] | None:
        stream.transcript.keep(text)
        return stream.choice_repairer(text.choice).feed(text)

    def _finish_early(self, stream: EngineStream, frame: Frame) -> None:
        """Judge one of several choices as soon as it ends, so that it holds up no other."""
        for stop in frame.others if not self._current.single_choice else ():
            if isinstance(stop, ChoiceStop) and stop.choice not in stream.repaired:
                finish = stream.transcript.choice(stop.choice).finish
                repaired = stream.choice_repairer(stop.choice).finish(finish, NO_USAGE)
                stream.repaired[stop.choice] = repaired
                if repaired.actions or len(frame.choices) > 1:
                    self._begin_editing(stream)
                    continue
                stream.sound_choices.add(stop.choice)
                if stream.edited:
                    self._write(repaired.rewrite.texts)
                else:
                    stream.held.approve(repaired.rewrite.texts)

    def _send(self, frame: Frame) -> None:
        """Send one of the engine's own frames."""
        self._out.append(frame.data)
        if frame.others or not frame.texts or b'"role":"' in frame.data:
            self._writer.note_frame(frame.data, sent=True)
        for text in frame.texts:
            self._writer.note_sent_text(text, frame.data)
            self._sent_content |= not text.reasoning

    def _write(self, texts: list[Text]) -> None:
        self._out += map(self._writer.text, texts)
        self._sent_content |= not all(text.reasoning for text in texts)

    def _begin_editing(self, stream: EngineStream) -> None:
        """Write the text that the held frames owe the client, and keep the rest of them."""
        if stream.edited:
            return
        stream.edited = True
        # The engine's closing frames would repeat the text that was taken out.
        self._rewriting |= self._writer.has_blocks
        texts, frames = stream.held.take_all()
        self._write(texts)
        for frame in frames:
            self._hold_without_text(stream, frame)

    def _hold_without_text(self, stream: EngineStream, frame: Frame) -> None:
        data = self._writer.without_text(frame.data) if frame.texts else frame.data
        if not self._rewriting or frame.has(ReportedError) or data[:1] == b":":
            if data:
                stream.held.add(Frame(data, [], frame.others))
        elif not frame.has(CallDelta):
            self._writer.note_frame(data, sent=False)

    def _ending(self, stream: EngineStream) -> bytes:
        """The rest of the stream: the engine's held frames if they still fit, or else new ones."""
        transcript, writer, sound = stream.transcript, self._writer, stream.sound_choices
        rewrites = [each.rewrite for index, each in stream.repaired.items() if index not in sound]
        cut = any(repaired.finish is Finish.INTERRUPTED for repaired in stream.repaired.values())
        ended = all(choice.reason for choice in transcript.choices.values())
        failed = not stream.repaired or (cut and not ended)
        changed = self._rewriting
        if not failed:
            self._note_actions(stream.repaired)
            changed |= self.runaway or any(each.actions for each in stream.repaired.values())
        if changed and not failed:
            self._begin_editing(stream)
            for frame in stream.held.take_all()[1]:
                only_logprobs = not frame.choices and b'"logprobs":{' in frame.data
                if only_logprobs or (frame.choices and frame.choices <= sound):
                    self._send(frame)
                elif not frame.has(CallDelta):
                    writer.note_frame(frame.data, sent=False)
            self._out.append(writer.ending(rewrites, transcript.usage))
        else:
            if changed or stream.edited:
                self._begin_editing(stream)
                self._write([text for rewrite in rewrites for text in rewrite.texts])
            rest = b"".join(frame.data for frame in stream.held.take_all()[1])
            self._out.append(writer.renumbered(rest) if stream.edited else rest)
        out, self._out = self._out, []
        return b"".join(out)
