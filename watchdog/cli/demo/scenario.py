"""The steps of the demo. Every line that it prints reports what the watchdog really did."""

import asyncio
import itertools
import signal
import time
from functools import partial
from typing import Any

from rich.text import Text

from ...common.http import HttpError
from ...forensics.trials.workload import MAX_TOKENS, agent_requests
from ...wire import sse
from ..output import say, word
from .harness import DemoFailed, Harness, start_harness

_AGENTS = 20
_REQUESTS = [agent_requests("simulated", MAX_TOKENS, agent, _AGENTS) for agent in range(_AGENTS)]
_STREAMED = "A watchdog restarts a wedged engine, and its clients notice no more than a pause."
_CODE, _WRONG_CODE = "4172", "9035"
_TURNS = map(next, itertools.cycle(_REQUESTS))


async def play(*, once: bool) -> int:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    finished = False
    try:
        async with start_harness(usual_ports=not once) as harness:
            await harness.state("healthy")
            say(
                f"The watchdog runs in repair mode in front of a simulated SGLang: {harness.admin}/"
            )
            for step in (_healthy, _corruption, _leak_spike, _repair, _wedge):
                await step(harness)
            finished = True
            _heading("It caught all three faults, and no request or stream was lost.")
            if not once:
                await _keep_running(harness)
    except (DemoFailed, HttpError) as error:
        say(word("error"), f": the demo failed: {error}.")
        return 1
    except asyncio.CancelledError:
        return 0 if finished else 130
    return 0


def _heading(text: str) -> None:
    say("")
    say(Text(text, "bold"))


async def _turn(harness: Harness, *, repair: bool = True, **more: object) -> dict[str, Any]:
    request = next(_TURNS) | {"stream": False, **more}
    headers = {} if repair else {"X-Watchdog-Repair": "off"}
    reply = await harness.post(f"{harness.relay}/v1/chat/completions", request, headers)
    message: dict[str, Any] = reply.document["choices"][0]["message"]
    return message


async def _count_lost_turns(harness: Harness, rounds: int, *, repair: bool) -> int:
    lost = 0
    for _ in range(rounds):
        messages = await asyncio.gather(*(_turn(harness, repair=repair) for _ in range(_AGENTS)))
        lost += sum(not message.get("tool_calls") for message in messages)
        await asyncio.sleep(0.15)
    return lost


async def _healthy(harness: Harness) -> None:
    _heading("1. Healthy traffic")
    lost = await _count_lost_turns(harness, 4, repair=True)
    quality = (await harness.state("healthy"))["quality"]
    if lost or quality["bad"] or harness.pages:
        raise DemoFailed("healthy traffic raised an alarm")
    say(
        f"   {_AGENTS} agents took {4 * _AGENTS} turns. Each got its tool call, and nobody was "
        "paged."
    )


async def _ask_for_code(harness: Harness, number: int) -> tuple[str, str]:
    """The second turn of a conversation, which reads the cache. Returns its id and its answer."""
    messages = [
        {"role": "system", "content": f"The code of locker {number} is {_CODE}."},
        {"role": "user", "content": f"Have you got locker {number} on file?"},
        {"role": "assistant", "content": "Yes."},
        {"role": "user", "content": "What is its code?"},
    ]
    url, said = f"{harness.relay}/v1/chat/completions", "The code is {}.".format
    await harness.post(url, {"messages": messages[:2], "simulate": {"content": "Yes."}}, {})
    answers = {"content": said(_CODE), "if_stale": said(_WRONG_CODE)}
    reply = (await harness.post(url, {"messages": messages, "simulate": answers}, {})).document
    return reply["id"], reply["choices"][0]["message"]["content"]


async def _corruption(harness: Harness) -> None:
    _heading("2. The corrupt cache: a fluent, wrong answer")
    await harness.set_faults(stale_share=0.15)
    for number in range(200):
        response_id, answer = await _ask_for_code(harness, number)
        if _CODE not in answer:
            found = await harness.until("an audit failed", partial(harness.audit, response_id))
            if found["engine_at_fault"]:
                break
    else:
        raise DemoFailed("no wrong answer was caught")
    say(f"   15% of cache hits now read wrong data. The prompt says that the code is {_CODE}.")
    say(f"   The engine says:  {answer}")
    say("   ", Text("AUDIT", "bold red"), f" {found['sentence']} {found['evidence']}")
    page = await harness.page("corruption", "firing")
    say("   ", Text("PAGE", "bold red"), f" {page['summary']}")
    await harness.set_faults(stale_share=0)
    await harness.post(f"{harness.admin}/api/remedy", {"remedy": "flush_cache"}, {})
    sound = asyncio.create_task(_keep_asking(harness))
    try:
        page = await harness.page("corruption", "resolved")
    finally:
        sound.cancel()
    say(
        "   With the fault gone and the cache flushed: ",
        Text("RESOLVED", "bold green"),
        f" {page['summary']}",
    )


