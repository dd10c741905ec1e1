"""A real prefill/decode pair with two ranks each, behind its router: `pytest -m engine`."""

import contextlib
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest

from support.greedy_traffic import STORIES, GreedyTraffic
from support.real_engine import ENGINE_TEST, MODEL, START_LIMIT, real_pair
from support.receiver import Receiver
from support.waiting import wait_for
from support.watched_pair import watching

pytestmark = ENGINE_TEST
STARVED_FOR, BUSY_LOOPS = 600, 12
MESSAGES = [{"role": "user", "content": "Name a fruit."}]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with real_pair(tmp_path_factory.mktemp("pair"), "--tp", "2", router=False) as parts:
        yield parts


@pytest.fixture
def watched(pair):
    with watching(pair) as parts:
        yield parts


@contextlib.contextmanager
def streaming(client):
    """A long stream that has given its first tokens."""
    with client.chat.completions.create(
        model=MODEL,
        messages=MESSAGES,
        max_tokens=2000,
        stream=True,
        extra_body={"ignore_eos": True},
    ) as stream:
        tokens = (chunk for chunk in stream if chunk.choices and chunk.choices[0].delta.content)
        next(tokens), next(tokens)
        yield


def test_an_idle_pair_that_is_starved_of_cpu_is_never_wedged(watched):
    product, pager, _ = watched
    loops = [subprocess.Popen([sys.executable, "-c", "while 1: pass"]) for _ in range(BUSY_LOOPS)]
    deadline, seen = time.monotonic() + STARVED_FOR, Counter()
    try:
        while time.monotonic() < deadline:
            for engine in product.get("/api/status")["engines"]:
                seen[f"{engine['name']} {engine['state']} {engine['reason_code']}"] += 1
            time.sleep(1)
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()
    print(f"\n{seen}; {product.log().count('reason_code')} state lines")
    assert product.metric("wedges_total") == 0 and pager.pages() == []


@pytest.mark.parametrize(("fault", "kind"), [("decode", "wedge"), ("prefill", "down")])
def test_a_fault_pages_once_and_costs_no_request_and_no_stream(pair, fault, kind):
    hooks = {"prefill": Receiver(), "decode": Receiver(), "router": Receiver()}
    with (
        hooks["prefill"],
        hooks["decode"],
        hooks["router"],
        watching(pair, hooks) as (product, pager, client),
        GreedyTraffic(client) as traffic,
    ):
        traffic.open_streams()
        traffic.ask()
        began = time.monotonic()
        if kind == "wedge":
            pair[fault].process("scheduler_TP1").send_signal(signal.SIGUSR2)
        else:
            pair[fault].kill()
        traffic.ask()
        wait_for(lambda: not product.status(fault)["ready"], 120, "the fault to be found")
        found_at = time.monotonic()
        traffic.ask()
        for name, server in pair.items():
            wait_for(hooks[name].bodies, 120, f"the restart of {name}")
            server.kill()
            server.start()
        traffic.ask()
        for server in pair.values():
            server.wait_ready()
        wait_for(lambda: all(product.status(name)["ready"] for name in pair), START_LIMIT)
        loaded_at = time.monotonic()
        traffic.ask()
        wait_for(lambda: product.request("GET", "/readyz").is_success, START_LIMIT, "the router")
        print(
            f"\nFound after {found_at - began:.1f} s, loaded after {loaded_at - began:.1f} s, "
            f"released after {time.monotonic() - began:.1f} s."
        )
        traffic.assert_nothing_lost()
        continued = product.metric("stream_continuations_total", outcome="continued")
        print(f"{continued:.0f} streams were continued.")
        # A decode server can finish its streams without the prefill server.
        assert continued >= len(STORIES) or fault == "prefill"
        pager.wait_for_page(kind, "resolved")
        paged = [(page["engine"], page["kind"]) for page in pager.pages(status="firing")]
        assert paged == [(fault, kind)]
        assert [len(hook.bodies()) for hook in hooks.values()] == [1, 1, 0]


def test_a_desync_of_the_decode_server_is_proven(pair, watched):
    """It leaves the decode server wedged, so it comes last."""
    product, pager, client = watched
    with streaming(client):
        pair["decode"].process("scheduler_TP1").send_signal(signal.SIGUSR2)
        began = time.monotonic()
        status = product.wait_state("wedged", name="decode")
        print(f"\nafter {time.monotonic() - began:.1f} s: {status['reason']}")
    assert (status["reason_code"], status["proven"]) == ("ranks_out_of_step", True)
    assert "TP0 waits in all_reduce" in status["reason"]
    assert "TP1 waits in broadcast" in status["reason"]
    assert "decode" in pager.wait_for_page("wedge")["summary"]
    assert product.status("prefill")["state"] in ("healthy", "busy")
