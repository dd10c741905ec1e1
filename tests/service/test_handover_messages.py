"""What the messages of an upgrade must keep across releases."""

import asyncio
import socket
from random import Random

import msgspec
import pytest

from sglang_watchdog.service.handover import messages
from sglang_watchdog.service.handover.channel import Channel, framed
from support.fuzzing import damaged, misshapen

CHILD = {
    "pid": 12,
    "status": None,
    "latest": 11,
    "subreapers": [{"pid": 11, "control": 20, "stdout": 21, "stderr": 22}],
}
REQUEST = {"sent_at": 1.0, "last_output": None, "streamed": True, "has_tools": False}
RELAY = {"requests": [REQUEST | {"dp_rank": None, "size": 9, "client_blocked": False}], "held": 1}
ENGINE = {"ready": True, "has_served": True, "launch_has_served": True, "drained": False}
FILES = {"lock": 3, "stderr": 4, "connections": 5, "admin": 6, "relays": {"a": 7}}
FIRST_VERSION = {
    "Offer": {"version": 1, "fixed": {}, "children": {"a": CHILD}, **FILES},
    "Hello": {"pid": 1},
    "Ready": {"release": "1.0"},
    "Refusal": {"reason": "no"},
    "State": {
        "engines": {"a": ENGINE | {"relay": RELAY, "child": CHILD}},
        "store_healthy": True,
        "pids": [1],
    },
    "Serving": {},
    "Orders": {"engines": {"a": {"held": True, "cap": 2}}},
    "Report": {"engines": {"a": RELAY}, "pids": [1]},
}


@pytest.mark.parametrize("kind", FIRST_VERSION)
def test_a_message_of_the_first_version_is_read_even_with_a_field_from_a_later_one(kind):
    data = msgspec.msgpack.encode({"type": kind, "added_later": 1, **FIRST_VERSION[kind]})
    message = msgspec.msgpack.decode(data, type=messages.AnyMessage | messages.Offer)
    assert message.__struct_config__.tag == kind


@pytest.mark.parametrize("kind", FIRST_VERSION)
async def test_a_broken_message_does_not_cost_the_one_after_it(kind):
    rng, last = Random(kind), messages.Refusal("This one is sound.")
    sound, encode = {"type": kind, **FIRST_VERSION[kind]}, msgspec.msgpack.encode
    ours, theirs = socket.socketpair()
    with theirs:
        channel = await Channel.over(ours)
        for _ in range(200):
            for data in encode(misshapen(sound, rng)), damaged(encode(sound), rng):
                theirs.sendall(len(data).to_bytes(4) + data + framed(last))
                async with asyncio.timeout(30):
                    assert await channel.receive() == last or await channel.receive() == last
        theirs.sendall(framed(last)[:-1])
    assert await channel.receive() is None
    await channel.close(1)
