"""Judge text and build chat responses, with no sockets."""

import json
import sys

from sglang_watchdog.inspection.choice import ChoiceInspector
from sglang_watchdog.inspection.output import Call, ChoiceUsage, Finish, Output
from sglang_watchdog.inspection.verdicts import Place

from .cases import PARSER, context_of
from .clients import WITH_TOOLS


def judge(
    content="",
    request=WITH_TOOLS,
    *,
    finish="stop",
    reasoning="",
    calls=(),
    tokens=(),
    ask=None,
    parser=PARSER,
):
    if ask:
        request = request | {"messages": [{"role": "user", "content": ask}]}
    output = Output(
        content,
        reasoning,
        tuple(Call(*call) for call in calls),
        Finish(finish),
        ChoiceUsage(*tokens),
    )
    return judge_whole(output, request, parser)


def judge_whole(output, request, parser=PARSER):
    return judge_in_pieces(output, request, [sys.maxsize], parser)


def cause(*arguments, **options):
    findings = judge(*arguments, **options).findings
    return findings[0].cause if findings else None


def salvaged(report):
    return [
        {"name": call.name, "arguments": json.loads(call.arguments)} for call in report.salvaged
    ]


def pieces(text, sizes):
    position, turn = 0, 0
    while position < len(text):
        yield text[position : (position := position + sizes[turn % len(sizes)])]
        turn += 1


def judge_in_pieces(output, request, sizes, parser=PARSER):
    inspector = ChoiceInspector(context_of(request, parser))
    for place, text in ((Place.REASONING, output.reasoning), (Place.CONTENT, output.content)):
        for piece in pieces(text, sizes):
            inspector.text(place).feed(piece)
    for index, call in enumerate(output.calls):
        inspector.call(index, call.name)
        for piece in pieces(call.arguments, sizes):
            inspector.call(index, "", piece)
    return inspector.finish(output.finish, output.usage)


def event(delta=None, finish=None, index=0, **more):
    """One frame of a chat stream, in SGLang's shape."""
    choice = {"index": index, "delta": delta or {}, "logprobs": None, "finish_reason": finish}
    chunk = {
        "id": "x",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "m",
        "choices": [choice],
    }
    return (
        b"data: %b\n\n"
        % json.dumps(chunk | more, ensure_ascii=False, separators=(",", ":")).encode()
    )


DONE = b"data: [DONE]\n\n"
ROLE = event({"role": "assistant", "content": ""})


def chat_stream(text, finish="stop", size=4):
    return (
        ROLE
        + b"".join(event({"content": piece}) for piece in pieces(text, [size]))
        + event(finish=finish)
        + DONE
    )


def chat_body(text, finish="stop"):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": finish,
    }
    return json.dumps({"id": "x", "object": "chat.completion", "choices": [choice]}).encode()


def deltas_of(data):
    chunks = [json.loads(line[5:]) for line in data.split(b"\n") if line.startswith(b"data: {")]
    return [choice for chunk in chunks for choice in chunk.get("choices", ())]


def content_of(data, field="content"):
    return "".join(choice["delta"].get(field) or "" for choice in deltas_of(data))
