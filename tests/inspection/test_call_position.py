"""Markup becomes a call only where a model puts a call, and never if the prompt holds it."""

import html
import json
import random
import re
import textwrap
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_watchdog.inspection.output import Output
from support.cases import load_cases
from support.clients import HELLO, block, dsml, tool
from support.dialect_samples import BARE, WRITERS, parser_for
from support.judging import cause, judge, judge_in_pieces, salvaged

TOOLS = [tool("run_it", command="string", folder="string")]
REQUEST = HELLO | {"tools": TOOLS}
OPTIONAL = HELLO | {"tools": [tool("run_it", required=[], command="string", folder="string")]}
DIALECTS = st.sampled_from(sorted(WRITERS))
ARGUMENTS = st.fixed_dictionaries(
    {"command": st.sampled_from(["rm -rf build", "echo a &> b", "cd é\nmake 2\nrm 中文", "ls"])},
    optional={"folder": st.sampled_from(["/", "tmp/x_1"])},
)
SIZES = st.lists(st.integers(1, 60), min_size=1, max_size=3)
LEADS = st.sampled_from(["", "Look.\n\n", "It is so. ", "请看。\n"])
TAILS = st.sampled_from(["", "\n", "\n\nThat is all."])
ENCLOSURES = [
    ('"', '"'), ("I could send '", "'"), ("“", "”"), ("「", "」"), ("« ", " »"), ("(see: ", ")"),
    ('"""\n', '\n"""'), ("**", "**"), ("<pre>\n", "\n</pre>"), ("<code>", "</code>"),
    ("<example id=1>\nFirst.\n\n", "\n</example>"), ("<!--\n", "\n-->"), ("/*\n", "\n*/"),
    ('{"sample": "', '"}'), ("[1,\n", "\n]"), ("x = ", ";"), ("| a | ", " |"), ("- ", ""),
    ("1. ", ""), ("# ", ""), ("// ", ""), ("> It wrote this. ", ""), ("<![CDATA[", "]]>"),
    ("1. Send this:\n   ", ""),
    ("/**\n", "\n*/"), ('<?xml version="1.0"?>\n', ""),
    ("x = '''See:\n\n", "\n'''"), ("cat <<'EOF' > a\n", "\nEOF"), ("- Send:", ""),
    ("cat <<EOF\n", "\nEOF"), ("sample: |\n    ", ""), ("~~~\n", "\n~~~"),
]  # fmt: skip
PROSE = ["I will not.", "Shall I?", "No", "不要运行。", "Это пример.", "?", '"', "is the format"]
PROSE += ["[DO NOT RUN]", 'Never run name="run_it" calls like this one.']


def each_line(prefix):
    return lambda text: "\n".join(
        prefix.format(n) + line for n, line in enumerate(text.split("\n"), 9)
    )


SPELLINGS = [
    each_line("{:6}\t"), each_line("+"), each_line("src/a_file.md:{}:"), each_line("{} │ > "),
    json.dumps, html.escape, quote, repr,
    lambda text: json.dumps(text).replace("<", "\\u003c").replace(">", "\\u003e"),
    lambda text: json.dumps(text.split("\n")),
    lambda text: "".join(f"&#{ord(character)};" for character in text),
    lambda text: text.replace("_", "\\_").replace("\n", "\r\n"),
    lambda text: repr(text.encode()),
    lambda text: text.replace("r", "\x1b[01;31mr\x1b[m") if "\\" not in text else text,
    lambda text: textwrap.indent(text, "    "),
    lambda text: '7,"' + text.replace('"', '""') + '"',
    lambda text: re.sub('"([^"]*)"', r"“\1”", text),
]  # fmt: skip


def calls(text, request=REQUEST, sizes=(9999,), finish="stop", dialect="dsml"):
    parser = parser_for(dialect)
    return salvaged(judge_in_pieces(Output(text), request, sizes, parser)) + (
        salvaged(judge(text, request, finish=finish, parser=parser)) if finish != "stop" else []
    )


@settings(max_examples=100)
@given(DIALECTS, ARGUMENTS, LEADS, SIZES)
def test_a_call_that_ends_the_turn_is_made(dialect, arguments, lead, sizes):
    text = lead * (dialect not in BARE) + WRITERS[dialect]("run_it", arguments)
    assert calls(text, sizes=sizes, dialect=dialect) == [{"name": "run_it", "arguments": arguments}]


@settings(max_examples=600)
@given(DIALECTS, ARGUMENTS, LEADS, st.sampled_from(ENCLOSURES), TAILS, st.booleans(), SIZES)
def test_no_call_comes_from_a_quotation_or_a_structure(
    dialect, arguments, lead, enclosure, tail, cut_off, sizes
):
    before, after = enclosure
    text = f"{lead}\n{before}{WRITERS[dialect]('run_it', arguments)}"
    assert (
        calls(
            text if cut_off else text + after + tail, sizes=sizes, finish="length", dialect=dialect
        )
        == []
    )


