"""Real SGLang continues a turn that went bad. The bad first part is scripted, and the rest real."""

import json

import httpx

from sglang_watchdog.simulator.reply import ScriptedReply
from support.clients import block, dsml
from support.continuing import PATHS, Model, assembled, relay_before, request_for, stream_of
from support.raw_engine import LAST_CHUNK, STREAM_HEAD, chunk, reply
from support.real_engine import ENGINE_TEST, MODEL, real_engine

pytestmark = ENGINE_TEST

ASK = [{"role": "user", "content": "Name the days of the week."}]
CUT_OFF = block(dsml("read", path="a"))[:60]


def greedy(api):
    request = request_for(api, 16, model=MODEL, temperature=0)
    return request | {"input" if api == "responses" else "messages": ASK}


async def continued(client, api, words):
    """The client's turn, if the engine's first answer is `words` and then a call that is cut."""
    first = Model(ScriptedReply(words + CUT_OFF, finish_reason="length", piece=1))
    first._rest = lambda *_: first.turn

    def answer(seen):
        if not first.requests:
            return first.answer(seen)
        real = client.post(seen.line.split()[1].decode(), json=json.loads(seen.body))
        if real.raise_for_status().headers["content-type"] == "application/json":
            return [reply(real.content, b"Content-Type: application/json")]
        return [STREAM_HEAD, chunk(real.content), LAST_CHUNK]

    async with relay_before(first, repair=True) as relay:
        relay.engine.answer, relay.client.timeout = answer, 300
        turn, _ = assembled(api, await stream_of(relay, api, greedy(api)))
        assert relay.metric("repairs_total", action="continue", outcome="succeeded") == 1
        assert relay.metric("retry_cache_bypasses_total", bypass="contradicted") == 0
    return turn


async def test_the_continued_turn_is_the_one_that_the_engine_itself_gives(tmp_path):
    flags = "--tp", "1", "--sleep-on-idle", "--enable-cache-report"
    with (
        real_engine(*flags, log=tmp_path / "log") as engine,
        httpx.Client(base_url=engine.url, trust_env=False, timeout=300) as client,
    ):
        for api in "chat", "responses", "messages":
            own, _ = assembled(api, client.post(PATHS[api], json=greedy(api)).content)
            words = " ".join(own.content.split(" ")[:4])
            assert words != own.content
            assert await continued(client, api, words) == own
