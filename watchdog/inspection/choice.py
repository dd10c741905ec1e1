"""Judges one choice from its content, reasoning and calls, fed in pieces of any size."""

from dataclasses import replace
from itertools import groupby

from ..common.slices import pause_point
from .calls.delivered import MAX_ARGUMENTS, CallInspector
from .calls.repeated import repeated_calls
from .context import Context
from .degeneration.detector import DegenerationDetector
from .exemptions import PromptExemptions
from .markup.leaks import MAX_SALVAGED, CheckedSegment, LeakDetector
from .markup.salvage import call_key
from .markup.scanner import markup_spans
from .output import NO_USAGE, Call, ChoiceUsage, Finish
from .settings import InspectionSettings
from .verdicts import Cause, Excerpt, Finding, Place, Report, Runaway, Verdict

DEFAULTS = InspectionSettings()
MAX_CALLS = 1024
_SLICE = 1024
"""A long text is fed in slices, which keeps the work linear in its length and lets it pause."""
_UNDECIDED_TEXT = 4096
"""For this many characters, text after a call may still turn out to be decay."""
_STOP_TOKENS = 8
"""An empty answer of this many tokens may be only an end token or a stop string."""
_SPARE_TOKENS = 32
"""Tokens that any answer may use invisibly. The next two are added per call and per argument."""
_CALL_MARKUP_TOKENS = 128
_ARGUMENT_MARKUP_TOKENS = 64
_REMOVABLE = frozenset({Cause.THINKING_IN_CONTENT, Cause.STRAY_TOKEN})
"""The causes that repair cures by just removing a token from the text."""
_CLEAN = Report()


class FieldInspector:
    """Checks one field of a choice (content or reasoning) for leaked markup and degeneration."""

    __slots__ = ("_runaway_chars", "degeneration", "leaks", "size")

    def __init__(
        self,
        place: Place,
        context: Context,
        exemptions: PromptExemptions,
        settings: InspectionSettings,
    ) -> None:
        self.degeneration = DegenerationDetector(place, exemptions)
        self._runaway_chars = settings.runaway_chars
        markers = settings.markers
        self.leaks = None if context.raw else LeakDetector(place, context, exemptions, markers)
        self.size = 0
        """The length of the text so far, in UTF-8 bytes."""

    @property
    def runaway_from(self) -> int | None:
        """Repetition must pass its bound. Markup that has decayed into salad is stopped sooner."""
        decay, since = self.degeneration, self.degeneration.salad_since
        if since is None or decay.seen - since < self._runaway_chars:
            return decay.runaway_from
        return since if self.leaks and self.leaks.has_leaked else decay.runaway_from

    @property
    def call_is_undecided(self) -> bool:
        """Whether the text after a leaked call may still be decay, and leave it a call."""
        following = self.leaks.size_after_calls if self.leaks else None
        if following is None:
            return False
        return following < _UNDECIDED_TEXT or self.degeneration.is_repeating

    def feed(self, text: str) -> list[CheckedSegment] | None:
        """Returns the segments that are now decided, or None if all of `text` is plain prose."""
        if len(text) > _SLICE:
            return self._feed_in_slices(text)
        self.size += len(text) if text.isascii() else len(text.encode(errors="replace"))
        self.degeneration.feed(text)
        leaks = self.leaks
        return None if leaks is None or leaks.try_feed_prose(text) else leaks.feed(text)

    def _feed_in_slices(self, text: str) -> list[CheckedSegment] | None:
        segments: list[CheckedSegment] = []
        plain = True
        for start in range(0, len(text), _SLICE):
            pause_point()
            found = self.feed(piece := text[start : start + _SLICE])
            segments += [piece] if found is None else found
            plain &= found is None
        if plain:
            return None
        joined: list[CheckedSegment] = []
        for is_prose, run in groupby(segments, key=lambda segment: isinstance(segment, str)):
            items = list(run)
            joined += ["".join(map(str, items))] if is_prose else items
        return joined

    def flush(self) -> list[CheckedSegment]:
        return self.leaks.feed("", final=True) if self.leaks and self.leaks.holding else []

    def finish(self, *, at_limit: bool) -> bool:
        """Returns True if the text holds neither leaked markup nor degeneration."""
        self.flush()
        self.degeneration.finish(at_limit=at_limit)
        found = self.degeneration.finding
        if self.leaks is None or self.leaks.found_nothing:
            return found is None
        self.leaks.settle(found)
        return False


