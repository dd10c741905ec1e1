"""Drops many long streams at once, which can wedge an engine, and asks if it still answers."""

import asyncio

from .sender import Sender, Sent
from .workload import CHAT_PATH, chat_request

_PAUSE = 1.0
_PING_TIMEOUT = 60.0
_LEAST_PINGS = 8


async def cancel_streams(sender: Sender, upstream: str, model: str, count: int) -> str:
    """Open the streams and drop them. Returns why none was cancelled, or "" if any was."""
    long = {"stream": True, "ignore_eos": True, "max_tokens": 2048}
    texts = (f"Write chapter {n} of a long novel." for n in range(count))
    requests = (chat_request(model, text, **long) for text in texts)
    streams = [asyncio.create_task(sender.send(upstream, CHAT_PATH, each)) for each in requests]
    try:
        ended, cut = await asyncio.wait(streams, timeout=_PAUSE)
    finally:
        for stream in streams:
            stream.cancel()
    await asyncio.sleep(_PAUSE)  # The engine notices the disconnects a moment later.
    if cut:
        return ""
    refusal = ended.pop().result().problem
    return f"every stream ended before it could be cancelled{refusal and f': {refusal}'}"


async def ping(sender: Sender, upstream: str, model: str, ranks: int) -> Sent:
    """Ask for one token, often enough to reach each DP rank, and return the worst result."""
    request, times = chat_request(model, "ping", max_tokens=1), max(_LEAST_PINGS, 2 * ranks)
    pings = (sender.send(upstream, CHAT_PATH, request, timeout=_PING_TIMEOUT) for _ in range(times))
    return max(await asyncio.gather(*pings), key=lambda sent: (sent.unanswered, bool(sent.problem)))
