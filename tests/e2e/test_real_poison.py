"""A request that takes real SGLang down with it: `pytest -m engine`.

No known prompt does that to this engine, so a rank is killed whenever the engine logs this one.
"""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.clients import openai_client
from support.product import Product
from support.real_engine import ENGINE_TEST, MODEL, START_LIMIT, reserved_engine
from support.receiver import Receiver
from support.waiting import wait_for

pytestmark = ENGINE_TEST
POISON = "xylophone-4711"


def test_it_is_found_in_two_failures_and_its_prompt_is_stored_nowhere():
    kills, done = [], threading.Event()
    config = {"recovery": {"min_interval": 0}, "relay": {"hold_for": "20m"}}
    with (
        reserved_engine("--log-requests", "--log-requests-level", "2") as engine,
        Receiver() as pager,
        Product(
            None, "--mode", "repair", "--webhook", pager.url, config=config, command=engine.command
        ) as product,
        ThreadPoolExecutor() as pool,
    ):

        def kill_for_each_arrival():
            while not done.wait(0.02):
                lines = product.log().splitlines()
                if sum(POISON in line and "Receive" in line for line in lines) > len(kills):
                    kills.append(engine.process("scheduler_TP0"))
                    kills[-1].send_signal(signal.SIGKILL)

        def ask(text, tokens, stream):
            client = openai_client(product.url, timeout=3 * START_LIMIT).with_options(max_retries=2)
            answer = client.chat.completions.create(
                model=MODEL,
                messages=[{"role": "user", "content": text}],
                max_tokens=tokens,
                stream=stream,
                extra_body={"min_tokens": tokens},
            )
            chunks = list(answer) if stream else [answer]
            return [c.choices[0].finish_reason for c in chunks if c.choices][-1]

        product.wait_state("healthy", START_LIMIT)
        killer = pool.submit(kill_for_each_arrival)
        try:
            others = [pool.submit(ask, f"Tell story {n}.", 60, n > 0) for n in range(4)]
            product.wait_metric("time_to_first_token_seconds_count", 3, 120)
            with pytest.raises(openai.APIError, match="failed twice"):
                ask(f"Say {POISON}.", 60, False)
            assert [other.result() for other in others] == ["length"] * 4
            with pytest.raises(openai.UnprocessableEntityError):
                ask(f"Say {POISON}.", 60, True)
        finally:
            done.set()
        killer.result()
        assert len(kills) == 2
        page = wait_for(lambda: [p for p in pager.pages() if "culprit" in p["figures"]])[0]
        print(f"\n{page['summary']}")
        stored = (path.read_bytes() for path in product.state_dir.rglob("*") if path.is_file())
        assert not any(POISON.encode() in data for data in stored)
