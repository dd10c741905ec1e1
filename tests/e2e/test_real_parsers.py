"""The table of SGLang's parsers agrees with the installed engine's own. No server is started."""

import json
import os
import subprocess
from itertools import product

import pytest

from sglang_watchdog.inspection.markup.engine_parsers import (
    REASONING_PARSERS,
    TOOL_PARSERS,
    WITHOUT_FORMAT,
)
from support.clients import HELLO, tool
from support.dialect_samples import WRITERS
from support.judging import judge, salvaged
from support.real_engine import ENGINE_TEST, HOME, SCRIPTS

pytestmark = ENGINE_TEST

ASK_PARSERS = """
import json, sys
from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser

def calls(parser, text):
    found = FunctionCallParser([Tool(**each) for each in tools], parser).parse_non_stream(text)[1]
    return [{"name": call.name, "arguments": json.loads(call.parameters)} for call in found]

tools, questions = json.load(sys.stdin)
known = list(FunctionCallParser.ToolCallParserEnum)
answers = [calls(*question) if question[0] in known else None for question in questions]
print(json.dumps({"tool": known, "reasoning": list(ReasoningParser.DetectorMap), "calls": answers}))
"""
TOOLS = [tool("act", text="string", count="integer", on="boolean", tags="array", by="object")]
ARGUMENTS = [
    {"text": "a.txt"},
    {"text": "中文, 7 é", "count": -3, "on": True},
    {"text": "12", "tags": ["x", "y"], "by": {"depth": 2}},
    {"text": "  indented\n"},
    {"text": "null"},
    {"text": '{"a": true}'},
    {"text": 'say "hi" & <b>go</b> &amp; \\n'},
    {"text": ""},
    {"text": "def f(x):\n    return [x, 'y']"},
]
# DSML's spellings are one format to repair, and each parser knows only its own. These write that.
DSML_OF = {
    "deepseekv32": lambda text: text.replace("tool_calls", "function_calls"),
    "deepseekv41": lambda text: text.replace("｜DSML｜", "｜DSML｜ ").replace(
        " tool_calls", " calls"
    ),
}
DAMAGED = ("dsml_stripped", "invoke")
"""These lack the marker or the wrapper, so they are not well formed."""


ALTERED = {
    "deepseekv32 deepseekv4 deepseekv41 minicpm5 minimax-m3 poolside_v1": ["  indented\n"],
    "minimax-m3 muse": ["12"],
    "muse": ['{"a": true}'],
    "pythonic": ["中文, 7 é"],
    "step3": ['say "hi" & <b>go</b> &amp; \\n'],
}
"""The `text` of the arguments that these parsers alter or lose, in one release at least. They trim
a value, ignore its type, or fail at a minus or a `<`. Repair gives the value as it was written."""


def is_altered(parser, call):
    return any(
        parser in names.split() and call["arguments"]["text"] in ALTERED[names] for names in ALTERED
    )


def repairs():
    """Each parser, with a well-formed text of any dialect and the calls that repair makes of it."""
    dialects = [name for name in WRITERS if name not in DAMAGED]
    for parser, dialect, arguments, lead in product(
        TOOL_PARSERS, dialects, ARGUMENTS, ["", "So.\n"]
    ):
        lead = lead and lead + "<|eom|>" * (parser == "muse")
        text = lead + DSML_OF.get(parser, str)(WRITERS[dialect]("act", arguments))
        if calls := salvaged(judge(text, HELLO | {"tools": TOOLS}, parser=parser)):
            yield parser, text, calls


@pytest.fixture(scope="module")
def installed():
    subprocess.run([SCRIPTS / "run-sglang-cpu", "--install-only"], check=True, timeout=1800)
    paths = [SCRIPTS / "shim"]
    if release := os.environ.get("ENGINE_RELEASE"):
        paths.append(HOME / f"release-{release}")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONPYCACHEPREFIX": str(HOME / "pycache"),
        "SGLANG_USE_CPU_ENGINE": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    command, made = [HOME / "venv/bin/python", "-c", ASK_PARSERS], list(repairs())
    given = json.dumps([TOOLS, [each[:2] for each in made]])
    output = subprocess.check_output(command, input=given, env=environment, text=True, timeout=600)
    return json.loads(output.splitlines()[-1]) | {"repairs": made}


@pytest.mark.parametrize(
    ("kind", "table"), [("tool", TOOL_PARSERS), ("reasoning", REASONING_PARSERS)]
)
def test_every_parser_of_the_engine_has_an_entry(installed, kind, table):
    assert "gpt-oss" in installed[kind]
    assert set(installed[kind]) - table.keys() - WITHOUT_FORMAT == set()


def test_where_repair_makes_a_call_the_real_parser_makes_the_same(installed):
    pairs = zip(installed["repairs"], installed["calls"], strict=True)
    compared = [(*repair, real) for repair, real in pairs if real is not None]
    parsers = {parser for parser, *_ in compared}
    print(f"{len(compared)} calls of {len(parsers)} parsers were compared")
    differing = [each for each in compared if each[2] != each[3]]
    print(f"{len(differing)} differ")
    differing = [each for each in differing if not is_altered(each[0], each[2][0])]
    assert not differing, "\n".join(map(repr, differing))
    assert parsers == set(installed["tool"]) - WITHOUT_FORMAT - {"ergo"}