class ChoiceInspector:
    def __init__(self, context: Context, settings: InspectionSettings = DEFAULTS) -> None:
        self._context = context
        self._settings = settings
        self._exemptions = PromptExemptions(context)
        self.texts: dict[Place, FieldInspector] = {}
        self._calls: dict[int, CallInspector] = {}
        self._argument_size = 0
        self.other_output = False
        """Set by the caller if the choice has output that is not judged, such as a refusal."""

    def text(self, place: Place) -> FieldInspector:
        if place not in self.texts:
            self.texts[place] = FieldInspector(
                place, self._context, self._exemptions, self._settings
            )
        return self.texts[place]

    def call(self, index: int, name: str = "", arguments: str = "") -> None:
        if index not in self._calls:
            if len(self._calls) >= MAX_CALLS:
                return
            self._calls[index] = CallInspector(index, self._exemptions)
        call = self._calls[index]
        call.name = call.name if name == call.name else (call.name + name)[:512]
        self._argument_size += len(arguments)
        for start in range(0, len(arguments) or 1, _SLICE):
            pause_point()
            call.feed(arguments[start : start + _SLICE], keep=self._argument_size <= MAX_ARGUMENTS)

    @property
    def calls(self) -> dict[int, Call]:
        return {index: call.call for index, call in self._calls.items()}

    @property
    def runaway(self) -> Runaway | None:
        for place, text in self.texts.items():
            if (clean_length := text.runaway_from) is not None:
                return Runaway(place, clean_length)
        for call in self._calls.values():
            if call.degeneration.runaway_from is not None:
                return Runaway(Place.ARGUMENTS, call.degeneration.runaway_from)
        return None

    def finish(self, finish: Finish, usage: ChoiceUsage = NO_USAGE) -> Report:
        """Returns the report. Call it once, after all output has been fed."""
        last = Place.CONTENT if Place.CONTENT in self.texts else Place.REASONING
        at_limit = finish is Finish.LENGTH and not self._calls
        clean = not self._calls
        for place, text in self.texts.items():
            clean &= text.finish(at_limit=at_limit and place is last)
        content = self._leaks(Place.CONTENT)
        answered = self.other_output or bool(content and content.answered)
        expected = finish.normal and not self._context.raw
        if clean and not (expected and self._swallowed(answered, usage)):
            return _CLEAN
        return self._report(finish, usage, answered)

    def _report(self, finish: Finish, usage: ChoiceUsage, answered: bool) -> Report:
        found, calls = self._call_findings(finish), self.calls
        unusable = (f for f in found if f.verdict is Verdict.BROKEN_CALL and not f.doubtful)
        broken = {finding.call for finding in unusable if finding.call is not None}
        at_limit = finish is Finish.LENGTH and self._argument_size <= MAX_ARGUMENTS
        for _, *copies in repeated_calls(calls) if at_limit else ():
            cause, detail = Cause.REPEATED_CALL, f"{len(copies) + 1} times"
            found.append(Finding(cause, Place.ARGUMENTS, 0, Excerpt(), detail, copies[0]))
            broken.update(copies)
        usable = [call for index, call in calls.items() if index not in broken]
        content, reasoning = (self._leaks(place) for place in (Place.CONTENT, Place.REASONING))
        # A call that was written while thinking counts only if it is the last thing in the turn.
        only_thought = content and content.ends_in_thought and (usable or not finish.normal)
        leaked = self._closing_calls(content, finish) if content and not only_thought else []
        found += content.findings(finish) if content else []
        # Markup in the reasoning is harmless if an answer or a call follows it.
        if reasoning and not (answered or usable or leaked):
            found += [replace(finding, doubtful=False) for finding in reasoning.findings(finish)]
            leaked = reasoning.calls if finish.normal else []
        found += self._degeneration_findings()
        if all(f.doubtful for f in found) and finish.normal and not self._context.raw:
            found += self._swallowed(answered, usage)
        if not found:
            return _CLEAN
        found.sort(key=lambda finding: (finding.verdict.rank, finding.doubtful))
        certain = [finding for finding in found if not finding.doubtful]
        decayed = not finish.normal or found[0].verdict is Verdict.DEGENERATE
        salvaged = () if finish is Finish.INTERRUPTED else self._new_calls(leaked, usable, decayed)
        removable = all(finding.cause in _REMOVABLE for finding in certain)
        intact = not any(f.place is Place.ARGUMENTS and f.call not in broken for f in certain)
        repairable = bool(certain and (salvaged or (usable and intact) or (removable and answered)))
        recent = () if self._context.raw else self._context.prompt.assistant[-64:]
        history_leaked = any(markup_spans(text[-8192:]) for text in recent)
        runaway = None if finish.normal else self.runaway
        return Report(
            tuple(found), history_leaked, salvaged, frozenset(broken), repairable, runaway
        )

    def _closing_calls(self, content: LeakDetector, finish: Finish) -> list[Call]:
        """The leaked calls that are known to end the turn.

        Where a runaway was cut, nobody knows what would have come next. So a call counts only if
        the runaway follows it. The start of one is only roughly known, so half of it is enough.
        """
        runaway = self.runaway
        if finish.normal or runaway is None or runaway.place is Place.ARGUMENTS:
            return content.calls
        text = self.texts[Place.CONTENT]
        if (clean_length := text.runaway_from) is None:
            return []
        return content.calls_before((clean_length + text.degeneration.seen) / 2)

    def _call_findings(self, finish: Finish) -> list[Finding]:
        last = max(self._calls, default=0)
        return [
            finding
            for index, call in self._calls.items()
            for finding in call.findings(self._context.declared, finish, last=index == last)
        ]

    def _leaks(self, place: Place) -> LeakDetector | None:
        return self.texts[place].leaks if place in self.texts else None

    def _degeneration_findings(self) -> list[Finding]:
        found = []
        for text in self.texts.values():
            if finding := text.degeneration.finding:
                leaks = text.leaks
                if leaks and leaks.calls and not leaks.begins_after(finding.offset):
                    detail = f"{finding.cause} after {len(leaks.calls)} valid calls"
                    finding = replace(finding, cause=Cause.DECAY_AFTER_CALLS, detail=detail)
                found.append(finding)
        return found

    def _new_calls(self, leaked: list[Call], parsed: list[Call], decayed: bool) -> tuple[Call, ...]:
        """Equal calls are all meant, unless the turn has `decayed` or has not come to its end."""
        if not leaked:
            return ()
        known = {call_key(call) for call in parsed}
        new = [call for call in leaked if call_key(call) not in known]
        if decayed:
            new = list({call_key(call): call for call in new}.values())
        room = len(new) if self._context.declared.parallel else 0 if parsed else 1
        return tuple(new[:room]) if len(new) <= MAX_SALVAGED else ()

    def _swallowed(self, answered: bool, usage: ChoiceUsage) -> list[Finding]:
        """Finds output that the engine generated but did not return."""
        tokens = usage.completion_tokens
        reasoning_size = self.texts[Place.REASONING].size if Place.REASONING in self.texts else 0
        content_size = self.texts[Place.CONTENT].size if Place.CONTENT in self.texts else 0
        if not (answered or self._calls):
            unknown = tokens is None and bool(self._context.declared.tools)
            if reasoning_size or unknown or (tokens or 0) > _STOP_TOKENS:
                detail = "no token count" if tokens is None else f"{tokens} tokens"
                return [Finding(Cause.NO_ANSWER, Place.CONTENT, 0, Excerpt(), detail)]
        elif tokens and not self.other_output:
            # No token is shorter than a byte, so the visible output explains at most this many.
            explained = content_size + (usage.reasoning_tokens or reasoning_size) + _SPARE_TOKENS
            for _, arguments in self.calls.values() if tokens > explained else ():
                explained += _CALL_MARKUP_TOKENS + len(arguments.encode(errors="replace"))
                explained += _ARGUMENT_MARKUP_TOKENS * arguments.count('":')
            if tokens > explained and self._argument_size <= MAX_ARGUMENTS:
                detail = f"{tokens} tokens for {content_size} bytes of answer"
                offset = self.texts[Place.CONTENT].degeneration.seen if content_size else 0
                return [Finding(Cause.MISSING_OUTPUT, Place.CONTENT, offset, Excerpt(), detail)]
        return []
