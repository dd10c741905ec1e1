"""What the simulated model says, in no particular API's format."""

import itertools
import re
import zlib
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0)]

_TOKEN = re.compile(r"｜DSML｜| ?[^\W\d]{1,9}| ?\d{1,3}|\s+| ?[^\w\s｜]{1,2}|.", re.DOTALL)
_CHARS_PER_TOKEN = 4


class ScriptedCall(Struct, forbid_unknown_fields=True):
    name: str
    arguments: str


class ScriptedReply(Struct, forbid_unknown_fields=True):
    content: str = ""
    reasoning_content: str | None = None
    tool_calls: list[ScriptedCall] = []
    finish_reason: str = "stop"
    completion_tokens: Count | None = None
    """The count to report in the usage. The default is a quarter of the characters."""
    reasoning_tokens: Count | None = None
    piece: Count = 0
    """Characters in each streamed event; 0 cuts the text roughly as a tokenizer would."""
    delay: Seconds | None = None
    """The time that each piece takes, in place of the simulator's own."""
    loop: str = ""
    """Text that follows the content `loops` times."""
    loops: Count = 0
    cut_after: Count | None = None
    """Drop the connection after this many pieces."""
    error_after: Count | None = None
    """Give up after this many pieces with SGLang's 503, inside the stream if there is one."""
    resumes: bool = False
    """Without a chat template, leave out as much of the content as the prompt ends with."""
    status: Annotated[int, Meta(ge=200, le=599)] = 200
    """Any other status gives an error whose message is the content."""
    if_stale: str | None = None
    """The content in its place, if the turn was computed on stale cache entries."""


class Piece(NamedTuple):
    """The output of one decoding step. A call's first piece has its name and no text."""

    channel: Literal["reasoning", "content", "call"]
    text: str
    call: int = 0
    name: str | None = None


def count_tokens(characters: int) -> int:
    return -(-characters // _CHARS_PER_TOKEN)


def token_id(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace")) % 128_000


def split(text: str, size: int = 0) -> list[str]:
    if size:
        return [text[start : start + size] for start in range(0, len(text), size)]
    return _TOKEN.findall(text)


def pieces(reply: ScriptedReply) -> Iterator[Piece]:
    for text in split(reply.reasoning_content or "", reply.piece):
        yield Piece("reasoning", text)
    looped = itertools.repeat(split(reply.loop, reply.piece), reply.loops)
    for text in itertools.chain(
        split(reply.content, reply.piece), itertools.chain.from_iterable(looped)
    ):
        yield Piece("content", text)
    for index, call in enumerate(reply.tool_calls):
        yield Piece("call", "", index, call.name)
        for text in split(call.arguments, reply.piece):
            yield Piece("call", text, index)


def settle(reply: ScriptedReply) -> ScriptedReply:
    """The final form of the reply, with its loops written out and its tokens counted."""
    content = reply.content + reply.loop * reply.loops
    thought = len(reply.reasoning_content or "")
    called = sum(len(call.name) + len(call.arguments) for call in reply.tool_calls)
    tokens, reasoning_tokens = reply.completion_tokens, reply.reasoning_tokens
    return ScriptedReply(
        content,
        reply.reasoning_content,
        reply.tool_calls,
        reply.finish_reason,
        count_tokens(len(content) + thought + called) if tokens is None else tokens,
        count_tokens(thought) if reasoning_tokens is None else reasoning_tokens,
    )


def rest_of(reply: ScriptedReply, begun: ScriptedReply, prompt: str) -> ScriptedReply:
    """What is left of a reply whose beginning is in the request."""
    content = reply.content.removeprefix(begun.content)
    if reply.resumes and prompt:
        sizes = range(min(len(prompt), len(content)), -1, -1)
        content = content[next(size for size in sizes if prompt.endswith(content[:size])) :]
    thought = reply.reasoning_content
    if thought and (begun.content or begun.reasoning_content):
        thought = None if begun.content else thought.removeprefix(begun.reasoning_content or "")
    return replace(reply, content=content, reasoning_content=thought)


def limit(reply: ScriptedReply, max_tokens: int | None) -> ScriptedReply:
    """The reply as it ends when the request allows only so many tokens."""
    if max_tokens is None:
        return reply
    said = list(itertools.islice(pieces(reply), max_tokens + 1))
    if len(said) <= max_tokens:
        return reply
    kept = said[:max_tokens]

    def joined(channel: str, call: int = 0) -> str:
        return "".join(
            piece.text for piece in kept if (piece.channel, piece.call) == (channel, call)
        )

    calls = [ScriptedCall(p.name, joined("call", p.call)) for p in kept if p.name is not None]
    return ScriptedReply(
        joined("content"), joined("reasoning") or None, calls, "length", max_tokens
    )