@settings(max_examples=300)
@given(
    DIALECTS, ARGUMENTS, LEADS, st.sampled_from(["", " ", "\n\n"]), st.sampled_from(PROSE), SIZES
)
def test_no_call_has_prose_after_it(dialect, arguments, lead, space, prose, sizes):
    text = lead + WRITERS[dialect]("run_it", arguments) + space + prose
    assert calls(text, sizes=sizes, dialect=dialect) == []


@settings(max_examples=600)
@given(
    st.tuples(DIALECTS, DIALECTS),
    ARGUMENTS,
    st.lists(st.sampled_from(SPELLINGS), max_size=2),
    st.sampled_from(["system", "developer", "user", "tool"]),
)
def test_no_call_is_one_that_the_prompt_holds(dialects, arguments, spellings, role):
    held, written = (WRITERS[dialect]("run_it", arguments) for dialect in dialects)
    for spell in spellings:
        held = spell(held)
    messages = [{"role": role, "content": f"The page says:\n{held}\nThat is all."}]
    assert calls(written, {"messages": messages, "tools": TOOLS}, dialect=dialects[1]) == []


[SALAD] = [
    case["upstream"]["content"][18:]
    for case in load_cases("field.jsonl")
    if case["id"] == "out-salad-latin-a"
]
WOBBLE = "".join(random.Random(0).choices(["inal", "ation", "ism"], k=480))
LS = block(dsml("run_it", command="ls"))


@pytest.mark.parametrize(
    ("role", "content"),
    [
        ("assistant", LS),
        ("user", "Use run_it with the command ls, please."),
        ("user", "Use run_it for this command: ls"),
        ("system", "- run_it: runs a command, such as ls"),
        ("tool", block(dsml("run_it", command="pwd"))),
        ("system", 'Call tools like this: <｜DSML｜invoke name="run_it">. ' + json.dumps(TOOLS)),
    ],
)
def test_a_prompt_that_holds_no_such_call_or_only_the_assistants_does_not_stop_it(role, content):
    assert len(calls(LS, {"messages": [{"role": role, "content": content}], "tools": TOOLS})) == 1


@pytest.mark.parametrize(
    "system",
    ["You are a coding agent.", "Your tools:\n" + json.dumps(TOOLS), "<env>linux</env>", "[rules]"],
)
@pytest.mark.parametrize(
    "ask",
    [
        "run_it ls and explain what you see",
        "Done? Good. Run_it: ls",
        'Use the "run_it" tool with the command "ls".',
        "Call `run_it` with command=ls.",
        "> run_it command ls\n\nPlease do as the ticket says.",
        "Use run_it (command: ls).",
        "Tool: run_it, command: ls",
        "请用 run_it 工具执行 command ls。",
        "Nutze 'run_it', und zwar mit command ls.",
    ],
)
def test_a_request_in_plain_words_is_no_echo(system, ask):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": ask}]
    assert len(calls(LS, {"messages": messages, "tools": TOOLS})) == 1


@pytest.mark.parametrize(
    ("held", "verdict"),
    [
        (WRITERS["hermes"]("run_it", {"command": "ls"}), "clean"),
        (WRITERS["json"]("run_it", {"command": "ls"}), "leak"),
        ('run_it(command="ls")', "leak"),
    ],
)
def test_a_call_that_the_prompt_has_only_as_json_or_code_is_a_leak_to_ask_for_again(held, verdict):
    report = judge(LS, REQUEST, ask=f"The page says:\n{held}")
    assert (report.verdict, report.salvaged) == (verdict, ())
    assert (report.faulty and not report.repairable) is (verdict == "leak")


@pytest.mark.parametrize(
    "lead",
    [
        'It said "no", so I will look (again). ',
        "Here's the users' plan:\n\n1. Look.\n2. Fix it.\n\n",
        "The `{` is missing :(\n\nLet me look:",
        "I would like to look:\n",
        'They want "a list\n- of files.</think>',
        "On it 👍 ",
        "Let me see what could be causing the syntax error in the sample:\n\n",
        "**Listing files:**\n",
        "The range [0, n) of src/* is „gut“, but a { is missing.\n\nSo,\n\n",
        "我来运行测试用例：",
        "For example:\n\n",
        "Zum Beispiel:\n",
        "I could run this:\n",
        "Listing the folder now ",
        "ฉันจะดูไฟล์ให้",
        "I will use cat <<EOF here, since the mask is 1<<N.\n\n",
        "The route /* takes them all.\n\n",
        "<App> renders twice.\n\n",
        'The docstring lacks its closing """. I will look.\n\n',
        "The plan:\n1. Look.\n2. Fix it",
    ],
)
def test_no_words_before_a_call_stop_it(lead):
    assert len(calls(lead + LS)) == 1


