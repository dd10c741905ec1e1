"""From what a client knows of a bad response to its capture, and from a client to its row."""

import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from sglang_watchdog.store.reader import Store
from support.clients import CHAT, HELLO, WITH_TOOLS, http
from support.product import Product
from support.simulator import Simulator
from support.waiting import wait_for

pytestmark = pytest.mark.slow

LOOP = {
    "content": "A sound start. " + "Let me check. " * 400,
    "piece": 200,
    "finish_reason": "length",
}
REQUESTS = {
    CHAT: HELLO,
    "/v1/completions": {"model": "simulated", "prompt": "Hello"},
    "/generate": {"text": "Hello"},
    "/v1/responses": {"model": "simulated", "input": "Hello"},
    "/v1/messages": HELLO | {"max_tokens": 16000},
}
streamed_and_whole = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.fixture(scope="module")
def product(shared_engine):
    config = {"repair": {"retry_floor": 1000}, "captures": {"client_header": "X-Tenant"}}
    with Product(shared_engine.url, "--mode", "repair", config=config) as running:
        yield running


def id_in(response):
    return re.search(r'"id": ?"([^"]+)"', response.raise_for_status().text)[1]


def capture_for(product, reference):
    def found():
        with Store.open(product.state_dir) as store:
            return [store.capture(each.id) for each in store.captures_for(reference)]

    [capture] = wait_for(found, 10, f"the capture of {reference}")
    return capture


@streamed_and_whole
@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("repair", ["off", "on"])
def test_each_id_finds_the_capture(product, engine, path, stream, repair):
    engine.script(LOOP, repeat=True)
    trace, request_id = uuid.uuid4().hex, f"Req <{uuid.uuid4()}>"
    headers = {"X-Request-Id": request_id, "traceparent": f"00-{trace}-{'1' * 16}-01"}
    body = REQUESTS[path] | {"stream": stream}
    seen = id_in(
        http.post(product.url + path, json=body, headers=headers | {"X-Watchdog-Repair": repair})
    )
    capture = capture_for(product, seen)
    assert capture.references.response_ids[0] == seen
    for reference in (request_id, trace.upper(), headers["traceparent"]):
        assert capture_for(product, reference).id == capture.id


def test_after_a_retry_both_the_clients_id_and_the_engines_lead_to_the_report(product, engine):
    engine.script("broken_call", {"content": "Done."})
    seen = id_in(http.post(product.url + CHAT, json=WITH_TOOLS | {"rid": "first-try"}))
    capture = capture_for(product, seen)
    assert capture.references.response_ids == [seen, "first-try"]
    report = json.loads(product.cli("report", "first-try", "--json").stdout)
    assert report["id"] == capture.id and f"| Response id | `{seen}`" in report["markdown"]
    assert "judged bad" in product.cli("report", "never-seen").stderr


def test_a_continued_stream_is_found_by_the_id_that_it_began_with():
    config = {"relay": {"continue_streams": True, "hold_requests": True}}
    with Simulator() as engine, Product(engine.url, config=config) as product:
        product.wait_state("healthy")
        engine.script(LOOP | {"piece": 5, "delay": 0.5})
        with ThreadPoolExecutor() as pool:
            turn = pool.submit(http.post, product.url + CHAT, json=HELLO | {"stream": True})
            wait_for(lambda: any(entry["pieces"] > 1 for entry in engine.requests()))
            engine.stop()
            product.wait_state("down")
            engine.start().script(LOOP)
            seen = id_in(turn.result())
        assert product.metric("stream_continuations_total", outcome="continued") == 1
        first, second = capture_for(product, seen).references.response_ids
        assert first == seen != second


def test_clients_are_split_by_a_hash_that_outlasts_a_restart_and_are_never_named(engine):
    def send(product, count):
        for number in range(count):
            bad = HELLO | {"user": "ignored", "simulate": LOOP}
            bad["messages"] = [{"role": "user", "content": f"Task {uuid.uuid4()} {number}"}]
            http.post(product.url + CHAT, json=bad, headers={"x-tenant": "alice-corp"})
            http.post(product.url + CHAT, json=HELLO | {"user": "bob-corp"})
            messages = REQUESTS["/v1/messages"] | {"metadata": {"user_id": "bob-corp"}}
            http.post(product.url + "/v1/messages", json=messages)

    def split():
        done = product.cli("compare", "--by", "client", "--client", "alice-corp", "--json")
        found = json.loads(done.stdout)
        return found if found["overall"]["total"] == 36 else None

    with Product(engine.url, config={"captures": {"client_header": "X-Tenant"}}) as product:
        send(product, 6)
        product.wait_metric("responses_total", 18)
        product.stop()
        send(product.start(), 6)
        found = wait_for(split)
        label, groups = found["client"]["label"], found["splits"][0]["groups"]
        assert sorted((group["bad"], group["total"]) for group in groups) == [(0, 24), (12, 12)]
        assert found["sentence"].startswith(f"Worse with client {label}: 100%")
        said = product.cli("compare", "--by", "client", "--client", "alice-corp").stdout
        assert f"alice-corp is client {label}, with a bad rate of 100% (12 of 12)." in said
        shown = product.request("GET", "/metrics").text + product.log()
        assert label not in shown and "-corp" not in shown
        files = [path for path in product.state_dir.rglob("*") if path.is_file()]
        assert not any(b"-corp" in path.read_bytes() for path in files)
