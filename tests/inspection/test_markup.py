import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sglang_watchdog.api import inspect_text
from sglang_watchdog.inspection.context import Context
from sglang_watchdog.inspection.markup.blocks import MAX_BLOCK
from sglang_watchdog.inspection.markup.scanner import Scanner
from sglang_watchdog.inspection.output import Output
from support import dialect_samples
from support.clients import HELLO, WITH_TOOLS, block, dsml, tool
from support.dialect_samples import parser_for
from support.judging import cause, judge, judge_in_pieces, pieces, salvaged

INVOKE = dsml("read", path="a.txt")
LEAK = block(INVOKE)
CALL = {"name": "read", "arguments": {"path": "a.txt"}}


def assert_leak_without_calls(report):
    assert (report.verdict, report.salvaged) == ("leak", ())


def is_in_quotes(text):
    """GLM may or may not mean the quotes around a value, so such a call is not salvaged."""
    return text.strip().startswith('"') and text.strip().endswith('"')


OTHERS = ("deepseek_v3", "deepseek_v31", "hermes", "qwen3_coder", "glm", "kimi", "invoke")
OTHERS += ("mistral", "llama3", "gpt_oss")
WRITERS = {
    "v4": lambda n, a: block(dsml(n, **a)),
    "v3.2": lambda n, a: block(dsml(n, **a)).replace("｜tool_calls>", "｜function_calls>"),
    "v4.1": lambda n, a: (
        block(dsml(n, **a)).replace("｜DSML｜", "｜DSML｜ ").replace(" tool_calls>", " calls>")
    ),
    "doubled bars": lambda n, a: block(dsml(n, **a)).replace("｜DSML｜", "｜｜DSML｜｜"),
    "ascii bars": lambda n, a: block(dsml(n, **a)).replace("｜DSML｜", "||DSML||"),
    "double lines": lambda n, a: block(dsml(n, **a)).replace("｜DSML｜", "‖DSML‖"),
    "no marker": lambda n, a: dsml(n, **a).replace("｜DSML｜", ""),
    "marker on closers": lambda n, a: dsml(n, **a).replace("<｜DSML｜", "<"),
    "json body": lambda n, a: f'<｜DSML｜invoke name="{n}">\n{json.dumps(a)}\n</｜DSML｜invoke>',
}
PARSERS = dict.fromkeys(WRITERS, "deepseekv4") | {name: parser_for(name) for name in OTHERS}
WRITERS |= {name: dialect_samples.WRITERS[name] for name in OTHERS}
_TEXTS = st.text(st.sampled_from('ab 1\n\t"\\<>/{}[]&`|é中🙂'), max_size=30)
_VALUES = {
    "string": _TEXTS,
    "integer": st.integers(),
    "boolean": st.booleans(),
    "array": st.lists(_TEXTS | st.none(), max_size=3),
    "object": st.dictionaries(_TEXTS, st.integers(), max_size=2),
}
TYPED = HELLO | {"tools": [tool("act", required=["string"], **{kind: kind for kind in _VALUES})]}
ARGUMENTS = st.fixed_dictionaries(
    {"string": _TEXTS}, optional={k: v for k, v in _VALUES.items() if k != "string"}
)
SIZES = st.lists(st.integers(1, 40), min_size=1, max_size=4)


@pytest.mark.parametrize("dialect", WRITERS)
@settings(max_examples=30)
@given(arguments=ARGUMENTS, sizes=SIZES)
def test_a_valid_call_in_any_dialect_and_any_split_comes_back_equal(dialect, arguments, sizes):
    assume(dialect != "glm" or not is_in_quotes(arguments["string"]))
    report = judge_in_pieces(
        Output("One moment.\n" + WRITERS[dialect]("act", arguments)), TYPED, sizes, PARSERS[dialect]
    )
    assert report.verdict == "leak"
    assert salvaged(report) == [{"name": "act", "arguments": arguments}]


@pytest.mark.parametrize("dialect", WRITERS)
@settings(max_examples=3)
@given(arguments=ARGUMENTS)
def test_a_call_cut_anywhere_yields_nothing_or_itself(dialect, arguments):
    assume(dialect != "glm" or not is_in_quotes(arguments["string"]))
    text = WRITERS[dialect]("act", arguments)
    whole = [{"name": "act", "arguments": arguments}]
    results = [
        salvaged(judge(text[:end], TYPED, finish="length", parser=PARSERS[dialect]))
        for end in range(len(text) + 1)
    ]
    assert all(result in ([], whole) for result in results)
    assert results[-1] == whole


