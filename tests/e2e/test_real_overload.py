"""Real SGLang under too much load is neither wedged nor degraded: `pytest -m engine`."""

import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import pytest

from support.clients import CHAT, http
from support.product import Product
from support.real_engine import ENGINE_TEST, MODEL, real_engine

pytestmark = ENGINE_TEST
SECONDS = 600
TEXT = topics["specialnames"][:5000]


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_ten_minutes_of_long_prompts_are_no_wedge(ranks):
    with (
        real_engine("--tp", ranks) as engine,
        Product(engine.url) as product,
        ThreadPoolExecutor(12) as pool,
    ):
        product.wait_state("healthy", 120)
        # Light traffic first, so that the engine has a record to be held to.
        light = {"model": MODEL, "messages": [{"role": "user", "content": "Tell a story."}]}
        for _ in range(3):
            body = light | {"max_tokens": 48, "stream": True, "ignore_eos": True}
            http.post(product.url + CHAT, json=body, timeout=900).raise_for_status()
        slowest = 0
        deadline, seen, oldest = time.monotonic() + SECONDS, Counter(), 0

        def keep_asking(stream):
            answered = 0
            while time.monotonic() < deadline:
                messages = [{"role": "user", "content": f"{uuid.uuid4()} Summarise: {TEXT}"}]
                request = {"model": MODEL, "messages": messages, "max_tokens": 24, "stream": stream}
                http.post(product.url + CHAT, json=request, timeout=900).raise_for_status()
                answered += 1
            return answered

        clients = [pool.submit(keep_asking, number % 2 == 0) for number in range(12)]
        while time.monotonic() < deadline:
            status = product.status()
            seen[f"{status['state']} {status['reason_code']}"] += 1
            oldest = max(oldest, status["evidence"]["ranks"][0]["heartbeat_age"])
            slowest = max(slowest, product.metric("slowdown_ratio"))
            time.sleep(0.5)
        print(
            f"\n{sum(c.result() for c in clients)} answers; heartbeat up to {oldest} s old; {seen}"
        )
        print(f"The slowdown was at most {slowest:.1f}.")
        assert product.metric("wedges_total") == product.metric("lost_requests_total") == 0
        assert not [each for each in product.incidents() if each["kind"] != "leak_spike"]
