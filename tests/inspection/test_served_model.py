"""Calls come only from the served model's own format, and only its own tokens are removed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_watchdog.api import inspect_text
from sglang_watchdog.inspection.markup.engine_parsers import REASONING_PARSERS, TOOL_PARSERS
from sglang_watchdog.inspection.output import Output
from sglang_watchdog.inspection.served_model import ServedModel
from support.clients import WITH_TOOLS
from support.dialect_samples import BARE, WRITERS
from support.judging import judge, judge_in_pieces, salvaged

THEIRS, OURS = {"path": "theirs"}, {"path": "ours"}
AROUND = st.lists(
    st.sampled_from(
        [
            "Reading it.", "For example:", "请看。", "\n", "\n\n", " ", ";", "<think>", "</think>",
            "<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>", "<tool_call>", "</tool_call>",
            "[TOOL_CALLS] see", "<|im_end|>", '" index="7">', "x" * 130,
        ]
    ),
    max_size=4,
).map("".join)  # fmt: skip


def foreign_to(parser):
    return sorted(WRITERS.keys() - TOOL_PARSERS[parser].dialects)


def made(text, parser, sizes=(9999,)):
    report = judge_in_pieces(Output(text), WITH_TOOLS, sizes, parser)
    return [call["arguments"] for call in salvaged(report)]


@pytest.mark.parametrize("parser", TOOL_PARSERS)
def test_a_parsers_own_formats_are_calls_and_no_other_is(parser):
    taken = {name for name, write in WRITERS.items() if made(write("read", OURS), parser)}
    assert taken == TOOL_PARSERS[parser].dialects


@pytest.mark.parametrize("parser", TOOL_PARSERS)
@settings(max_examples=25)
@given(data=st.data(), around=st.tuples(AROUND, AROUND), size=st.integers(1, 400))
def test_no_call_comes_from_another_format_whatever_surrounds_it(parser, data, around, size):
    dialect = data.draw(st.sampled_from(foreign_to(parser)))
    own = [WRITERS[name]("read", OURS) for name in sorted(TOOL_PARSERS[parser].dialects)]
    first, last = (data.draw(st.sampled_from(["", *own])) for _ in range(2))
    before, after = around
    # JSON directly after an opening tag is no longer bare: it is that tag's call.
    before += "Or this.\n" * (dialect in BARE and bool(before))
    text = f"{first}{before}{WRITERS[dialect]('read', THEIRS)}{after}{last}"
    assert THEIRS not in made(text, parser, [size])


@pytest.mark.parametrize("dialect", foreign_to("deepseekv4"))
def test_another_familys_markup_is_a_leak_to_ask_for_again_and_plain_code_is_text(dialect):
    report = judge(WRITERS[dialect]("read", THEIRS))
    if dialect in BARE:
        assert report.verdict == "clean"
    else:
        assert (report.findings[0].cause, report.faulty) == ("wrong_dialect", True)
        assert not report.repairable


def test_a_turn_is_not_given_in_part_when_it_ends_in_a_foreign_call():
    ours, theirs = WRITERS["dsml"]("read", OURS), WRITERS["hermes"]("read", THEIRS)
    assert made(ours + "\n" * 200 + theirs, "deepseekv4") == []
    assert made(f"{theirs}\n{'That is how Qwen writes it. ' * 5}\n{ours}", "deepseekv4") == [OURS]


def test_another_familys_wrapper_makes_the_same_tags_foreign():
    own = WRITERS["minimax_m2"]("read", OURS)
    assert made(own, "minimax-m2") == [OURS]
    assert made(own.replace("minimax:tool_call", "function_calls"), "minimax-m2") == []


def test_json_stands_for_tags_only_where_the_parser_reads_it():
    assert made('<function=read>{"path": "ours"}</function>', "qwen3_coder") == []
    assert made('<｜DSML｜invoke name="read">{"path": "ours"}</｜DSML｜invoke>', "deepseekv4") == [
        OURS
    ]


def test_bare_json_is_a_call_only_where_llamas_parser_takes_it():
    text = WRITERS["json"]("read", OURS)
    assert made(text, "llama3") == [OURS]
    assert judge(f"Reply yes and I will run this:\n\n{text}", parser="llama3").verdict == "clean"


@pytest.mark.parametrize(
    ("token", "owner", "stranger"),
    [
        ("[INST]", "mistral", "deepseekv4"),
        ("</s>", "mistral", "qwen25"),
        ("<|im_end|>", "qwen25", "deepseekv4"),
        ("<｜end▁of▁sentence｜>", "deepseekv4", "glm45"),
        ("</think>", "deepseekv4", "llama3"),
        ("<turn|>", "gemma4", None),
    ],
)
def test_a_control_token_is_certain_only_from_the_model_that_has_it(token, owner, stranger):
    own, foreign = (judge(f"Done.{token}Yes.", parser=parser) for parser in (owner, stranger))
    assert own.faulty and own.repairable
    assert foreign.verdict == "leak" and not foreign.faulty


@pytest.mark.parametrize("parser", REASONING_PARSERS)
def test_the_tags_of_the_engines_reasoning_parser_are_its_own(parser):
    model = ServedModel.of([{"reasoning_parser": parser}])
    assert all(map(model.has_token, REASONING_PARSERS[parser])) and not model.has_token("[INST]")


V4 = {"model_path": "/models/DeepSeek-V4-Flash"}


@pytest.mark.parametrize(
    ("engines", "setting", "expected"),
    [
        ([V4 | {"tool_call_parser": "hermes"}], "kimi_k2", {"kimi"}),
        ([V4 | {"tool_call_parser": "hermes"}], None, {"hermes"}),
        ([V4 | {"tool_call_parser": None}], None, {"dsml", "dsml_stripped"}),
        ([{"architectures": ["GptOssForCausalLM"], "tool_call_parser": "auto"}], None, {"gpt_oss"}),
        ([{"architectures": ["Qwen3_5MoeForCausalLM"]}], None, {"qwen3_coder", "mimo"}),
        ([V4, V4 | {"tool_call_parser": "hermes"}], None, {"hermes"}),
        ([{"tool_call_parser": "glm45"}, {"tool_call_parser": "ling3"}], None, {"glm"}),
        ([V4 | {"tool_call_parser": "one_from_a_later_release"}], None, set()),
        ([{"model_path": "acme/finetune"}], None, set()),
        ([], None, set()),
    ],
)
def test_the_format_is_the_settings_then_the_engines_then_the_familys(engines, setting, expected):
    assert set(filter(ServedModel.of(engines, setting).calls_in, WRITERS)) == expected


def test_saved_text_is_judged_for_the_given_parser_or_the_requests_model():
    text = WRITERS["dsml"]("read", OURS)
    assert inspect_text(text, WITH_TOOLS, parser="DeepSeekV4").repairable
    assert inspect_text(text, WITH_TOOLS | {"model": "deepseek-v4-flash"}).repairable
    assert not inspect_text(text, WITH_TOOLS).repairable
    with pytest.raises(ValueError, match=r"'dsml' is not one of .*deepseekv4"):
        inspect_text(text, parser="dsml")
