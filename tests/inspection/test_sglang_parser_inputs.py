"""The inputs of SGLang's own parser tests, against the calls that its parsers returned."""

import json
import re
from typing import NamedTuple

import pytest

from sglang_watchdog.inspection.markup.engine_parsers import TOOL_PARSERS
from sglang_watchdog.inspection.markup.salvage import ParsedCall, deliverable
from sglang_watchdog.inspection.output import Output
from support.cases import context_of
from support.clients import HELLO
from support.judging import judge, judge_in_pieces, salvaged
from support.shared import shared

ENDS_IN_MARKUP = re.compile(r"[>\]}]\s*\Z")


_NAMED_OTHERWISE = {
    "glm4moe": "glm45",
    "glm47moe": "glm47",
    "llama32": "llama3",
    "museglimmer": "muse",
}


def parser_of(detector):
    """The value of `--tool-call-parser` that selects this class of SGLang's."""
    name = detector.removesuffix("Detector").lower()
    plain = {re.sub("[-_]", "", parser): parser for parser in TOOL_PARSERS}
    return (plain | _NAMED_OTHERWISE)[name]


class Sample(NamedTuple):
    text: str
    request: dict
    calls: list
    parser: str

    @property
    def report(self):
        return judge(self.text, self.request, parser=self.parser)

    @property
    def allowed(self):
        """Whether SGLang's calls fit the declared tools. If not, repair must not deliver them."""
        declared = context_of(self.request).declared
        return all(deliverable(ParsedCall(**call), declared) for call in self.calls)


@pytest.fixture(scope="module")
def samples():
    found = []
    with shared("cases/sglang-parser-tests.jsonl").open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            calls = [c | {"arguments": json.loads(c["arguments"] or "{}")} for c in row["calls"]]
            open_tools = [{"type": "function", "function": {"name": c["name"]}} for c in calls]
            request = HELLO | {"tools": row["tools"] or open_tools}
            found.append(Sample(row["text"], request, calls, parser_of(row["parser"])))
    return found


def test_texts_with_calls_are_detected(samples):
    found = [s.report.verdict == "leak" for s in samples if s.calls]
    print(f"detected: {sum(found)} of {len(found)}")
    assert sum(found) >= 0.97 * len(found) > 0


def test_texts_that_end_in_their_calls_are_salvaged_exactly(samples):
    ending = [s for s in samples if s.calls and ENDS_IN_MARKUP.search(s.text)]
    allowed = [s for s in ending if s.allowed]
    exact = sum(salvaged(s.report) == s.calls for s in allowed)
    print(f"salvaged: {exact} of {len(ending)}, of which the tools allow {len(allowed)}")
    assert exact >= 0.9 * len(allowed) > 0


def test_no_call_is_wrong_in_any_split(samples):
    for text, request, calls, parser in samples:
        report = judge(text, request, parser=parser)
        assert [call for call in salvaged(report) if call not in calls] == [], text
        assert judge_in_pieces(Output(text), request, [1, 5], parser) == report, text
