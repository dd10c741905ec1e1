"""Each family's calls, thinking tags and control tokens, and the text that is like them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_watchdog.inspection.markup.blocks import Block, PartKind
from sglang_watchdog.inspection.markup.dialects import DIALECTS
from sglang_watchdog.inspection.markup.engine_parsers import REASONING_PARSERS, TOOL_PARSERS
from sglang_watchdog.inspection.markup.scanner import Scanner, SpecialToken, TokenKind
from sglang_watchdog.inspection.output import Output
from support.cases import PARSER, context_of
from support.clients import HELLO, WITH_TOOLS, tool
from support.dialect_samples import BARE, MINIMAX, WRITERS, parser_for
from support.judging import cause, judge, judge_in_pieces, pieces, salvaged

PATH = {"path": "a.txt"}
READ = [{"name": "read", "arguments": PATH}]
TYPED = HELLO | {
    "tools": [tool("act", text="string", count="integer", on="boolean", tags="array", by="object")]
}
ARGUMENTS = {
    "text": 'say "it\'s" <b>{[(\\n\n中 & 7',
    "count": -3,
    "on": True,
    "tags": ["x", "y"],
    "by": {"depth": 2},
}


def scan(text, size=10_000, request=WITH_TOOLS, parser=PARSER):
    scanner = Scanner(context_of(request, parser))
    found = []
    for piece in pieces(text, [size]):
        found += [piece] if scanner.try_feed_prose(piece) else scanner.feed(piece)
    return found + scanner.feed("", final=True)


def tokens(text, size, request=WITH_TOOLS):
    return [(s.kind, s.text) for s in scan(text, size, request) if isinstance(s, SpecialToken)]


def test_every_dialect_that_a_parser_reads_exists_and_has_a_writer():
    read = {name for parser in TOOL_PARSERS.values() for name in parser.dialects}
    assert read == set(WRITERS) and read <= {dialect.name for dialect in DIALECTS}


@pytest.mark.parametrize("dialect", WRITERS)
@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_a_call_comes_back_equal(dialect, size):
    text = "One moment.\n" * (dialect not in BARE) + WRITERS[dialect]("act", ARGUMENTS)
    report = judge_in_pieces(Output(text), TYPED, [size], parser_for(dialect))
    assert salvaged(report) == [{"name": "act", "arguments": ARGUMENTS}]


@pytest.mark.parametrize("dialect", WRITERS)
def test_a_formats_framing_is_never_taken_for_text(dialect):
    segments = scan(WRITERS[dialect]("read", PATH), size=1, parser=parser_for(dialect))
    [block] = [segment for segment in segments if isinstance(segment, Block)]
    assert [call.dialect.name for call in block.calls] == [dialect]
    loose = [part.text for part in block.parts if part.kind is PartKind.GAP]
    assert "".join(loose + [s for s in segments if isinstance(s, str)]).strip() == ""


@pytest.mark.parametrize("dialect", WRITERS)
def test_a_call_cut_anywhere_yields_nothing_or_itself(dialect):
    arguments = {"path": "a.txt", "lines": 12}
    text = WRITERS[dialect]("read", arguments)
    for end in range(len(text)):
        calls = salvaged(judge(text[:end], finish="length", parser=parser_for(dialect)))
        assert calls in ([], [{"name": "read", "arguments": arguments}])


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("gpt-oss", ' to=functions.read<|channel|>commentary json<|message|>{"path": "a.txt"}'),
        ("muse", WRITERS["muse"]("read.read", PATH).removeprefix("<|start|>assistant")),
        ("muse", " to=self<|message|>Hm.<|eom|>" + WRITERS["muse"]("read", PATH)),
        ("beam", WRITERS["beam"]("read", PATH).removeprefix("<|start|>assistant")),
        ("glm45", WRITERS["glm"]("read", PATH).replace("\n", "\\n")),
        ("hunyuan", WRITERS["hunyuan"]("read", PATH).replace(">", ":opensource>")),
        ("xing4_0", '<tool_call>read{"path": "a.txt"}</tool_call>'),
        ("minicpm5", '<function name="read">\n  <param name="path"> a.txt </param>\n</function>'),
        ("pythonic", "<|python_start|>[read(path='''a\\x2etxt''',)]<|python_end|>"),
        ("llama3", '{"type": "function", "name": "read", "parameters": {"path": "a.txt"}}'),
        ("mistral", '[TOOL_CALLS] [{"name": "read", "arguments": {"path": "a.txt"}}]'),
    ],
)
def test_a_formats_other_spellings_are_salvaged(parser, text):
    assert salvaged(judge_in_pieces(Output(text), WITH_TOOLS, [1], parser)) == READ


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"<|tool_call_start|>[read({arguments})]<|tool_call_end|>"
            for arguments in (
                "'a'",
                "path=name",
                "path='a' + 'b'",
                "path='a', path='b'",
                "path=f''",
            )
        ),
        "<|tool_call>call:read{path:a.txt}<tool_call|>",
        '<|tool_call>call:read{path:<|"|>a.txt}<tool_call|>',
        '<|tools_prefix|>[{"read": {"path": "a"}, "other": {}}]<|tools_suffix|>',
        '<function name="read"><param name="path">a&amp;b</param></function>',
        WRITERS["glm"]("read", {"path": '"a.txt"'}),
        WRITERS["minimax_m3"]("read", PATH).replace("</path>", "</name>"),
        WRITERS["minimax_m3"]("read", PATH).replace("</path>", "</path>and"),
        WRITERS["muse"]("read", PATH).partition("<|message|>")[2],
        " to=user<|message|>" + WRITERS["muse"]("read", PATH),
        WRITERS["inkling"]("read", PATH) + "<|content_invoke_tool_json|>{<|end_message|>",
        WRITERS["minicpm5"]("read", {"path": "</function>" + WRITERS["minicpm5"]("read", PATH)}),
    ],
)
def test_a_call_in_doubt_is_a_leak_and_no_call(text):
    reports = [judge(text, parser=parser) for parser in TOOL_PARSERS]
    assert {(report.verdict, report.salvaged) for report in reports} == {("leak", ())}


def test_nested_elements_take_their_types_from_the_schema():
    stop = {"properties": {"zip": {"type": "string"}, "days": {"type": "array"}}}
    schema = {
        "$defs": {"stop": stop},
        "properties": {"stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}}},
    }
    function = {"name": "plan", "parameters": schema}
    request = HELLO | {"tools": [{"type": "function", "function": function}]}
    arguments = {"stops": [{"zip": "10001", "days": []}]}
    typed, untyped = (
        salvaged(judge(WRITERS["minimax_m3"]("plan", each), request, parser="minimax-m3"))
        for each in (arguments, {"untyped": ["a"]})
    )
    assert (typed, untyped) == ([{"name": "plan", "arguments": arguments}], [])


def test_escaped_json_is_read_only_where_the_schema_allows_no_string():
    text = WRITERS["glm"]("act", {"tags": '[\\"a\\"]', "text": '[\\"a\\"]'})
    [call] = salvaged(judge(text, TYPED, parser="glm45"))
    assert call["arguments"] == {"tags": ["a"], "text": '[\\"a\\"]'}


@pytest.mark.parametrize(("opener", "closer"), sorted(set(REASONING_PARSERS.values())))
@pytest.mark.parametrize("size", [1, 10_000])
def test_each_reasoning_parsers_tags_open_and_close_thinking(opener, closer, size):
    assert tokens(f"{opener}Hm.{closer}Yes.", size) == [
        (TokenKind.THINK_OPEN, opener),
        (TokenKind.THINK_CLOSE, closer),
    ]


@pytest.mark.parametrize(
    "token",
    ["<|eom|>", "<|end_message|>", "<|END_TEXT|>", "<unused7>", "<|close|>response<|sep|>"],
)
def test_a_control_token_is_stray(token):
    assert tokens(f"Done.{token}", 1) == [(TokenKind.STRAY, token)]


@pytest.mark.parametrize("size", [1, 10_000])
def test_closers_that_ordinary_text_has_count_only_in_their_setting(size):
    asked = HELLO | {"messages": [{"role": "system", "content": "Begin in <thinking>."}]}
    assert tokens("Hm.</thinking>Yes.", size) == [(TokenKind.THINK_CLOSE, "</thinking>")]
    assert tokens("Hm.</thinking>Yes.", size, asked) == []
    assert tokens("<thinking>Hm.</thinking>Yes.", size) == []
    assert tokens("analysisHm.assistantfinalYes.", size) == [
        (TokenKind.THINK_CLOSE, "assistantfinal")
    ]
    assert tokens("It ends in assistantfinal.", size) == []


@pytest.mark.parametrize(
    "text",
    [
        "analysisResult is never assigned.",
        "to=bob@example.org is the query string.",
        "[other(path='a')]",
        "files = [read(path=p) for p in paths]",
        "See [read(2)](https://example.org/read) and [read](#read).",
        '<function name="add">\n  <param name="a">The first term</param>\n</function>',
        '<function name="read"><return type="int"/></function>',
        '<object><param name="movie" value="a.swf"></object>',
        "<params><param_key>a</param_key><param_value>1</param_value></params>",
        "The tokenizer adds <pad>, <eos> and [EOS]. Press <ctrl> and <turn>.",
    ],
)
def test_a_lookalike_is_clean(text):
    assert {cause(text, parser=parser) for parser in TOOL_PARSERS} == {None}


def test_prose_stays_on_the_fast_path_after_its_first_piece():
    scanner = Scanner(context_of(WITH_TOOLS))
    scanner.feed("An")
    prose = [" analysis", " to", " an", " assistant", " [1].", " [link](x)", " a[i", "]."]
    assert all(scanner.try_feed_prose(piece) for piece in prose)


FRAGMENTS = st.sampled_from(
    [
        *(
            p
            for write in WRITERS.values()
            for p in write("read", PATH).replace("<", "\0<").split("\0")
        ),
        *(tag for tags in REASONING_PARSERS.values() for tag in tags),
        *("analysis", "assistantfinal", "</thinking>", "'''", "\\", "\n", "X" * 400, MINIMAX),
    ]
)


@settings(max_examples=300, derandomize=True)
@given(fragments=st.lists(FRAGMENTS, max_size=30), size=st.integers(1, 20))
def test_any_jumble_loses_no_text_and_is_read_alike_in_any_split(fragments, size):
    text = "".join(fragments)
    split, whole = scan(text, size), scan(text, len(text))
    assert "".join(s if isinstance(s, str) else s.text for s in split) == text
    assert [s for s in split if not isinstance(s, str)] == [
        s for s in whole if not isinstance(s, str)
    ]
