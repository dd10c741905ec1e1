"""The parts of a report that describe one bad response."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...inspection.advice import Known, advice_for
from ...inspection.verdicts import Cause
from ...store import clients
from ...store.records import Capture, Epoch, Shape, StoredFinding, StoredOutput
from ...wire.cache_salt import own_salt
from ..doctor.flag_checks import corruption_risks, flag_errors
from ..phrases import capitalized
from .advice import ReportAdvice
from .flags import flag_advice
from .markdown import bullets, code, collapsed, fence, plain, section, table, value

SHOWN_AROUND_MARK = 3000
"""Characters shown before and after a fault begins. GitHub refuses a report of over 65,536."""
MAX_SHOWN = 12

_WHAT_HAPPENED = {
    "degenerate": "the output stopped making sense",
    "leak": "markup reached the client as text",
    "broken_call": "the engine delivered a tool call that cannot be used",
    "swallowed": "the engine generated tokens and delivered nothing for them",
}
_EXPECTED = {
    "degenerate": "Coherent text, or well-formed calls, to the end.",
    "leak": "Calls in the structured field, thinking in its own, and no markup in the text.",
    "broken_call": "A declared tool, with JSON arguments that fit its schema.",
    "swallowed": "An answer or a call that accounts for the generated tokens.",
}


class OutputField(NamedTuple):
    """A choice's reasoning, its content or one call's arguments, with the findings in it."""

    label: str
    text: str
    findings: list[StoredFinding]

    @property
    def mark(self) -> int | None:
        """The offset at which the most severe finding begins."""
        return min(self.findings[0].offset, len(self.text)) if self.findings else None


def output_fields(capture: Capture) -> Iterator[OutputField]:
    for output in capture.outputs:
        prefix = f"choice {output.choice}, " if len(capture.outputs) > 1 else ""
        parts: list[tuple[str, str, int | None, str]] = [
            ("reasoning", "reasoning", None, output.reasoning),
            ("content", "content", None, output.content),
        ]
        for number, call in enumerate(output.calls):
            parts.append((f"arguments of {call.name[:80]}", "arguments", number, call.arguments))
        for label, field, index, text in parts:
            here = (output.choice, field, index)
            found = [f for f in capture.findings if (f.choice, f.field, f.call) == here]
            if text or index is not None:
                yield OutputField(prefix + label, text, found)


def _what_happened(capture: Capture) -> str:
    return _WHAT_HAPPENED.get(capture.response.verdict, "the response was bad")


def summary(capture: Capture) -> str:
    row = capture.response
    load = f"one of {row.concurrency} concurrent requests" if row.concurrency > 1 else "a request"
    return f"{_what_happened(capture)} in the response to {load} ({code(capture.id)})."


def findings(capture: Capture) -> list[str]:
    sampling = [(code(name), value(given)) for name, given in capture.sampling.items()]
    expected = _EXPECTED.get(capture.response.verdict, "A usable response.")
    return [
        section("How tools were invoked", table(("Request", ""), _invocation(capture))),
        section("Shape of the prompt", *_shape(capture.shape)),
        section("Expected against actual", f"**Expected:** {expected}", _actual(capture)),
        section("Raw output", *_raw_output(capture)),
        section(
            "Sampling parameters",
            table(("Parameter", "Value"), sampling) or "The request set none.",
            "The engine's defaults apply to the rest." if sampling else "",
        ),
    ]


def _body(capture: Capture) -> dict[str, Any]:
    try:
        body = json.loads(capture.tools or capture.request or "{}")
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}


def _invocation(capture: Capture) -> list[tuple[str, str]]:
    row, body = capture.response, _body(capture)
    declared = f"{row.tools}, in the request's `tools`" if row.tools else "none"
    rows = [
        ("Route", f"{code(capture.path)}, {'streamed' if capture.streamed else 'not streamed'}"),
        ("Tools declared", declared),
    ]
    known = capture.references
    ids = {"Response id": known.response_ids, "X-Request-Id": known.request_ids}
    ids |= {"Trace id": known.trace_ids}
    ids |= {"Client": [] if row.client is None else [clients.spelled(row.client)]}
    rows += [(name, ", ".join(map(code, given))) for name, given in ids.items() if given]
    if row.tools and body:
        choice = body.get("tool_choice", "auto (not set)")
        rows.append(("Tool choice", value(choice) if isinstance(choice, str) else "an object"))
    if capture.salted or own_salt((capture.request or "")[:100].encode()):
        rows.append(("Cache bypass", _bypass(row.cached_tokens)))
    figures = {
        "Earlier rounds": row.rounds,
        "Prompt tokens": row.prompt_tokens,
        "Of them cached": row.cached_tokens,
        "Concurrent requests": row.concurrency,
        "DP rank": row.dp_rank,
    }
    return rows + [(name, f"{number:,}") for name, number in figures.items() if number is not None]


def _shape(shape: Shape | None) -> list[str]:
    if shape is None:
        return []
    count, shown = len(shape.messages) + shape.left_out, shape.messages[-MAX_SHOWN:]
    rows = [
        (code(each.role), ", ".join(f"{code(part.kind)} {part.size:,}" for part in each.parts))
        for each in shown
    ]
    last = f" These are the last {len(shown)} of its {count:,} messages." * (count > len(shown))
    return [
        f"The request has {shape.size:,} bytes.{last}",
        table(("Role", "Parts, in bytes"), rows),
    ]


def _bypass(cached_tokens: int | None) -> str:
    if cached_tokens is None:
        return "asked for, but not confirmed: the engine gave no count of cached tokens"
    return "asked for, but tokens were cached" if cached_tokens else "confirmed"


def _actual(capture: Capture) -> str:
    tokens = capture.response.completion_tokens
    delivered = [_delivered(output) for output in capture.outputs[:MAX_SHOWN] if capture.has_text]
    if tokens is not None:
        delivered.append(f"The engine counted {tokens:,} completion tokens.")
    found = [
        f"{code(finding.verdict)}, {code(finding.cause)}: in {plain(finding.field)}, "
        f"from character {finding.offset:,}"
        for finding in capture.findings[:MAX_SHOWN]
    ]
    return f"**Actual:** {' '.join(delivered)}\n\n{bullets(found)}"


def _delivered(output: StoredOutput) -> str:
    calls = f"{len(output.calls)} tool call{'' if len(output.calls) == 1 else 's'}"
    size = f"{'over ' if output.truncated else ''}{len(output.content):,}"
    finish = f"finish reason {code(output.finish_reason)}" if output.finish_reason else "no finish"
    return f"{calls}, {size} characters of content, and {finish}."


def _raw_output(capture: Capture) -> list[str]:
    if not capture.has_text:
        return ["This watchdog is set to keep no text."]
    everything = list(output_fields(capture))
    shown = sorted(everything, key=lambda part: not part.findings)[:MAX_SHOWN]
    blocks = []
    for part in (part for part in everything if part in shown):
        blocks.append(f"{code(part.label)}:")
        blocks.extend(_marked(part))
    if len(shown) < len(everything):
        blocks.append(f"{len(everything) - len(shown)} more parts are left out.")
    return blocks or ["The response held no text and no call."]


def _marked(part: OutputField) -> list[str]:
    """Split the text at the fault. The label goes between two fences, where no output can be."""
    if part.mark is None:
        return _beginning(part.text, SHOWN_AROUND_MARK // 3)
    start = max(0, part.mark - SHOWN_AROUND_MARK)
    blocks = [f"The first {start:,} characters are left out."] if start else []
    if part.mark:
        blocks.append(fence(part.text[start : part.mark]))
    finding = part.findings[0]
    what = "The degeneration" if finding.verdict == "degenerate" else "The fault"
    blocks.append(f"**▼ {what} begins here, at character {part.mark:,}** ({code(finding.cause)})")
    rest = part.text[part.mark :]
    return blocks + (_beginning(rest, SHOWN_AROUND_MARK) if rest else ["The text ends there."])


def _beginning(text: str, size: int) -> list[str]:
    more = [f"{len(text) - size:,} more characters are left out."] if len(text) > size else []
    return [fence(text[:size]), *more]


def advice(capture: Capture, known: Known, pattern: str, epoch: Epoch | None) -> ReportAdvice:
    """`pattern` says what the bad responses around it have in common, if anything."""
    row = capture.response
    causes = {finding.cause: finding.advice for finding in capture.findings}
    causes |= {cause: advice_for(cause, known) for cause in Cause if cause in causes}
    explained = bullets(f"{code(cause)}: {plain(text)}" for cause, text in causes.items())
    risks = [] if row.verdict == "broken_call" else flag_advice(epoch, corruption_risks)
    return ReportAdvice(
        f"{capitalized(_what_happened(capture))} ({row.cause or row.verdict})",
        f"{pattern}\n\n{explained}".strip(),
        [*flag_advice(epoch, flag_errors), *_steps(capture), *risks],
        _workaround(capture),
    )


def _steps(capture: Capture) -> list[str]:
    kept = capture.request or capture.held
    replay = f"sglang-watchdog replay {capture.id if kept else '--upstream URL'}"
    bisect = f"sglang-watchdog bisect {f'{capture.id} ' if kept else ''}-- COMMAND"
    held = " Run it before the watchdog stops, since the prompt is only in its memory."
    return [
        f"{code(replay)} shows whether it needs the load, the cache, the temperature or one rank."
        + (held if capture.held else ""),
        "Its test of the cache counts only if it confirms the bypass; `doctor` checks that too.",
        "Change one thing at a time, and let `sglang-watchdog compare` judge each change.",
        f"On a host without traffic, {code(bisect)} changes the engine's flags for you.",
    ]


def _workaround(capture: Capture) -> str:
    if capture.response.verdict == "leak":
        return (
            "Run the watchdog with `--mode repair`: it delivers complete leaked calls as real "
            "ones, and retries a bad turn of which the client has seen nothing."
        )
    return (
        "Have the client drop such a turn from its history and send the request again. With "
        "`--mode repair` the watchdog retries a bad turn of which the client has seen nothing."
    )


def request(capture: Capture) -> str:
    if capture.request is None:
        return section("Request", "It was not kept.")
    return section(
        "Request", collapsed("The body, with its prompts", fence(capture.request, "json"))
    )
