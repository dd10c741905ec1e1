"""One request that crashes or wedges the engine, among others that do not."""

import contextlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import openai
import pytest

from support import poisoned_engine
from support.clients import CHAT, HELLO, ask_chat, http, openai_client
from support.poisoned_engine import poison
from support.product import Product
from support.receiver import Receiver
from support.simulator import Simulator
from support.waiting import wait_for

pytestmark = pytest.mark.slow
TEXT = "These words come slowly, so that the engine fails while they are being written. "
QUICK = {
    "health": {"wedged_after": "2s", "suspect_after": "1s"},
    "recovery": {"restart_after": "3s", "min_interval": "0s"},
}


def saying(text, **fields):
    return HELLO | {"messages": [{"role": "user", "content": text}]} | fields


def innocent(number):
    return saying(f"Question {number}", simulate={"content": TEXT, "piece": 2, "delay": 0.05})


@pytest.fixture
def poisonable(tmp_path, monkeypatch):
    """Makes simulators that a prompt can kill. `failures()` counts how often one has."""
    path = tmp_path / "failures"
    path.touch()
    monkeypatch.setenv("FAILURES", str(path))

    def make():
        engine = Simulator()
        engine.command[:3] = [sys.executable, poisoned_engine.__file__]
        return engine

    make.failures = lambda: len(path.read_text().split())
    return make


@contextlib.contextmanager
def guarded(engine, *flags, **config):
    with Product(None, *flags, config=QUICK | config, command=engine.command) as product:
        product.wait_state("healthy")
        with ThreadPoolExecutor(16) as pool:
            yield product, pool


def ask_and_retry(url, request, **headers):
    """As the SDKs do by default: twice more after a 5xx or a lost connection."""
    create = openai_client(url).with_options(max_retries=2).chat.completions.create
    answer = create(
        model="simulated",
        messages=request["messages"],
        stream=request.get("stream", False),
        extra_body=request,
        extra_headers=headers,
    )
    return list(answer) if request.get("stream") else answer


@pytest.mark.parametrize(
    ("effect", "after", "streams", "mode"),
    [
        ("crash", 0, False, "observe"),
        ("crash", 0.6, True, "repair"),
        ("wedge", 0, True, "repair"),
        ("wedge", 0.6, False, "observe"),
    ],
)
def test_the_culprit_is_found_in_two_failures_and_the_others_are_served(
    poisonable, effect, after, streams, mode
):
    engine = poisonable()
    request = innocent(0) | saying(poison(effect, after), stream=streams)
    with Receiver() as pager, guarded(engine, "--mode", mode, "--webhook", pager.url) as running:
        product, pool = running
        others = [pool.submit(ask_chat, product.url, innocent(n), streams) for n in range(5)]
        wait_for(lambda: len(engine.requests()) == len(others))
        time.sleep(0.5)
        with pytest.raises(openai.APIError, match="failed twice") as refusal:
            ask_and_retry(product.url, request, **{"X-Request-Id": "order-1234"})
        assert [turn.result().content for turn in others] == [TEXT] * len(others)

        # Another client writes the same request in another way.
        again = json.dumps(dict(reversed(request.items())) | {"user": "other"}, indent=2)
        answer = http.post(product.url + CHAT, content=again)
        assert (answer.status_code, answer.json()["error"]["code"]) == (422, "quarantined")
        assert ask_chat(product.url, HELLO, False).content
        assert poisonable.failures() == 2
        assert product.metric("refused_requests_total", reason="quarantined") == 2

        fingerprint = refusal.value.body["message"].rstrip(".").split()[-1]
        page = wait_for(lambda: [p for p in pager.pages() if fingerprint in json.dumps(p)])[0]
        report = product.cli("report", page["id"]).stdout
        for told in json.dumps(page), report:
            assert fingerprint in told and "order-1234" in told and "poison:" not in told

        product.stop()
        product.start().wait_state("healthy")
        assert http.post(product.url + CHAT, json=request).status_code == 422


def test_a_culprit_that_its_client_retries_is_found_too(poisonable):
    """Its stream has begun and is not continued, so the relay itself cannot send it again."""
    engine = poisonable()
    request = innocent(0) | saying(poison("crash", 0.5), stream=True)
    with guarded(engine, relay={"continue_streams": False}) as (product, _):
        for _attempt in range(2):
            with pytest.raises(openai.APIError):
                ask_and_retry(product.url, request)
        wait_for(lambda: product.metric("restarts_total", outcome="recovered") == 2)
        with pytest.raises(openai.UnprocessableEntityError):
            ask_and_retry(product.url, request)
        assert poisonable.failures() == 2


def test_a_culprit_does_not_come_back_from_the_fallback_that_it_has_killed(poisonable):
    engine = poisonable()
    with poisonable() as other, guarded(engine, "--fallback", other.url) as (product, pool):
        wait_for(lambda: product.status()["relay"]["fallback"]["problem"] is None)
        others = [pool.submit(ask_chat, product.url, innocent(n), False) for n in range(3)]
        wait_for(lambda: len(engine.requests()) == len(others))
        time.sleep(0.5)
        with pytest.raises(openai.UnprocessableEntityError):
            ask_and_retry(product.url, saying(poison("crash")))
        assert [turn.result().content for turn in others] == [TEXT] * len(others)
        assert poisonable.failures() == 2


def test_restarts_that_were_asked_for_blame_no_request(poisonable):
    engine = poisonable()
    with guarded(engine, recovery={"drain_timeout": "0s"}) as (product, pool):
        turn = pool.submit(ask_chat, product.url, innocent(1), False)
        for restarts in 1, 2:
            wait_for(lambda: engine.state() and engine.requests())
            assert product.cli("restart").returncode == 0
            product.wait_metric("restarts_total", restarts, outcome="recovered")
        assert turn.result().content == TEXT
        assert product.metric("resent_requests_total") == 2


@pytest.mark.parametrize(
    ("path", "fields", "retry_is_held"),
    [("/v1/embeddings", {}, True), (CHAT, {"bootstrap_room": 5}, False)],
    ids=str,
)
def test_a_culprit_that_the_relay_may_not_send_again_is_found_too(
    poisonable, path, fields, retry_is_held
):
    engine = poisonable()
    with guarded(engine) as (product, pool):
        others = [pool.submit(ask_chat, product.url, innocent(n), False) for n in range(3)]
        wait_for(lambda: len(engine.requests()) == len(others))
        time.sleep(0.5)
        request = saying(poison("crash"), **fields)
        assert http.post(product.url + path, json=request).is_server_error
        if not retry_is_held:
            # It would race the others to the new engine, and beside one it costs a third failure.
            wait(others, timeout=60)
        wait_for(lambda: http.post(product.url + path, json=request).status_code == 422, 60)
        assert [turn.result().content for turn in others] == [TEXT] * len(others)
        assert poisonable.failures() == 2


def test_a_restart_whose_culprit_is_found_does_not_spend_the_budget(poisonable):
    engine = poisonable()
    with guarded(engine, recovery=QUICK["recovery"] | {"max_restarts": 1}) as (product, _):
        with pytest.raises(openai.UnprocessableEntityError):
            ask_and_retry(product.url, saying(poison("crash")))
        assert ask_chat(product.url, HELLO, False).content
        assert "gave_up" not in {incident["kind"] for incident in product.incidents()}
