"""Verdicts, their causes, and the report on one choice."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from .output import Call

EXCERPT_BEFORE = 40
EXCERPT_LENGTH = 160


class Verdict(StrEnum):
    """In order of precedence: a response gets the first that applies."""

    DEGENERATE = "degenerate"
    LEAK = "leak"
    BROKEN_CALL = "broken_call"
    SWALLOWED = "swallowed"
    CLEAN = "clean"

    @property
    def rank(self) -> int:
        """0 for the most severe. A response gets the lowest-ranked verdict of its choices."""
        return list(Verdict).index(self)


class Cause(StrEnum):
    """Why a response is not clean. Each cause belongs to one verdict."""

    LOOP = "loop"
    NEAR_LOOP = "near_loop"
    FLOOD = "flood"
    DECAY_AFTER_CALLS = "decay_after_calls"
    ATTRIBUTE_SALAD = "attribute_salad"
    SCRIPT_SALAD = "script_salad"
    MOJIBAKE = "mojibake"
    TOKEN_SALAD = "token_salad"
    JUNK_FRAGMENT = "junk_fragment"
    WORD_RUN = "word_run"
    REPEATED_CALL = "repeated_call"

    UNPARSED_CALL = "unparsed_call"
    WRONG_DIALECT = "wrong_dialect"
    MARKUP_CUT_OFF = "markup_cut_off"
    MARKUP_INTERRUPTED = "markup_interrupted"
    DAMAGED_MARKUP = "damaged_markup"
    NO_TOOLS = "no_tools"
    CALL_IN_REASONING = "call_in_reasoning"
    MARKUP_IN_ARGUMENTS = "markup_in_arguments"
    THINKING_IN_CONTENT = "thinking_in_content"
    STRAY_TOKEN = "stray_token"
    CUSTOM_MARKER = "custom_marker"

    ARGUMENTS_CUT_OFF = "arguments_cut_off"
    INVALID_JSON = "invalid_json"
    SCHEMA_MISMATCH = "schema_mismatch"
    UNDECLARED_TOOL = "undeclared_tool"

    NO_ANSWER = "no_answer"
    MISSING_OUTPUT = "missing_output"
    EMPTY_ANSWERS = "empty_answers"

    @property
    def verdict(self) -> Verdict:
        return _CAUSES[self][0]

    @property
    def advice(self) -> str:
        """One sentence on what to check."""
        return _CAUSES[self][1]


_ADVICE = {
    Verdict.DEGENERATE: {
        Cause.LOOP: "Check for greedy or low-temperature sampling; if it comes only under load, "
        "suspect the KV cache or speculative decoding.",
        Cause.NEAR_LOOP: "Check the sampling parameters against the model card, and whether the "
        "conversation has grown too long for the model.",
        Cause.FLOOD: "Check for NaN logits from quantization, the KV cache type or a kernel, and "
        "for a grammar that allows endless whitespace.",
        Cause.DECAY_AFTER_CALLS: "A higher token limit or another parser will not help: replay "
        "under load with the hierarchical cache and speculative decoding off in turn.",
        Cause.ATTRIBUTE_SALAD: "The model lost its place inside markup: replay with a fresh "
        "cache_salt to tell a corrupt cached prefix from sampling.",
        Cause.SCRIPT_SALAD: "Check for a high temperature without top_p, then for corrupt weights, "
        "KV cache or KV transfer.",
        Cause.MOJIBAKE: "Check that the tokenizer files and the transformers version match the "
        "model.",
        Cause.TOKEN_SALAD: "Unless the temperature is very high, suspect the KV cache or the KV "
        "transfer: replay with the prefix cache bypassed.",
        Cause.JUNK_FRAGMENT: "Suspect the KV cache, its data type or the quantization: replay with "
        "the prefix cache bypassed.",
        Cause.WORD_RUN: "Check for a repetition or frequency penalty, which bans the small words "
        "in a long answer. Without one, suspect the KV cache.",
        Cause.REPEATED_CALL: "Check for greedy sampling, and that the model's end-of-turn token "
        "stops generation.",
    },
    Verdict.LEAK: {
        Cause.UNPARSED_CALL: "The call is well formed. If no call is ever parsed, check that "
        "--tool-call-parser is set and matches the model.",
        Cause.WRONG_DIALECT: "The markup is not in this model's format: check the chat template, "
        "and --tool-call-parser, which also picks the prompt encoder.",
        Cause.MARKUP_CUT_OFF: "The output ended inside a call: raise max_tokens.",
        Cause.MARKUP_INTERRUPTED: "The client hung up, or the request was aborted, inside a call: "
        "see whether whole responses leak too.",
        Cause.DAMAGED_MARKUP: "The model misspelt its own markup: check sampling and "
        "quantization, or constrain it with strict tools.",
        Cause.NO_TOOLS: "No parser runs without tools or with tool_choice none: check that the "
        "client sends its tools on every turn.",
        Cause.CALL_IN_REASONING: "The model called a tool before it closed its thinking: check "
        "--reasoning-parser and the template's thinking mode.",
        Cause.MARKUP_IN_ARGUMENTS: "A value ran on past a damaged closer: constrain the output "
        "with strict tools, and check what the tool did with it.",
        Cause.THINKING_IN_CONTENT: "Check that --reasoning-parser is set and agrees with the "
        "request's thinking mode.",
        Cause.STRAY_TOKEN: "Check the model's stop tokens, the chat template and "
        "skip_special_tokens.",
        Cause.CUSTOM_MARKER: "A string from inspection.markers appeared: check the parser that "
        "should have consumed it.",
    },
    Verdict.BROKEN_CALL: {
        Cause.ARGUMENTS_CUT_OFF: "The token limit fell inside the arguments: raise max_tokens.",
        Cause.INVALID_JSON: "The parser passed on a malformed call: constrain the output with "
        "strict tools.",
        Cause.SCHEMA_MISMATCH: "Compare the arguments with the tool's schema; empty ones mean "
        "that the parser dropped a body that it did not expect.",
        Cause.UNDECLARED_TOOL: "Check whether the prompt or the history names a tool that this "
        "request does not declare.",
    },
    Verdict.SWALLOWED: {
        Cause.NO_ANSWER: "Replay the prompt on /generate to see what the reasoning or tool-call "
        "parser consumed.",
        Cause.MISSING_OUTPUT: "The parser probably dropped a malformed call: look for 'Dropping' "
        "in the engine's log, or replay the prompt on /generate.",
        Cause.EMPTY_ANSWERS: "The model keeps ending its turn at once: suspect the KV cache, the "
        "chat template or a stop string.",
    },
}
_CAUSES = {
    cause: (verdict, advice)
    for verdict, causes in _ADVICE.items()
    for cause, advice in causes.items()
}


class Place(StrEnum):
    """The part of a choice that a finding is in."""

    CONTENT = "content"
    REASONING = "reasoning"
    ARGUMENTS = "arguments"


class Excerpt(NamedTuple):
    """A short extract of the output, and the index in it at which the fault begins."""

    text: str = ""
    mark: int = 0

    @classmethod
    def around(cls, text: str, index: int) -> "Excerpt":
        start = max(0, index - EXCERPT_BEFORE)
        return cls(text[start : start + EXCERPT_LENGTH], index - start)


@dataclass(frozen=True, slots=True)
class Finding:
    """One fault. `excerpt` and `detail` may hold the model's text; the rest never does."""

    cause: Cause
    place: Place
    offset: int
    """Where the fault begins, in characters from the start of the field that `place` names."""
    excerpt: Excerpt
    detail: str = ""
    """For example the markup's dialect, the loop's period or the schema violation."""
    call: int | None = None
    """The index of the call, if the finding is in a call's arguments."""
    doubtful: bool = False
    """The client may be able to use the output as it is. So it is counted, and left alone."""

    @property
    def verdict(self) -> Verdict:
        return self.cause.verdict

    @property
    def advice(self) -> str:
        return self.cause.advice


class Runaway(NamedTuple):
    """Degenerate text that does not end, after `clean_length` good characters of its field."""

    place: Place
    clean_length: int


@dataclass(frozen=True, slots=True)
class Report:
    """The judgement of one choice, and what repair can do for it."""

    findings: tuple[Finding, ...] = ()
    """Sorted with the most severe first."""
    history_leaked: bool = False
    """An earlier assistant message in the request holds leaked markup, which models imitate."""
    salvaged: tuple[Call, ...] = ()
    """Leaked calls that may be delivered after the engine's own, in order."""
    broken: frozenset[int] = frozenset()
    """The indexes of the engine's calls that cannot be used, or only repeat another."""
    repairable: bool = False
    """Rewriting the response is enough to make it usable, so no retry is needed."""
    runaway: Runaway | None = None

    @property
    def verdict(self) -> Verdict:
        return self.findings[0].verdict if self.findings else Verdict.CLEAN

    @property
    def faulty(self) -> bool:
        """Whether it has a finding that is not doubtful, so that repair may act."""
        return not all(finding.doubtful for finding in self.findings)
