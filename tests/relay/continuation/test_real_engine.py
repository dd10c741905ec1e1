"""Translated requests and continued streams, against real SGLang."""

import asyncio
import contextlib
import json
import re

import httpx
import pytest

from sglang_watchdog.inspection.judge.observer import Judge
from sglang_watchdog.inspection.settings import InspectionSettings
from sglang_watchdog.relay.backends.backend import Backend
from sglang_watchdog.relay.continuation.cut import Cut, examine
from sglang_watchdog.relay.continuation.delivered import Delivered, PartialTurn
from sglang_watchdog.relay.continuation.obstacles import CannotContinue, Obstacle
from sglang_watchdog.relay.continuation.planning import plan
from sglang_watchdog.wire.decoding import encode
from sglang_watchdog.wire.routes import ApiFormat
from support.clients import READ
from support.continuing import PATHS, Model, assembled, outcomes, relay_before, request_for
from support.real_engine import ENGINE_TEST, MODEL, real_engine

pytestmark = ENGINE_TEST

SCHEMA = READ["function"]["parameters"]
ARGUMENTS = {"path": "東京.txt"}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def texts(*parts, kind="text"):
    return [{"type": kind, "text": part} for part in parts]


ASK = said("user", "Name the days of the week.")
USE = {"type": "tool_use", "id": "c1", "name": "read", "input": ARGUMENTS}
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": texts("One.", "Two.")}
CALL = {"type": "function_call", "call_id": "c1", "name": "read", "arguments": '{"path": "a"}'}
OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "One."}
THOUGHT = {"type": "reasoning", "id": "r", "summary": texts("Hm.", kind="summary_text")}
FUNCTIONS = [{"type": "function", **READ["function"]}]
ROUNDS = [ASK, said("assistant", "Monday."), said("user", "Go on.")]
REQUESTS = {
    "messages": [
        {"system": "Be brief.", "messages": ROUNDS},
        {"system": texts("Be brief.", "Be kind."), "messages": [said("user", texts("A", "B"))]},
        {
            "tools": [{"name": "read", "input_schema": SCHEMA}],
            "messages": [
                ASK,
                said("assistant", [{"type": "thinking", "thinking": "Hm."}, *texts("So."), USE]),
                said("user", [RESULT, *texts("Go on.")]),
            ],
        },
    ],
    "responses": [
        {"instructions": "Be brief.", "input": "Hello"},
        {"instructions": "Be brief.", "input": [said("developer", "Be kind."), *ROUNDS]},
        {"input": [*ROUNDS, said("developer", texts("A", "B", kind="input_text")), ASK]},
        {"tools": FUNCTIONS, "input": [ASK, THOUGHT, said("assistant", "So."), CALL, OUTPUT]},
        {
            "tools": FUNCTIONS,
            "input": [ASK, said("assistant", "So.", phase="commentary"), CALL, OUTPUT, ASK],
        },
    ],
}


async def prompt_tokens(client, api, fields):
    """The count on the native route, and that of the request which would continue its stream."""

    async def ask(api, request):
        response = await client.post(PATHS[api], json=json.loads(encode(request)))
        assert response.status_code == 200, response.text
        return response.json()

    limit = {"max_tokens": 1} if api == "messages" else {"max_output_tokens": 3}
    request = {"model": MODEL} | limit | fields
    usage = (await ask(api, request))["usage"]
    judge, body = Judge(InspectionSettings()), json.dumps(request).encode()
    cut = examine(ApiFormat(api), body, Delivered(ApiFormat(api)), judge)
    whole = {"stream": False, "stream_options": None, "max_tokens": 1}
    translated = await ask("chat", json.loads((await plan(cut, ask)).body) | whole)
    native = usage["input_tokens"] + (usage.get("cache_read_input_tokens") or 0)
    return native, translated["usage"]["prompt_tokens"]


@contextlib.asynccontextmanager
async def cutting_proxy(port, cuts):
    """Passes bytes on. For each number in `cuts`, it cuts a stream inside that event."""

    async def pump(reader, writer):
        seen = b""
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                seen += data
                starts = [found.end() for found in re.finditer(rb"\ndata: \{", seen)]
                if cuts and len(starts) >= cuts[0]:
                    unsent = len(seen) - starts[cuts.pop(0) - 1]
                    writer.write(data[: len(data) - unsent])
                    return
                writer.write(data)

    async def serve(reader, writer):
        from_engine, to_engine = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pump(reader, to_engine), pump(from_engine, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def greedy(api):
    request = request_for(api, 14, model=MODEL)
    request.get("sampling_params", request)["temperature"] = 0
    prompts = {"messages": [ASK], "input": [ASK]}
    prompts |= dict.fromkeys(("prompt", "text"), "The days of the week are Monday,")
    return request | {name: prompt for name, prompt in prompts.items() if name in request}


async def uncut_and_cut(engine, api):
    cuts, relay = [], relay_before(Model(None), repair=True)
    async with cutting_proxy(engine.port, cuts) as url:
        relay.context.backend = Backend("e", url, relay.context.settings, relay.context.metrics)
        async with relay:
            relay.client.timeout = 300
            uncut = await relay.post(greedy(api), PATHS[api])
            cuts += [7, 4]
            cut = await relay.post(greedy(api), PATHS[api])
            assert not cuts and outcomes(relay) == {"continued": 1}, cut.text
    return assembled(api, uncut.content), assembled(api, cut.content)


async def by_template_and_by_ids(engine):
    """The rest of a turn as the template renders it, and where that is refused, as for V4."""
    request = greedy("chat") | {"tools": [READ], "stream": False, "stream_options": None}
    turn = PartialTurn("", "The days are Monday,", {})
    cut, rests = Cut(ApiFormat.CHAT, json.dumps(request).encode(), turn, ApiFormat.CHAT), []
    async with httpx.AsyncClient(base_url=engine.url, trust_env=False, timeout=300) as client:

        async def ask(api, question):
            if rests and question.get("tools") and question.get("continue_final_message"):
                raise CannotContinue(Obstacle.REFUSED)
            return (await client.post(PATHS[api], json=json.loads(encode(question)))).json()

        for by_ids in False, True:
            body = json.loads((await plan(cut, ask)).body)
            assert ("input_ids" in body) == by_ids
            answer = (await client.post(PATHS["chat"], json=body)).json()
            rests.append((answer["choices"][0]["message"], answer["usage"]["prompt_tokens"]))
    return rests


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    log = tmp_path_factory.mktemp("engine") / "log"
    with real_engine("--tp", "1", "--sleep-on-idle", log=log) as started:
        yield started


async def test_translations_and_continuations_give_what_the_engine_itself_gives(engine):
    results = {}
    async with httpx.AsyncClient(base_url=engine.url, trust_env=False, timeout=300) as client:
        for api, requests in REQUESTS.items():
            for index, fields in enumerate(requests):
                results[f"{api} {index}"] = await prompt_tokens(client, api, fields)
                print(api, index, results[f"{api} {index}"])
    for api in PATHS:
        results[api] = await uncut_and_cut(engine, api)
        print(api, results[api])
    results["ids"] = await by_template_and_by_ids(engine)
    print(results["ids"])
    assert not {name: pair for name, pair in results.items() if pair[0] != pair[1]}
