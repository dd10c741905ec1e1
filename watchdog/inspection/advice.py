"""Fits a cause's advice to what is known about the engine and its other responses. No I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .verdicts import Cause

FROM_THE_REQUEST = frozenset(
    {Cause.NO_TOOLS, Cause.MARKUP_CUT_OFF, Cause.MARKUP_INTERRUPTED, Cause.ARGUMENTS_CUT_OFF}
)
"""The request's tools, its token limit or its early end account for these, whatever the engine."""

_TOOL_PARSER, _REASONING_PARSER = "tool_call_parser", "reasoning_parser"
_PARSER_OF = {
    Cause.UNPARSED_CALL: _TOOL_PARSER,
    Cause.WRONG_DIALECT: _TOOL_PARSER,
    Cause.THINKING_IN_CONTENT: _REASONING_PARSER,
    Cause.CALL_IN_REASONING: _REASONING_PARSER,
}
_MOST = 0.5
_WHAT_VARIES = "Suspect what varies between requests: the KV cache, the load, a rank or sampling."


@dataclass(frozen=True, slots=True)
class Known:
    flags: tuple[Mapping[str, Any], ...] = ()
    """Those of each engine that may have given the response."""
    clean_share: float | None = None
    parsed_calls: int | None = None
    """Clean responses with a tool call, since the bad ones began."""
    suspect: str = ""
    """A sentence on what the bad responses' pattern points to."""
    corrupt: bool = False
    """Probes have confirmed that the engine returns wrong data."""
    audited: str = ""
    """The next step, if audits of the bad responses have shown whose fault they are."""


def advice_for(cause: Cause, known: Known) -> str:
    if cause in FROM_THE_REQUEST:
        return cause.advice
    parser = _PARSER_OF.get(cause)
    is_set = _is_set(parser, known.flags) if parser else None
    option = f"--{parser}".replace("_", "-")
    if is_set is False:
        return f"An engine runs without {option}: set the one that matches the model."
    if known.corrupt:
        return "The wrong data that probes or audits have found can cause this, so cure that first."
    if known.audited:
        return known.audited
    if parser == _TOOL_PARSER and known.parsed_calls:
        cleared = f"The parser works: {known.parsed_calls} other responses had valid calls."
        return f"{cleared} {known.suspect or _WHAT_VARIES}"
    if is_set and known.clean_share is not None and known.clean_share > _MOST:
        cleared = f"{option} is set, and {known.clean_share:.0%} of responses are clean."
        return f"{cleared} {known.suspect or _next_look(parser, known)}"
    return known.suspect or cause.advice


def _next_look(parser: str | None, known: Known) -> str:
    """Clean responses say little about a parser that they may never have needed."""
    if parser == _REASONING_PARSER:
        return f"The bad ones may differ in thinking mode. {_WHAT_VARIES}"
    if known.parsed_calls == 0:
        return "None of those has a call, though: `sglang-watchdog doctor` tries one."
    return _WHAT_VARIES


def _is_set(name: str, flags: Iterable[Mapping[str, Any]]) -> bool | None:
    """None if no engine reports the flag. A prefill server parses nothing that clients see."""
    answering = (each for each in flags if each.get("disaggregation_mode") != "prefill")
    values = [each[name] for each in answering if name in each]
    return all(values) if values else None
