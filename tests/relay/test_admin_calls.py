"""Calls that pause an engine or release its memory, as they pass the relay."""

import asyncio

import pytest

from support.relay import Relay
from support.waiting import eventually

OK = [b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}"]
REFUSED = [b"HTTP/1.1 400 Bad Request\r\ncontent-length: 2\r\n\r\n{}"]
RELEASE = "/release_memory_occupation"


@pytest.mark.parametrize(
    ("method", "target", "body", "tags"),
    [
        ("POST", RELEASE, b'{"tags": ["weights", "kv_cache"]}', {"weights", "kv_cache"}),
        ("POST", RELEASE, b'{"tags": 5', set()),
        ("GET", RELEASE, None, set()),
        ("POST", "/wake_up?tags=weights", None, {"weights"}),
    ],
)
async def test_a_call_is_kept_with_the_kinds_of_memory_that_it_names(method, target, body, tags):
    async with Relay(OK) as relay:
        await relay.client.request(method, target, content=body)
        [call] = relay.backend.traffic().admin_calls
    assert (call.path, call.tags, call.status) == (target.partition("?")[0], tags, 200)


async def test_a_refused_call_does_not_hide_the_one_that_succeeded():
    async with Relay(OK, REFUSED) as relay:
        for _ in range(3):
            await relay.client.post(RELEASE, json={})
        assert [call.status for call in relay.backend.traffic().admin_calls] == [200]


async def test_a_release_is_passed_on_only_when_the_canaries_have_finished():
    asked, finished = asyncio.Event(), asyncio.Event()

    async def finish_probes():
        asked.set()
        await finished.wait()

    async with Relay(OK) as relay:
        relay.backend.finish_probes = finish_probes
        release = asyncio.create_task(relay.client.post(RELEASE, json={"tags": ["weights"]}))
        await eventually(asked.is_set)
        await relay.client.get("/v1/models")
        assert len(relay.engine.seen) == 1
        finished.set()
        assert (await release).status_code == 200 and len(relay.engine.seen) == 2