FRAGMENTS = st.sampled_from(
    [
        *LEAK.replace("><", ">\0<").replace("\n", "\0\n\0").split("\0"),
        "```",
        "`",
        "~~~",
        "\n",
        " word",
        "<",
        "</",
        "<tool_call>",
        "{",
        '"',
        "}",
        "\\",
        "<think>",
        "</think>",
        '{"name": "read", "arguments": {"path": "b"}}',
        "[TOOL_CALLS]",
        "x" * 130,
        'name="',
        '">',
        "｜",
    ]
)


@settings(max_examples=400)
@given(fragments=st.lists(FRAGMENTS, max_size=30), sizes=SIZES)
def test_any_jumble_loses_no_text_and_is_judged_alike_in_any_split(fragments, sizes):
    text, scanner = "".join(fragments), Scanner(Context())
    segments = [s for piece in pieces(text, sizes) for s in scanner.feed(piece)] + scanner.feed(
        "", True
    )
    assert "".join(s if isinstance(s, str) else s.text for s in segments) == text
    assert judge_in_pieces(Output(text), WITH_TOOLS, sizes) == judge(text)


@pytest.mark.parametrize(
    "text",
    [
        f"````markdown\n```xml\n{LEAK}\n```\n````",
        f"```markdown\nSee:\n```xml\n{LEAK}\n```\nand\n{LEAK}\n```",
        f"1. Like so:\n   ```\n   {LEAK}\n   ```",
        f"It is written:```xml\n{LEAK}\n```",
        f"```\n{LEAK}",
        f"Use ``{INVOKE}`` for that.",
        "It costs <s>ten</s> nine.",
        '{"parameters": {"name": "other"}}',
        "| DSML | invoke | calls |\n|---|---|---|",
        '<dsml:entry dn="uid=a"><dsml:attr name="cn"/></dsml:entry>',
        '<invoke name="pay" partnerLink="bank" operation="pay"/>',
        "<thinking>as asked</thinking> a < b | c, x[0] = f(y)",
        'For example:\n{"name": "read", "arguments": {"path": "a"}}',
        '{"name": "read", "arguments": {"path": "a"}}\nis what your client has to send.',
        '{"name": "other", "arguments": {"path": "a"}}',
        '{"name": "read", "parameters": {"type": "object", "properties": {}}}',
    ],
)
def test_markup_that_is_only_quoted_or_a_lookalike_is_clean(text):
    assert cause(text) is None


@pytest.mark.parametrize(
    "preceding",
    [
        "Press ` to open it.\n",
        "```sh\nls\n```\n",
        "Run `ls` first. ",
        "~~~\n```\n~~~\n",
        "```\nls```\n",
    ],
)
def test_quoting_that_has_ended_hides_nothing(preceding):
    assert salvaged(judge(preceding + LEAK)) == [CALL]


@pytest.mark.parametrize(
    "text",
    [
        "Done.\n｜DSML｜invoke name=read ｜DSML｜parameter",
        "Done.<｜DSML｜\ninvoke",
        "Done.<｜DSML｜parameter><｜DSML｜invoke>",
        "Done.\n</parameter>\n</invoke>",
        '<parameter name="path" string="true">a</parameter>',
        "<｜DSML｜tool_use>\n</｜DSML｜tool_use>",
        INVOKE.replace('"true"', '"tr ue"'),
        INVOKE.replace("</｜DSML｜parameter>", ""),
        INVOKE.replace("</｜DSML｜invoke>", ""),
        INVOKE.replace('read">', "read>"),
        INVOKE.replace(
            "\n</", '\n<｜DSML｜parameter name="path" string="true">b</｜DSML｜parameter></'
        ),
        dsml("read", path="a", lines=1).replace(">1<", ">NaN<"),
        '<tool_call>{"name": "read", "arguments": {"path": "a", "path": "b"}}</tool_call>',
    ],
)
def test_damaged_markup_is_a_leak_and_no_call(text):
    report = judge(text, parser="hermes" if "<tool_call>" in text else "deepseekv4")
    assert (report.findings[0].cause, report.salvaged) == ("damaged_markup", ())


@pytest.mark.parametrize(
    "outer",
    [
        block(dsml("read", path=f"see {LEAK} and {LEAK}")),
        '<tool_call>{"name": "read", "arguments": {"path": "x" <tool_call>' + json.dumps(CALL),
    ],
)
@pytest.mark.parametrize("parser", ["deepseekv4", "hermes"])
def test_a_call_inside_a_value_is_never_salvaged(outer, parser):
    assert_leak_without_calls(judge(outer, parser=parser))