async def _keep_asking(harness: Harness) -> None:
    """If only real turns went wrong, only real turns can show that the fault has gone."""
    for number in itertools.count(1000):
        await _ask_for_code(harness, number)
        await _turn(harness)
        await asyncio.sleep(0.05)


async def _leak_spike(harness: Harness) -> None:
    _heading("3. The leak: tool calls come back as text, with HTTP 200")
    await harness.set_faults(bad_share=0.15, mix={"leak": 2, "decay": 1})
    lost = await _count_lost_turns(harness, 8, repair=False)
    say(f"   With repair switched off by a header, the agents lost {lost} of {8 * _AGENTS} turns.")
    page = await harness.page("leak_spike", "firing")
    say("   ", Text("PAGE", "bold red"), f" {page['summary']}")


async def _repair(harness: Harness) -> None:
    _heading("4. Repair: the agent keeps its turn")
    leaked = await _turn(harness, repair=False, simulate="leak")
    say(f"   The engine says:  {leaked['content'][:96]}…")
    calls = (await _turn(harness, simulate="leak")).get("tool_calls")
    lost = await _count_lost_turns(harness, 8, repair=True)
    if not calls or lost:
        raise DemoFailed("a leaked call was not repaired")
    function = calls[0]["function"]
    say(f"   Repaired, a turn like it is a real call:  {function['name']}({function['arguments']})")
    say(f"   With repair on, the agents lost {lost} of {8 * _AGENTS} turns.")
    await harness.set_faults(bad_share=0)


async def _listen(harness: Harness, heard: list[tuple[str, str]]) -> None:
    """Ask for a slow stream, and add the id and the text of each event to `heard`."""
    request = {
        "messages": [{"role": "user", "content": "What does a watchdog do?"}],
        "stream": True,
        "simulate": {"content": _STREAMED, "delay": 0.08},
    }
    url = f"{harness.relay}/v1/chat/completions"
    async with harness.client.stream("POST", url, request, timeout=60) as response:
        async for line in response.content:
            match sse.json_object(line):
                case {"id": str(id_), "choices": [{"delta": {"content": str(text)}}]}:
                    heard.append((id_, text))


async def _wedge(harness: Harness) -> None:
    _heading("5. The wedge: no token comes, and /health stays green")
    old = (await harness.get(f"{harness.engine}/simulator/state")).document["pid"]
    heard: list[tuple[str, str]] = []
    stream = asyncio.create_task(_listen(harness, heard))
    await harness.until("the stream never began", lambda: asyncio.sleep(0, heard[3:]))
    await harness.set_faults(wedge="engine")
    began = time.monotonic()
    waiting = asyncio.gather(*(_turn(harness) for _ in range(_AGENTS)), return_exceptions=True)
    await harness.state("wedged")
    took, health = time.monotonic() - began, await harness.get(f"{harness.engine}/health")
    before = "".join(text for _, text in heard)
    say(f"   A stream stops in the middle:  {before}")
    say(
        f"   The engine's /health says {health.status}. After {took:.1f} s the watchdog says ",
        word("wedged"),
        ".",
    )
    page = await harness.page("wedge", "firing")
    say("   ", Text("PAGE", "bold red"), f" {page['summary']} {page['action']}")

    _heading("6. Restart and recovery")
    page = await harness.page("wedge", "resolved")
    answered = sum(isinstance(message, dict) for message in await waiting)
    new = (await harness.get(f"{harness.engine}/simulator/state")).document["pid"]
    if new == old or answered < _AGENTS:
        raise DemoFailed("the engine was not replaced, or a waiting request was lost")
    say(
        f"   Process {old} was killed and {new} serves. All {answered} waiting requests were "
        "answered."
    )
    await stream
    whole = "".join(text for _, text in heard)
    if whole != _STREAMED or whole == before or len({id_ for id_, _ in heard}) != 1:
        raise DemoFailed("the stream did not outlive the restart")
    say(f"   The stream goes on, under the same id:  {before}", Text(whole[len(before) :], "green"))
    say("   ", Text("RESOLVED", "bold green"), f" {page['summary']}")


async def _keep_running(harness: Harness) -> None:
    spike = await harness.page("leak_spike", "firing")
    say(f"Status page:  {harness.admin}/")
    say(f"Bug report:   sglang-watchdog report {spike['id']} --state-dir {harness.state_dir}")
    say("Light traffic goes on until Ctrl-C.")
    while True:
        await _count_lost_turns(harness, 1, repair=True)
        await asyncio.sleep(2)
