import gzip
import json
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_watchdog.inspection.judge.observer import Judge
from sglang_watchdog.inspection.judge.transcript import MAX_CHOICES
from sglang_watchdog.inspection.settings import InspectionSettings
from sglang_watchdog.wire.decoding import MAX_DOCUMENT
from sglang_watchdog.wire.routes import ApiFormat
from support.clients import WITH_TOOLS, block, dsml
from support.judging import DONE, ROLE, chat_body, chat_stream, event, pieces
from support.shared import shared

LEAK = "Héllo 中 " + block(dsml("read", path="a"))
STREAM, WHOLE = "text/event-stream", "application/json"
REQUEST = json.dumps(WITH_TOOLS).encode()


def observe(data, kind=STREAM, api=ApiFormat.CHAT, encoding="", sizes=(1 << 16,), complete=True):
    observer = Judge(InspectionSettings()).observer(api, REQUEST, kind, encoding)
    for piece in pieces(data, sizes):
        observer.feed(piece)
    return observer.finish(complete)


@given(
    sizes=st.lists(st.integers(1, 200), min_size=1, max_size=6),
    size=st.integers(1, 9),
    crlf=st.booleans(),
)
def test_the_verdict_does_not_depend_on_where_the_bytes_are_split(sizes, size, crlf):
    data = chat_stream(LEAK, size=size)
    judgement = observe(data.replace(b"\n", b"\r\n") if crlf else data, sizes=sizes)
    assert judgement.choices == observe(chat_body(LEAK), WHOLE).choices
    assert judgement.verdict == "leak"


@pytest.mark.parametrize("api", ApiFormat)
def test_real_sglangs_replies_read_alike_whole_and_streamed(api):
    whole = observe(shared(f"captures/healthy/{api}.json").read_bytes(), WHOLE, api)
    streamed = observe(shared(f"captures/healthy/{api}.sse").read_bytes(), STREAM, api, sizes=[7])
    for judgement in (whole, streamed):
        (choice,) = judgement.choices
        assert (judgement.verdict, choice.finish_reason) == ("clean", "length")
        assert 10 > len(choice.output.content) / 5 > 1


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("parsed.json", "clean"),
        ("parsed.sse", "clean"),
        ("wrong-wrapper.json", "clean"),
        ("wrong-wrapper.sse", "leak"),
        ("truncated.json", "swallowed"),
        ("truncated.sse", "swallowed"),
    ],
)
def test_the_real_parsers_output_is_judged_rightly(name, verdict):
    data = shared(f"captures/deepseekv32/{name}").read_bytes()
    assert observe(data, STREAM if name.endswith("sse") else WHOLE).verdict == verdict


