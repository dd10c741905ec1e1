"""An upgrade from a wheel, in front of real SGLang."""

import threading
import time

import pytest

from support.real_engine import ENGINE_TEST, MODEL, START_LIMIT, reserved_engine
from support.upgrading import Installation, Stream, Upgradable, arriving
from support.waiting import wait_for

pytestmark = ENGINE_TEST

ASK = {"model": MODEL, "messages": [{"role": "user", "content": "Tell a long story."}]}
TOKENS = 48
LONG = ASK | {"max_tokens": TOKENS, "ignore_eos": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path)


def test_an_upgrade_from_a_wheel_loses_nothing_and_keeps_the_engine(installation):
    old, new = installation.build("1.0"), installation.build("1.1")
    installation.install(old)
    with reserved_engine("--tp", "1", "--sleep-on-idle") as engine:
        product = Upgradable(engine.url, command=engine.command)
        product.command[:3] = [installation.program]
        with product:
            product.wait_state("healthy", START_LIMIT)
            wait_for(engine.is_ready, START_LIMIT, "SGLang's warm-up")
            scheduler = engine.process("scheduler")
            server = scheduler.parent()
            installation.install(new)
            assert product.get("/api/status")["version"] == "1.0"
            streams, upgraded = [], threading.Event()

            def keep_a_stream_open():
                while not upgraded.is_set():
                    streams.append(stream := Stream(product.url, LONG))
                    stream.join()

            with arriving(product.url, ASK | {"max_tokens": 2}, 0.2) as outcomes:
                try:
                    for _ in range(4):
                        threading.Thread(target=keep_a_stream_open, daemon=True).start()
                    wait_for(lambda: outcomes and len(streams) >= 4 and streams[3].begun(), 120)
                    began = time.monotonic()
                    answer = product.upgrade()
                finally:
                    upgraded.set()
                took, before = time.monotonic() - began, len(outcomes)
                for stream in streams:
                    stream.text()
                    assert f'"completion_tokens":{TOKENS}' in stream.events[-2]
                product.wait_until_old_has_ended(60)
                logged = len(product.log())
                wait_for(lambda: "POST /v1/chat/completions" in product.log()[logged:], 60)
            print(f"{took:.1f}s, {len(streams)} streams, {len(outcomes)} requests, {answer}")
            assert answer["open_requests"] > 2, "no stream was open at the handover"
            assert set(outcomes) == {200} and len(outcomes) > before
            assert (answer["old"]["version"], answer["new"]["version"]) == ("1.0", "1.1")
            assert engine.process("scheduler") == scheduler and scheduler.parent() == server
            assert product.status()["ready"] and product.incidents() == []
            assert product.metric("restarts_total") == 0
        wait_for(lambda: not engine.processes(), 30, "the engine to end with the new watchdog")