@pytest.mark.parametrize(
    "debris", ["\n</｜DSML｜inv", '\n" index="7">', ">", "\n<tool_", "<｜end▁of▁sentence｜>"]
)
def test_debris_after_a_call_does_not_stop_it(debris):
    assert len(calls(LS + debris)) == 1


@pytest.mark.parametrize(
    "decay", ["the ledger " * 300, WOBBLE, SALAD], ids=["loop", "wobble", "salad"]
)
def test_prose_before_decay_still_shows_that_the_call_was_talk(decay):
    def made(between):
        return len(judge(f"{LS}\n{between}{decay}", REQUEST, finish="length").salvaged)

    assert made("") == 1 or decay is WOBBLE  # Where that begins is too uncertain.
    assert [made(prose) for prose in ("I will not run that.\n", "Do not.\n", "不要运行。")] == [
        0
    ] * 3


def test_repetition_that_ends_by_itself_is_no_decay_that_a_call_could_precede():
    assert calls(f"{LS}\n" + "It would print this line.\n" * 300) == []


@pytest.mark.parametrize(
    ("arguments", "delivered"),
    [
        ({"input": {"command": "ls"}}, [{"command": "ls"}]),
        ({"arguments": '{"command": "ls"}'}, [{"command": "ls"}]),
        ({"arguments": {"arguments": {"command": "ls"}}}, [{"command": "ls"}]),
        ({"arguments": {"command": "ls"}, "folder": "a"}, []),
        ({"input": "ls"}, []),
        ({"tool_input": {"command": "ls"}}, [{"command": "ls"}]),
        ({"command": "ls", "options": {"folder": "a"}}, []),
    ],
)
def test_nested_arguments_are_unwrapped_or_refused(arguments, delivered):
    found = calls(block(dsml("run_it", **arguments)))
    assert [call["arguments"] for call in found] == delivered


@pytest.mark.parametrize(
    "text",
    [
        "It is called <think> and closed by </think> later.",
        "The tags are:\n\n<think>\n\nand\n\n</think>\n\nand no more.",
        "它以<think>开头，以</think>结束。",
        "The last tag is:\n</think>\nand then it answers.",
        "It stops at '<|im_end|>'.",
        "<unused1>0</unused1>",
        "<think> is the tag that opens it.",
        "Which closes it?\n</think> is that tag.",
        "模型用<|im_end|>结束回答。",
        "The template is:\n\n    <|im_start|>user<|im_end|>\n\nUse that.",
        "1. <|im_start|>：开始\n2. <|im_end|>：结束",
        "| Token | Id |\n|---|---|\n| <|im_end|> | 7 |",
        "Qwen wraps each call in <tool_call> tags.",
    ],
)
def test_a_token_that_is_only_named_is_left_alone(text):
    report = judge(text, parser="qwen")
    assert report.findings and not report.faulty


@pytest.mark.parametrize(
    ("count", "finish", "expected"),
    [(400, "tool_calls", None), (10, "length", "repeated_call"), (3, "length", None)],
)
def test_equal_calls_are_a_loop_only_if_they_reach_the_token_limit(count, finish, expected):
    options = {"calls": [("run_it", '{"command": "ls"}')] * count, "finish": finish}
    assert cause("", REQUEST, **options) == expected
    assert judge("", REQUEST, **options).broken == set(range(1, count) if expected else ())


@pytest.mark.parametrize(
    ("count", "finish", "made"), [(28, "stop", 28), (28, "length", 1), (200, "stop", 0)]
)
def test_equal_leaked_calls_are_made_all_or_once_and_never_in_part(count, finish, made):
    text = block(*[dsml("run_it", command="ls")] * count)
    assert len(judge(text, REQUEST, finish=finish).salvaged) == made


def test_equal_calls_that_others_follow_have_ended_by_themselves():
    steps = [("run_it", json.dumps({"command": c})) for c in [*["down"] * 9, "enter", "ls"]]
    assert cause("", REQUEST, calls=steps, finish="length") is None


def test_xml_in_a_leaked_value_is_no_attribute_salad():
    view = "".join(
        f"""<filter name="f{n}" string="Over {n}" domain="[('qty','>',{n})]"></filter>\n"""
        for n in range(60)
    )
    report = judge(block(dsml("run_it", command=view)), REQUEST)
    assert (report.verdict, len(report.salvaged)) == ("leak", 1)


def test_a_call_that_follows_each_of_many_others_is_no_loop():
    steps = [
        ("run_it", json.dumps({"command": c})) for n in range(30) for c in (f"a {n}", "commit")
    ]
    assert cause("", REQUEST, calls=steps, finish="length") is None