@pytest.mark.parametrize(
    ("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_compressed_bodies_are_read(encoding, pack):
    assert observe(pack(chat_body(LEAK)), WHOLE, encoding=encoding, sizes=[9]).verdict == "leak"
    assert observe(pack(chat_stream(LEAK)), encoding=encoding, sizes=[9]).verdict == "leak"


def test_comments_usage_and_empty_choices_are_read():
    usage = b'data:{"choices":[],"usage":{"completion_tokens":900}}\n\n'
    data = b": ping\n\n" + chat_stream("Yes.").replace(DONE, usage + DONE)
    assert observe(data).findings[0].cause == "missing_output"


def test_each_choice_is_judged_alone():
    frames = [
        event({"content": piece}, index=n % 2)
        for n, piece in enumerate(["<tool", "a", "_call>", "b"])
    ]
    judgement = observe(b"".join(frames) + event(finish="stop") + event(finish="stop", index=1))
    assert [choice.report.verdict for choice in judgement.choices] == ["leak", "clean"]


@pytest.mark.parametrize("cumulative", [True, False])
def test_generate_is_read_both_ways_and_its_markup_is_no_leak(cumulative):
    def frames(text):
        parts = list(pieces(text, [5]))
        for count in range(1, len(parts) + 1):
            reason = {"type": "length"} if count == len(parts) else None
            shown = slice(0 if cumulative else count - 1, count)
            output = {"text": "".join(parts[shown]), "output_ids": list(range(count))[shown]}
            yield (
                b"data: %b\n\n"
                % json.dumps(
                    output | {"meta_info": {"completion_tokens": count, "finish_reason": reason}}
                ).encode()
            )

    for text, verdict in ((LEAK, "clean"), ("word " * 300, "degenerate")):
        judgement = observe(b"".join(frames(text)), api=ApiFormat.GENERATE)
        assert (judgement.verdict, judgement.choices[0].output.content) == (verdict, text)


@pytest.mark.parametrize(
    ("data", "options", "reason"),
    [
        (ROLE + b'data: {"error": {"message": "full"}}\n\n' + DONE, {}, "engine_error"),
        (b'{"object": "error", "message": "full"}', {"kind": WHOLE}, "engine_error"),
        (ROLE + event({"content": "Hi"}), {"complete": False}, "cut_short"),
        (chat_stream("Hi", "abort"), {}, "cut_short"),
        (b"data: {nonsense\n\n", {}, "unreadable"),
        (b"<html>", {"kind": WHOLE}, "unreadable"),
        (b"{}", {"kind": WHOLE}, "unreadable"),
        (b"x", {"kind": WHOLE, "encoding": "br"}, "unknown_encoding"),
        (b"data: " + b"x" * (MAX_DOCUMENT + 1), {}, "too_large"),
        (
            gzip.compress(b" " * (MAX_DOCUMENT + 1)),
            {"kind": WHOLE, "encoding": "gzip"},
            "too_large",
        ),
    ],
    ids=range(10),
)
def test_what_cannot_be_read_is_never_clean(data, options, reason):
    judgement = observe(data, **options)
    assert (judgement.verdict, judgement.skipped) == (None, reason)


KEYS = st.sampled_from(
    [
        "choices",
        "delta",
        "message",
        "content",
        "text",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "index",
        "type",
        "item",
        "response",
        "output",
        "usage",
        "error",
        "meta_info",
        "finish_reason",
        "content_block",
    ]
)
LEAVES = (
    st.none()
    | st.integers(-1, 2)
    | st.sampled_from(
        [
            "",
            "stop",
            "<tool_call>",
            "tool_use",
            "function_call",
            "content_block_delta",
            "response.completed",
        ]
    )
)
JSON = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)


@pytest.mark.parametrize("api", ApiFormat)
@settings(max_examples=60)
@given(events=st.lists(JSON, max_size=4), junk=st.binary(max_size=8))
def test_nonsense_gets_a_verdict_or_a_reason(api, events, junk):
    data = b"".join(b"data: %b\n\n" % json.dumps(each).encode() for each in events) + junk
    for judgement in (
        observe(data, api=api),
        observe(json.dumps(events[-1:] and events[-1]).encode(), WHOLE, api),
    ):
        assert (judgement.verdict is None) != (judgement.skipped is None)


def test_a_token_count_shared_by_several_choices_proves_no_missing_output():
    frames = [event({"content": "Yes."}, "stop", index=index) for index in range(2)]
    usage = b'data: {"choices":[],"usage":{"completion_tokens":900}}\n\n'
    assert observe(frames[0] + usage).verdict == "swallowed"
    assert observe(b"".join(frames) + usage).verdict == "clean"


def test_text_past_the_kept_evidence_is_still_inspected(monkeypatch):
    monkeypatch.setattr("sglang_watchdog.inspection.judge.transcript.MAX_KEPT", 5)
    (choice,) = observe(chat_stream(LEAK)).choices
    assert (choice.output.content, choice.truncated) == (LEAK[:5], True)
    assert choice.report.verdict == "leak"


@pytest.mark.parametrize(("extra", "skipped"), [(0, None), (1, "too_large")])
def test_the_number_of_choices_is_limited(extra, skipped):
    frames = [event({"content": "Yes."}, "stop", index=n) for n in range(MAX_CHOICES + extra)]
    assert observe(b"".join(frames)).skipped == skipped