def test_a_valid_call_is_salvaged_beside_bad_ones_and_only_once_if_the_turn_is_cut():
    unclosed = dsml("read", path="b").removesuffix("</｜DSML｜invoke>")
    text = block(dsml("nope"), unclosed, INVOKE, dsml("read", lines=1), INVOKE, INVOKE[:50])
    assert salvaged(judge(text, finish="length")) == [CALL]


@pytest.mark.parametrize(
    ("fields", "paths"),
    [
        ({}, ["a", "b"]),
        ({"parallel_tool_calls": False}, ["a"]),
        ({"tool_choice": "none"}, []),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, []),
        ({"tool_choice": {"type": "function", "function": {"name": "read"}}}, ["a", "b"]),
    ],
)
def test_the_requests_rules_for_calling_hold(fields, paths):
    report = judge(block(dsml("read", path="a"), dsml("read", path="b")), WITH_TOOLS | fields)
    assert [call["arguments"]["path"] for call in salvaged(report)] == paths


def test_an_echo_is_clean_whatever_its_escaping_and_a_new_call_beside_it_is_not():
    request = WITH_TOOLS | {"messages": [{"role": "tool", "content": json.dumps({"text": LEAK})}]}
    assert cause(LEAK, request) is None
    assert salvaged(judge(block(INVOKE, dsml("read", path="b")), request)) == [
        {"name": "read", "arguments": {"path": "b"}}
    ]


def test_a_call_that_was_only_thought_about_is_not_made():
    assert cause("It is in a.txt.", reasoning=f"Perhaps {LEAK}") is None
    assert salvaged(judge(reasoning=f"{LEAK}\nNo, that would be wrong.")) == []
    assert salvaged(judge(f"<think>{LEAK}</think>I will not.")) == []
    assert salvaged(judge(f"Hm. {LEAK}</think>")) == [CALL]


@pytest.mark.parametrize("preceding", ["It said:\n\n> ", "Like so:\n\n    "])
def test_a_block_quote_or_indented_code_is_never_salvaged(preceding):
    assert_leak_without_calls(judge(preceding + INVOKE.replace("\n", "")))


def test_an_aborted_answer_yields_no_call():
    assert_leak_without_calls(judge(LEAK, finish="interrupted"))


def test_markup_past_the_limit_is_a_leak_and_no_call():
    varied = " ".join(map(str, range(MAX_BLOCK // 6)))
    assert_leak_without_calls(judge(block(dsml("read", path=varied), INVOKE)))


@pytest.mark.parametrize(
    ("text", "model", "expected"),
    [
        (LEAK, "deepseek-ai/DeepSeek-V4-Flash", "unparsed_call"),
        (WRITERS["v3.2"]("read", {"path": "a"}), "DeepSeek-V4-Flash", "wrong_dialect"),
        (LEAK, "DeepSeek-V4.1", "wrong_dialect"),
        (WRITERS["hermes"]("read", {"path": "a"}), "DeepSeek-V3.2", "wrong_dialect"),
        ("Done.</s>", "m", "stray_token"),
        ("Done.<|im_end|>", "m", "stray_token"),
        ("<think>Hm.</think>Done.", "m", "thinking_in_content"),
    ],
)
def test_the_cause_is_named(text, model, expected):
    assert cause(text, WITH_TOOLS | {"model": model}) == expected


def test_a_finding_points_at_the_fault_and_notes_a_leaky_history():
    request = WITH_TOOLS | {
        "messages": [{"role": "assistant", "content": block(dsml("read", path="b"))}]
    }
    report = judge("Lead. " + LEAK, request)
    (finding,) = report.findings
    assert finding.offset == 6 and finding.excerpt.text[finding.excerpt.mark :].startswith(
        "<｜DSML｜"
    )
    assert report.history_leaked and not judge(LEAK).history_leaked


def test_a_users_own_marker_counts_unless_it_is_quoted():
    assert inspect_text("Done. @@call", markers=["@@call"]).findings[0].cause == "custom_marker"
    assert not inspect_text("Done. `@@call`", markers=["@@call"]).bad


def test_a_dialect_whose_names_are_uncertain_is_never_salvaged():
    assert_leak_without_calls(
        judge('commentary to=functions.read json{"path": "a"}', parser="gpt-oss")
    )


def test_no_call_is_salvaged_once_echoes_can_no_longer_be_recognised(monkeypatch):
    text = block(*(dsml("read", path=path) for path in "abc"))
    assert len(salvaged(judge(text))) == 3
    monkeypatch.setattr("sglang_watchdog.inspection.exemptions._MAX_LOOKUPS", 2)
    assert_leak_without_calls(judge(text))
