"""Gathers the deltas of one response into inspected choices, and those into a judgement."""

from collections.abc import Callable

from ...wire.decoding import TooLarge, UnknownEncoding, Unreadable
from ...wire.deltas import CallDelta, ChoiceStop, Delta, Done, Opaque, ReportedError, Text, Usage
from ...wire.reading import NO_USAGE, merge_usage
from ...wire.request import ApiRequest, RequestFacts
from ...wire.routes import ApiFormat
from .. import output
from ..choice import ChoiceInspector
from ..context import Context, DeclaredTools, Prompt
from ..output import Finish, Output
from ..served_model import ServedModel
from ..settings import InspectionSettings
from ..verdicts import Place, Report, Verdict
from .judgement import JudgedChoice, Judgement, Skip

MAX_CHOICES = 128
MAX_KEPT = 256 << 10
"""Characters of one response that are kept as evidence. All of it is inspected."""
_FINISHES = {finish.value: finish for finish in Finish}
_INTERRUPTED = Finish.INTERRUPTED
_PLACES = (Place.CONTENT, Place.REASONING)


def place_of(text: Text) -> Place:
    return _PLACES[text.reasoning]


ModelLookup = Callable[[str], ServedModel]
"""Gives the model that has answered a request, which asked for the model of this name."""


def model_named(name: str, parser: str | None = None) -> ServedModel:
    """Where no engine can be asked, the name in the request is all that is known."""
    return ServedModel.of([{"model_path": name}], parser)


def context_for(request: ApiRequest, api: ApiFormat, model: ModelLookup = model_named) -> Context:
    def declared() -> DeclaredTools:
        return DeclaredTools(request.schemas, request.allowed, request.parallel, request.structured)

    def prompt() -> Prompt:
        return Prompt(**request.texts, tool_descriptions=request.descriptions)

    return Context(declared, prompt, lambda: model(request.model), raw=api.raw)


class JudgedRequest:
    """The request whose response is judged. If it is unreadable, its tools are unknown."""

    def __init__(
        self, api: ApiFormat, body: bytes, settings: InspectionSettings, model: ModelLookup
    ) -> None:
        self.api = api
        self.settings = settings
        self.parsed: ApiRequest | None = None
        try:
            self.parsed = request = ApiRequest(api, body)
        except Unreadable:
            self.context = Context(
                lambda: DeclaredTools(known=False), model=lambda: model(""), raw=api.raw
            )
            self.facts = RequestFacts()
        else:
            self.context = context_for(request, api, model)
            self.facts = request.facts


class ChoiceTranscript:
    """The inspector of one choice, and the part of its output that is kept as evidence."""

    __slots__ = ("finish", "hit_stop", "ids", "inspector", "kept", "reason", "truncated")

    def __init__(self, request: JudgedRequest) -> None:
        self.inspector = ChoiceInspector(request.context, request.settings)
        self.kept = (bytearray(), bytearray())
        """The content and the reasoning, in UTF-8."""
        self.truncated = self.hit_stop = False
        self.ids: dict[int, str] = {}
        self.reason: str | None = None
        self.finish = _INTERRUPTED

    def to_judged(self, index: int, report: Report, usage: output.ChoiceUsage) -> JudgedChoice:
        content, reasoning = self.kept
        calls = tuple(self.inspector.calls.values())
        produced = Output(content.decode(), reasoning.decode(), calls, self.finish, usage)
        other = self.inspector.other_output
        return JudgedChoice(
            index, produced, report, self.reason, self.truncated, other, self.hit_stop
        )


class Transcript:
    def __init__(self, request: JudgedRequest, *, streamed: bool) -> None:
        self.request = request
        self.choices: dict[int, ChoiceTranscript] = {}
        self.usage = NO_USAGE
        self.done = False
        self.skipped: Skip | None = None
        self._streamed = streamed
        self._room = MAX_KEPT

    def choice(self, index: int) -> ChoiceTranscript:
        if index not in self.choices:
            if len(self.choices) >= MAX_CHOICES:
                raise TooLarge(f"more than {MAX_CHOICES} choices")
            self.choices[index] = ChoiceTranscript(self.request)
        return self.choices[index]

    def keep(self, text: Text) -> ChoiceTranscript:
        """Stores the text as evidence, as far as there is room, without inspecting it."""
        choice = self.choice(text.choice)
        if len(text.text) <= self._room:
            self._room -= len(text.text)
            choice.kept[text.reasoning].extend(text.text.encode())
        else:
            choice.kept[text.reasoning].extend(text.text[: self._room].encode())
            self._room, choice.truncated = 0, True
        return choice

    def add(self, delta: Delta) -> None:
        if type(delta) is Text:
            self.keep(delta).inspector.text(place_of(delta)).feed(delta.text)
        elif type(delta) is ChoiceStop:
            choice = self.choice(delta.choice)
            choice.reason, choice.hit_stop = delta.reason, delta.by_stop_string
            choice.finish = _FINISHES.get(delta.reason, _INTERRUPTED)
        elif type(delta) is Usage:
            self.usage = merge_usage(self.usage, delta)
        elif type(delta) is Done:
            self.done = True
        elif type(delta) is CallDelta:
            choice = self.choice(delta.choice)
            choice.inspector.call(delta.index, delta.name, delta.arguments)
            if delta.id:
                choice.ids.setdefault(delta.index, delta.id)
        elif type(delta) is Opaque:
            self.choice(delta.choice).inspector.other_output = True
        elif type(delta) is ReportedError:
            self.skipped = Skip.ENGINE_ERROR

    def give_up(self, error: Unreadable) -> None:
        """Records why the rest of the response cannot be read."""
        skips = {TooLarge: Skip.TOO_LARGE, UnknownEncoding: Skip.UNKNOWN_ENCODING}
        self.skipped = skips.get(type(error), Skip.UNREADABLE)

    @property
    def own_usage(self) -> output.ChoiceUsage:
        """The token counts, if they belong to a single choice and to text that the client sees."""
        parsed, usage = self.request.parsed, self.usage
        hidden = parsed and parsed.hides_reasoning and not usage.reasoning_tokens
        if len(self.choices) > 1 or hidden:
            return output.NO_USAGE
        return output.ChoiceUsage(usage.completion_tokens, usage.reasoning_tokens)

    def judge(self, reports: dict[int, Report] | None = None) -> Judgement:
        """Finishes the inspectors, unless the caller has done so and passes their `reports`."""
        usage, skipped, facts = self.own_usage, self.skipped, self.request.facts
        judged = []
        for index, choice in self.choices.items():
            if reports is None or index in reports:
                report = (
                    reports[index] if reports else choice.inspector.finish(choice.finish, usage)
                )
                judged.append(choice.to_judged(index, report, usage))
            if choice.finish is _INTERRUPTED:
                skipped = skipped or Skip.CUT_SHORT
        if not (skipped or self.choices):
            skipped = Skip.UNREADABLE if self.done else Skip.CUT_SHORT
        faults = [each.report.verdict for each in judged if each.report.findings]
        if skipped and not faults:
            return Judgement(None, skipped, (), facts, self.usage, self._streamed)
        verdict = min(faults, key=lambda fault: fault.rank) if faults else Verdict.CLEAN
        return Judgement(verdict, None, tuple(judged), facts, self.usage, self._streamed)
