"""Whole HTTP responses that are large or costly to judge, and so could stall other streams."""

from functools import cache

from support.clients import block, dsml

from .events import TEXT, TOKENS, Chat, call, content, quoted

_LARGE = TEXT[:400_000]
_ARGUMENTS = quoted({"path": "a", "content": _LARGE}).decode()
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
LAST_CHUNK = b"0\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def whole(document):
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % len(body := quoted(document)) + body


def answer(text, finish="stop", **fields):
    message = {"role": "assistant", "content": text, "reasoning_content": None} | fields
    usage = {"prompt_tokens": 20, "completion_tokens": 20, "total_tokens": 40}
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    envelope = {"id": "x", "object": "chat.completion", "created": 1, "model": "bench"}
    return whole(envelope | {"choices": choices, "usage": usage})


def _stream(frames, finish):
    kind = Chat()
    kind.finish = finish
    frames = [*kind.opening(), *frames, *kind.closing(0)]
    return STREAM_HEAD + b"".join(map(chunk, frames)) + LAST_CHUNK


@cache
def large_turn(kind):
    function = {"name": "write_file", "arguments": _ARGUMENTS}
    match kind:
        case "answer":
            return answer(_LARGE)
        case "call":
            calls = [{"id": "call_1", "type": "function", "function": function}]
            return answer(None, "tool_calls", tool_calls=calls)
        case "streamed-call":
            return _stream([call(quoted(_ARGUMENTS), name=b'"write_file"')], b'"tool_calls"')
        case "leak":
            leak = block(dsml("write_file", path="a", content="b"))
            return _stream([content(b'"I will write it.\\n\\n"'), content(quoted(leak))], b'"stop"')
        case "burst":
            return _stream([content(quoted(token)) for token in TOKENS[:30_000]], b'"stop"')
