"""Real SGLang loses requests and serves others: `pytest -m engine`."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import pytest

from support.clients import CHAT, http
from support.product import Product
from support.real_engine import ENGINE_TEST, MODEL, real_engine
from support.upgrading import Stream
from support.waiting import wait_for

pytestmark = ENGINE_TEST


@pytest.fixture(scope="module")
def engine():
    with real_engine("--tp", "1", "--sleep-on-idle", "--max-running-requests", "4") as started:
        yield started


def story(tokens, about="a fox", **more):
    messages = [{"role": "user", "content": f"{uuid.uuid4()} Tell a story about {about}"}]
    return {"model": MODEL, "messages": messages, "max_tokens": tokens, "ignore_eos": True} | more


def whole(product, request):
    answer = http.post(product.url + CHAT, json=request, timeout=900).raise_for_status()
    return answer.json()["usage"]["completion_tokens"]


@pytest.mark.parametrize("others", [0, 1])
def test_lost_requests_are_sent_again_or_continued_and_page(engine, others):
    with Product(engine.url, "--mode", "repair") as product, ThreadPoolExecutor() as pool:
        product.wait_state("healthy", 120)
        began, usage = time.monotonic(), {"stream_options": {"include_usage": True}}
        kinds = "lose-queued", "lose-late", "lose-late"
        streams = [Stream(product.url, story(16, rid=f"{k}{uuid.uuid4()}", **usage)) for k in kinds]
        unstreamed = pool.submit(whole, product, story(16, rid=f"lose-queued{uuid.uuid4()}"))
        while others and not unstreamed.done():
            assert Stream(product.url, story(24)).text() and time.monotonic() - began < 600
        assert unstreamed.result() == 16
        for stream in streams:
            assert stream.text() and '"completion_tokens":16' in stream.events[-2]
        print(
            f"\nWith {others} other clients, all four ended after {time.monotonic() - began:.0f}s"
        )
        assert product.metric("lost_requests_total") == 4
        assert [each["reason_code"] for each in wait_for(product.incidents)] == ["lost"]


def test_queued_and_quiet_requests_are_left_alone(engine):
    long_prompt = topics["specialnames"][:9000]
    requests = [story(200), story(8, long_prompt), story(120, n=2), story(8, long_prompt)]
    requests += [story(60) for _ in range(4)]
    with Product(engine.url) as product, ThreadPoolExecutor(len(requests)) as pool:
        product.wait_state("healthy", 120)
        began = time.monotonic()
        for together in requests, requests[:1], [story(8, long_prompt)]:
            assert all(pool.map(lambda request: whole(product, request), together))
        print(f"\nThey took {time.monotonic() - began:.0f}s")
        assert product.metric("lost_requests_total") == 0
        assert not [each for each in product.incidents() if each["kind"] != "leak_spike"]