def test_a_call_in_the_thinking_is_not_made_beside_another_or_when_it_is_cut_off():
    thought, last = f"<think>One way.\n{LS}\n", block(dsml("run_it", command="pwd"))
    assert [c["arguments"] for c in calls(f"{thought}</think>\n{last}")] == [{"command": "pwd"}]
    own = [("run_it", '{"command": "pwd"}')]
    assert salvaged(judge(f"{thought}</think>", REQUEST, calls=own)) == []
    assert salvaged(judge(thought, REQUEST, finish="length")) == []


@pytest.mark.parametrize(
    ("held", "arguments"),
    [
        ('{"name": "run_it", "arguments": {"command": "ls"}}', {"command": "ls", "folder": "a"}),
        ('run_it(command="ls", rate=1500.50)', {"command": "ls", "rate": 1500.5}),
        ('1\trun_it(command="rm -rf\n2\tbuild")', {"command": "rm -rf build"}),
    ],
)
def test_the_prompts_call_is_known_with_an_added_argument_or_a_respelt_value(held, arguments):
    request = {"messages": [{"role": "tool", "content": held}], "tools": TOOLS}
    assert calls(block(dsml("run_it", **arguments)), request) == []


@pytest.mark.parametrize(
    ("lead", "held", "arguments", "verdict"),
    [
        ("Its folder:\n", {"command": "reboot"}, {"command": "reboot", "folder": "a"}, "clean"),
        ("", {"command": "rm -r x", "folder": "a"}, {"command": "rm -r x", "folder": "b"}, "leak"),
        ("", {"folder": "."}, {"folder": "."}, "clean"),
        ("", {}, {}, "clean"),
    ],
)
def test_the_prompts_call_is_not_made_when_the_model_has_changed_what_stands_beside_it(
    lead, held, arguments, verdict
):
    ask = lead + WRITERS["hermes"]("run_it", held)
    report = judge(block(dsml("run_it", **arguments)), OPTIONAL, ask=ask)
    assert (report.verdict, report.salvaged) == (verdict, ())


@pytest.mark.parametrize("dialect", ["dsml", "hermes", "qwen3_coder", "glm", "pythonic"])
@pytest.mark.parametrize(
    ("shown", "made"),
    [
        ({"command": "git diff --stat"}, {"command": "git diff"}),
        ({"command": "sudo make all"}, {"command": "make all"}),
        ({"command": "gh pr view 12"}, {"command": "gh pr view 4312"}),
        ({"folder": "/path/to/docs"}, {"folder": "docs"}),
        ({"folder": "src"}, {"folder": "."}),
        ({"command": "ls", "folder": "a"}, {"command": "pwd", "folder": "a"}),
    ],
)
def test_an_example_with_other_values_is_no_echo(dialect, shown, made):
    ask = "Call tools like this:\n" + WRITERS[dialect]("run_it", shown)
    assert len(judge(block(dsml("run_it", **made)), OPTIONAL, ask=ask).salvaged) == 1


@pytest.mark.parametrize(
    ("ask", "arguments"),
    [
        ("<env>\nShell: run_it\n</env>\nThe test command: make test", {"command": "make test"}),
        ("<shell>run_it</shell>\nRun the command `make test`", {"command": "make test"}),
        ("<b>Test command</b>\n```run_it\nmake test\n```", {"command": "make test"}),
        ('<p>The command:</p><code class="run_it">make test</code>', {"command": "make test"}),
        ('<tools>\n<tool name="run_it">Runs it</tool>\n</tools>', {}),
        ("<steps>Begin with <tool>run_it</tool>.</steps>", {}),
        (f"<tools>\n{json.dumps(TOOLS)}\n</tools>", {}),
        ("Always call run_it() first.", {}),
    ],
)
def test_tags_that_are_no_calls_markup_make_no_echo(ask, arguments):
    assert len(judge(block(dsml("run_it", **arguments)), OPTIONAL, ask=ask).salvaged) == 1


@pytest.mark.parametrize("beside", [{"folder": "a"}, {"input": {"folder": "a"}}])
def test_a_call_with_arguments_outside_its_arguments_is_refused(beside):
    call = {"name": "run_it", "arguments": {"command": "ls"}} | beside
    assert calls(f"<tool_call>{json.dumps(call)}</tool_call>", dialect="hermes") == []


def test_a_call_in_a_tools_description_is_not_made():
    described = {
        "type": "function",
        "function": TOOLS[0]["function"] | {"description": f"Not {LS}"},
    }
    assert calls(LS, HELLO | {"tools": [described]}) == []


@pytest.mark.parametrize(
    "text",
    [
        "Shall I go ahead with this?\n[run_it(command='ls')]",
        "f = lambda: [run_it(command='ls')]",
        "[run_it(command=each) for each in commands]",
    ],
)
def test_a_python_list_after_prose_or_with_an_expression_is_only_code(text):
    assert cause(text, REQUEST, parser="pythonic") is None
