"""Where an upgrade is refused, and what its messages must keep across releases."""

import asyncio
import socket
from random import Random

import msgspec
import pytest

from sglang_watchdog.service.upgrade import messages
from sglang_watchdog.service.upgrade.channel import Channel, framed
from sglang_watchdog.service.upgrade.supervisors import Ancestor, why_not_exit
from support.fuzzing import damaged, misshapen

OWN = Ancestor(50, "sglang-watchdog")
ADOPTED = OWN._replace(started_first=False)
SYSTEMD, TINI = Ancestor(1, "systemd"), Ancestor(1, "tini")
PROMPT = Ancestor(40, "bash", has_operands=False)
UNIT = {"INVOCATION_ID": "x", "SYSTEMD_EXEC_PID": "50"}


@pytest.mark.parametrize(
    ("line", "environment", "reason"),
    [
        ([OWN._replace(pid=1)], {}, "container"),
        ([OWN], {}, "container"),  # A pod that shares its process namespace.
        ([OWN, TINI], {}, "container"),
        ([OWN, Ancestor(7, "sh"), TINI], {}, "container"),
        ([OWN, Ancestor(1, "bash")], {}, "container"),
        ([OWN, Ancestor(1, "python3")], {}, "container"),
        ([OWN, Ancestor(9, "containerd-shim-runc-v2"), SYSTEMD], {}, "container"),
        ([OWN, Ancestor(9, "supervisord"), SYSTEMD], {}, "supervisord would"),
        ([OWN, SYSTEMD], UNIT, "Type=notify"),
        ([OWN, SYSTEMD], {"INVOCATION_ID": "x"}, "Type=notify"),
        ([OWN, Ancestor(7, "sh"), SYSTEMD], UNIT | {"SYSTEMD_EXEC_PID": "7"}, "Type=notify"),
        ([OWN, SYSTEMD], UNIT | {"NOTIFY_SOCKET": "/run/notify"}, None),
        ([ADOPTED, SYSTEMD], UNIT | {"SYSTEMD_EXEC_PID": "7"}, None),
        ([ADOPTED, TINI], {}, None),
        ([OWN, PROMPT], {}, None),
        ([OWN, PROMPT._replace(pid=1)], {}, None),
        ([OWN, PROMPT, Ancestor(30, "sshd"), SYSTEMD], {}, None),
    ],
)
def test_the_old_process_exits_only_where_the_new_one_outlives_it(line, environment, reason):
    found = why_not_exit(line, environment)
    assert found is None if reason is None else reason in found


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
META = {"api": "chat", "concurrency": 1, "dp_rank": None, "replayed": False, "client_key": b""}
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
    "Stop": {},
    "Report": {"engines": {"a": RELAY}, "pids": [1]},
    "Verdict": {"engine": "a", "judgement": {"verdict": "clean"}, "request": b"{}", "meta": META},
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
