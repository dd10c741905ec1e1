"""Gathers the deltas of one response into inspected choices, and those into a judgement."""

from ..inspection import output
from ..inspection.context import Context
from ..inspection.inspector import Inspector
from ..inspection.output import Finish, Output
from ..inspection.settings import InspectionSettings
from ..inspection.verdicts import Place, Report, Verdict
from ..wire.api import Api
from ..wire.decoding import TooLarge, UnknownEncoding, Unreadable
from ..wire.deltas import CallPiece, Delta, Done, Failure, Opaque, Stop, Text, Usage
from ..wire.reading import merged
from ..wire.request import Request
from .contexts import context_for, facts_of
from .judgement import JudgedChoice, Judgement, RequestFacts, Skip

MAX_CHOICES = 128
MAX_KEPT = 256 << 10
"""Characters of one response that are kept as evidence. All of it is inspected."""
_FINISHES = {finish.value: finish for finish in Finish}
_PLACES = (Place.CONTENT, Place.REASONING)


def place_of(text: Text) -> Place:
    return _PLACES[text.reasoning]


class Subject:
    """A request whose response is to be judged. Without one, nothing is known of its tools."""

    def __init__(
        self, api: Api, request: Request | None, settings: InspectionSettings, model: str = ""
    ) -> None:
        self.api = api
        self.request = request
        self.settings = settings
        self.context = context_for(request, api, model) if request else Context.unknown(raw=api.raw)
        self.facts = facts_of(request) if request else RequestFacts()


class Choice:
    __slots__ = ("ids", "inspector", "kept", "reason", "truncated")

    def __init__(self, subject: Subject) -> None:
        self.inspector = Inspector(subject.context, subject.settings)
        self.kept = (bytearray(), bytearray())
        """The content and the reasoning, in UTF-8."""
        self.truncated = False
        self.ids: dict[int, str] = {}
        self.reason: str | None = None

    @property
    def finish(self) -> Finish:
        return _FINISHES.get(self.reason or "", Finish.INTERRUPTED)


class Transcript:
    def __init__(self, subject: Subject, *, streamed: bool) -> None:
        self.subject = subject
        self.choices: dict[int, Choice] = {}
        self.usage = Usage()
        self.done = False
        self.skipped: Skip | None = None
        self._streamed = streamed
        self._room = MAX_KEPT

    def choice(self, index: int) -> Choice:
        if index not in self.choices:
            if len(self.choices) >= MAX_CHOICES:
                raise TooLarge(f"more than {MAX_CHOICES} choices")
            self.choices[index] = Choice(self.subject)
        return self.choices[index]

    def keep(self, text: Text) -> Choice:
        choice = self.choice(text.choice)
        if len(text.text) <= self._room:
            self._room -= len(text.text)
            choice.kept[text.reasoning].extend(text.text.encode())
        else:
            choice.kept[text.reasoning].extend(text.text[: self._room].encode())
            self._room, choice.truncated = 0, True
        return choice

    def add(self, delta: Delta) -> None:
        match delta:
            case Text():
                self.keep(delta).inspector.text(place_of(delta)).feed(delta.text)
            case CallPiece():
                choice = self.choice(delta.choice)
                choice.inspector.call(delta.index, delta.name, delta.arguments)
                if delta.id:
                    choice.ids.setdefault(delta.index, delta.id)
            case Opaque():
                self.choice(delta.choice).inspector.other_output = True
            case Stop():
                self.choice(delta.choice).reason = delta.reason
            case Usage():
                self.usage = merged(self.usage, delta)
            case Failure():
                self.skipped = Skip.ENGINE_ERROR
            case Done():
                self.done = True

    def give_up(self, error: Unreadable) -> None:
        skips = {TooLarge: Skip.TOO_LARGE, UnknownEncoding: Skip.UNKNOWN_ENCODING}
        self.skipped = skips.get(type(error), Skip.UNREADABLE)

    @property
    def own_usage(self) -> output.Usage:
        """The counts, if they are those of one choice and of text that the client can see."""
        request, usage = self.subject.request, self.usage
        hidden = request and request.hides_reasoning and not usage.reasoning_tokens
        if len(self.choices) > 1 or hidden:
            return output.NO_USAGE
        return output.Usage(usage.completion_tokens, usage.reasoning_tokens)

    def judge(self, reports: dict[int, Report] | None = None) -> Judgement:
        """`reports` is for a caller that has already finished the inspectors."""
        if reports is None:
            usage = self.own_usage
            reports = {i: c.inspector.finish(c.finish, usage) for i, c in self.choices.items()}
        verdicts = [report.verdict for report in reports.values()]
        verdict = min(verdicts, key=lambda verdict: verdict.rank, default=Verdict.CLEAN)
        skipped = self.skipped
        if not skipped and any(c.finish is Finish.INTERRUPTED for c in self.choices.values()):
            skipped = Skip.CUT_SHORT
        if not (skipped or self.choices):
            skipped = Skip.UNREADABLE if self.done else Skip.CUT_SHORT
        facts, usage_seen = self.subject.facts, self.usage
        if verdict is Verdict.CLEAN and skipped:
            return Judgement(None, skipped, (), facts, usage_seen, self._streamed)
        choices = tuple(self._judged(index, report) for index, report in reports.items())
        return Judgement(verdict, None, choices, facts, usage_seen, self._streamed)

    def _judged(self, index: int, report: Report) -> JudgedChoice:
        choice = self.choices[index]
        content, reasoning = (text.decode() for text in choice.kept)
        calls = tuple(choice.inspector.calls.values())
        produced = Output(content, reasoning, calls, choice.finish, self.own_usage)
        return JudgedChoice(index, produced, report, choice.reason, choice.truncated)
