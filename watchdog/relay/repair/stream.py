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
from ...wire.decoding import TooLarge, Unreadable
from ...wire.deltas import CallDelta, ChoiceStop, Delta, ReportedError, Text, Usage
from ...wire.text_batching import TextBatcher
from ...wire.writing import Writer
from ..steps import Ending, FastPath, Step, StopEngine
from .base import Repairer
from .choice import ChoiceRepairer, RepairedChoice
from .fast_frames import ArgumentBatcher, PlainTextLane
from .held_frames import Frame, HeldFrames

_FRAMES_PER_BATCH = 32
"""A read of many frames is inspected in batches of this size, and may pause after each."""


class StreamRepairer(Repairer):
    def __init__(self, request: JudgedRequest, first_writer: Writer | None = None) -> None:
        """A retry gets the writer of the first response, which knows what the client has."""
        super().__init__(request)
        self._reader = request.api.spec.reader()
        self._writer = first_writer or request.api.new_writer()
        self._splitter = sse.Splitter()
        self._transcript = Transcript(request, streamed=True)
        self._single_choice = request.parsed is not None and request.parsed.choices == 1
        self._choices: dict[int, ChoiceRepairer] = {}
        self._repaired: dict[int, RepairedChoice] = {}
        self._clean_choices: set[int] = set()
        """The choices that have ended while others go on, and need no repair."""
        self._held = HeldFrames()
        self._plain_text = TextBatcher(PlainTextLane)
        self._arguments = ArgumentBatcher()
        self._batcher: TextBatcher | None = None
        """One of those two. A frame that it accepts is inspected later, in a batch."""
        self._edited = False
        """Some text has been changed, so from here on held text is written in new frames."""
        self._rewriting = first_writer is not None
        """The engine's frames no longer fit what the client has, so none is passed on."""
        self._saw_first_event = first_writer is not None
        self._retry: StreamRepairer | None = None
        self._stopped = self._gave_up = False
        self._pending: list[bytes] = []
        """The frames of the current `feed` that are still to be processed, in reverse order."""
        self._out: list[bytes] = []

    def for_retry(self) -> Repairer:
        self._retry = StreamRepairer(self._request, self._writer)
        return self._retry

    def feed(self, data: bytes) -> Step:
        if self._gave_up:
            return Step(data)
        try:
            frames = self._splitter.feed(data)
            one = frames.find(b"\n\n") == len(frames) - 2
            self._pending = pending = [frames] if one else sse.split(frames)[::-1]
            while pending:
                self._process(pending[-1])
                pending.pop()
                if self._held.is_full:
                    raise TooLarge
                if pending and not len(pending) % _FRAMES_PER_BATCH:
                    self._inspect_batch()
                    pause_point()
                if pending and self._has_run_away():
                    pending.clear()  # The stream is cut here, however large the read was.
            self._inspect_batch()
        except Unreadable as error:
            self._transcript.give_up(error)
            self._gave_up = True
            return Step(self.abandon())
        if self._splitter.rest:
            self._batcher = None
        self._stopped = self._has_run_away()
        out, self._out = self._out, []
        return self._step(out[0] if len(out) == 1 else b"".join(out))

    def catch_up(self, batch: bytes) -> Step:
        self._inspect(batch)
        return self._step(b"")

    def end(self, *, complete: bool) -> Step:
        self._inspect_batch()
        self._batcher = None
        rest, transcript = self._splitter.flush(), self._transcript
        data = self.feed(rest).data if complete and sse.is_whole(rest) else b""
        if self._gave_up:
            self.judgement = transcript.judge()
            return Step(data)
        for index, choice in transcript.choices.items():
            if index not in self._repaired:
                finish = Finish.LENGTH if self._stopped else choice.finish
                self._repaired[index] = self._choice(index).finish(finish, transcript.own_usage)
        return Step(data, self._judge(transcript, self._repaired), holding=True)

    def ending(self) -> Ending:
        """The rest of the stream: the engine's held frames if they still fit, or else new ones."""
        if self._gave_up:
            return Ending()
        self._rewriting |= bool(self._retry and self._retry._choices)
        transcript, writer, clean = self._transcript, self._writer, self._clean_choices
        rewrites = [each.rewrite for index, each in self._repaired.items() if index not in clean]
        cut = any(repaired.finish is Finish.INTERRUPTED for repaired in self._repaired.values())
        ended = all(choice.reason for choice in transcript.choices.values())
        failed = not self._repaired or (cut and not ended)
        changed = self._rewriting
        if not failed:
            self._note_actions(self._repaired)
            changed |= self._stopped or any(each.actions for each in self._repaired.values())
        if changed and not failed:
            self._begin_editing()
            for frame in self._held.take_all()[1]:
                only_logprobs = not frame.choices and b'"logprobs":{' in frame.data
                if only_logprobs or (frame.choices and frame.choices <= clean):
                    self._send(frame)
                elif not frame.has(CallDelta):
                    writer.note_frame(frame.data, sent=False)
            self._out.append(writer.ending(rewrites, transcript.usage))
        else:
            if changed or self._edited:
                self._begin_editing()
                self._write([text for rewrite in rewrites for text in rewrite.texts])
            rest = b"".join(frame.data for frame in self._held.take_all()[1])
            self._out.append(writer.renumbered(rest) if self._edited else rest)
        out, self._out = self._out, []
        return Ending(b"".join(out))

    def abandon(self) -> bytes:
        frames, self._batcher, self.sent_content = self._out, None, True
        with suppress(Exception):  # The error that led here may be raised again.
            for choice in self._choices.values() if self._edited else ():
                frames += map(self._writer.text, choice.abandon())
        frames += [frame.data for frame in self._held.take_all()[1]]
        frames.append(self._arguments.take_frames())
        frames += [*self._pending[::-1], bytes(self._splitter.rest)]
        self._out, self._pending = [], []
        self._splitter.rest.clear()
        return b"".join(frames)

    def _step(self, data: bytes) -> Step:
        then = StopEngine() if self._stopped else FastPath(self._batcher) if self._batcher else None
        holding = bool(self._held.frames) or any(each.holding for each in self._choices.values())
        finished = any(each.reason for each in self._transcript.choices.values())
        return Step(data, then, holding, finished)

    def _choice(self, index: int) -> ChoiceRepairer:
        if index not in self._choices:
            self._choices[index] = ChoiceRepairer(
                index, self._transcript.choice(index), streaming=True, may_retry=self._single_choice
            )
        return self._choices[index]

    def _inspect_batch(self) -> None:
        if self._batcher and (batch := self._batcher.drain()):
            self._inspect(batch)

    def _inspect(self, batch: bytes) -> None:
        if arguments := self._arguments.take_frames():
            # They are the same call's as the frame before, and are held for the same reason.
            self._held.add(Frame(arguments, [], self._held.frames[-1].others))
        for frame in sse.split(batch):
            for delta in self._reader.frame(frame):
                if isinstance(delta, Text):
                    self._writer.note_sent_text(delta, frame)
                    self._repair(delta)
                else:
                    if not arguments:
                        self._writer.note_frame(frame, sent=True)
                    self._transcript.add(delta)
        if self._has_run_away() or self._held.is_full:
            self._batcher = None

    def _has_run_away(self) -> bool:
        choice = self._transcript.choices.get(0) if self._single_choice else None
        return bool(choice and not choice.reason and choice.inspector.runaway)

    def _process(self, data: bytes) -> None:
        if self._batcher and self._batcher.try_append(data, 0, len(data)):
            if self._batcher.passes:
                self._out.append(data)
            return
        self._inspect_batch()
        self._batcher = None
        deltas = self._reader.frame(data)
        if not self._saw_first_event:
            self._writer.note_frame(data, sent=False)
            self._saw_first_event = bool(deltas) or b"{" in data
        texts = [delta for delta in deltas if isinstance(delta, Text)]
        others: list[Delta] = [delta for delta in deltas if not isinstance(delta, Text)]
        frame, results = Frame(data, texts, others), [self._repair(text) for text in texts]
        for delta in others:
            self._transcript.add(delta)
        in_step = not (self._rewriting or self._held.frames)
        if in_step and results == [None] and not others:
            self._send(frame)
        else:
            self._hold(frame, results, in_step=in_step)
        self._batcher = self._batcher_after(frame)

    def _hold(self, frame: Frame, results: list[list[Text] | None], *, in_step: bool) -> None:
        """`results` has what repair releases for each text of the frame, or None for all of it."""
        released: list[Text] = []
        for text, result in zip(frame.texts, results, strict=True):
            released += [text] if result is None else result
        edits = any(self._edited or self._choices[t.choice].removed_markup for t in frame.texts)
        passes_now = (
            in_step and all(r is None for r in results) and not frame.has(CallDelta, ChoiceStop)
        )
        if self._rewriting or (edits and not passes_now):
            self._begin_editing()
            self._hold_without_text(frame)
            self._release()
            self._write(released)
        else:
            self._held.approve(released)
            self._held.add(frame)
        self._finish_early(frame)
        self._release()

    def _release(self) -> None:
        for frame in self._held.release(self._clean_choices):
            self._send(frame)

    def _batcher_after(self, frame: Frame) -> TextBatcher | None:
        """Lets in more frames like this one, if they would only be passed, or only be held."""
        plain_text, held = self._plain_text, self._held.frames
        for choice in frame.choices:
            plain_text.close(choice)
        if self._rewriting:
            return None
        match [delta for delta in (*frame.texts, *frame.others) if not isinstance(delta, Usage)]:
            case [CallDelta(id="", name="")] if self._single_choice:
                return self._arguments if self._arguments.open(0, frame.data) else None
            case [Text()] if self._request.settings.markers:
                pass  # A lane knows only how the built-in markers begin.
            case [Text() as text] if not held and b'"role":"' not in frame.data:
                if self._choices[text.choice].may_batch(place_of(text)):
                    lane = plain_text.open(text.choice, frame.data)
                    if isinstance(lane, PlainTextLane):
                        lane.preceding = text.text[-2:]
        return plain_text if plain_text.lanes and not held else None

    def _repair(self, text: Text) -> list[Text] | None:
        self._transcript.keep(text)
        return self._choice(text.choice).feed(text)

    def _finish_early(self, frame: Frame) -> None:
        """Judge one of several choices as soon as it ends, so that it holds up no other."""
        for stop in frame.others if not self._single_choice else ():
            if isinstance(stop, ChoiceStop) and stop.choice not in self._repaired:
                finish = self._transcript.choice(stop.choice).finish
                repaired = self._choice(stop.choice).finish(finish, NO_USAGE)
                self._repaired[stop.choice] = repaired
                if repaired.actions or len(frame.choices) > 1:
                    self._begin_editing()
                    continue
                self._clean_choices.add(stop.choice)
                if self._edited:
                    self._write(repaired.rewrite.texts)
                else:
                    self._held.approve(repaired.rewrite.texts)

    def _send(self, frame: Frame) -> None:
        """Send one of the engine's own frames."""
        self._out.append(frame.data)
        if frame.others or not frame.texts or b'"role":"' in frame.data:
            self._writer.note_frame(frame.data, sent=True)
        for text in frame.texts:
            self._writer.note_sent_text(text, frame.data)
            self.sent_content |= not text.reasoning

    def _write(self, texts: list[Text]) -> None:
        self._out += map(self._writer.text, texts)
        self.sent_content |= not all(text.reasoning for text in texts)

    def _begin_editing(self) -> None:
        """Write the text that the held frames owe the client, and keep the rest of them."""
        if self._edited:
            return
        self._edited = True
        # The engine's closing frames would repeat the text that was taken out.
        self._rewriting |= self._writer.has_blocks
        texts, frames = self._held.take_all()
        self._write(texts)
        for frame in frames:
            self._hold_without_text(frame)

    def _hold_without_text(self, frame: Frame) -> None:
        data = self._writer.without_text(frame.data) if frame.texts else frame.data
        if not self._rewriting or frame.has(ReportedError) or data[:1] == b":":
            if data:
                self._held.add(Frame(data, [], frame.others))
        elif not frame.has(CallDelta):
            self._writer.note_frame(data, sent=False)
