"""Faults come when they are asked for, and only then."""

import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import httpx
import jsonschema
import pytest

from sglang_watchdog.simulator.arguments import example
from support.simulator import Simulator
from support.waiting import wait_for

CHAT = "/v1/chat/completions"


def ask(http, text="Hello", **fields):
    return http.post(CHAT, json={"messages": [{"role": "user", "content": text}], **fields})


def content(response):
    return response.json()["choices"][0]["message"]["content"]


def kinds(engine):
    return [entry["kind"] for entry in engine.requests()]


def loads(http):
    return http.get("/v1/loads").json()["loads"]


def test_scripts_play_in_order_for_the_requests_that_they_match(engine, http):
    engine.script({"content": "for you"}, match="special", repeat=True)
    engine.script({"content": "first"}, {"content": "second"})
    ask(http, max_tokens=1)
    said = [content(ask(http, text)) for text in ("a", "special", "b", "special", "c")]
    assert said[:4] == ["first", "for you", "second", "for you"]
    assert kinds(engine)[-1] == "healthy"
    assert len(engine.canaries()) == 1


def test_a_reply_can_fail_with_a_status_an_error_event_or_a_disconnect(http):
    assert ask(http, simulate={"status": 429, "content": "Full"}).status_code == 429
    assert ask(http, simulate={"content": "a b", "error_after": 1}).status_code == 503
    text = ask(http, stream=True, simulate={"content": "a b", "error_after": 1}).text
    assert text.endswith('"code": 503}}\n\ndata: [DONE]\n\n')
    for stream in (False, True):
        with pytest.raises(httpx.RemoteProtocolError):
            ask(http, stream=stream, simulate={"content": "a b", "cut_after": 1})


def test_a_seed_repeats_the_bad_turns_in_their_share_and_mix(engine, http):
    for _ in range(2):
        engine.set(bad_share=0.4, mix={"leak": 3, "swallowed": 1}, seed=7)
        for _ in range(150):
            ask(http, max_tokens=2)
    drawn = kinds(engine)
    counts = Counter(drawn[:150])
    assert drawn[:150] == drawn[150:]
    assert counts["leak"] == pytest.approx(45, abs=15)
    assert counts["swallowed"] == pytest.approx(15, abs=9)


def test_a_fresh_salt_or_a_flush_avoids_a_corrupt_cache(engine, http):
    engine.set(bad_share=1, only_cached=True)
    usages = [ask(http, **fields).json()["usage"] for fields in ({}, {}, {"cache_salt": "new"})]
    assert http.post("/flush_cache").status_code == 200
    ask(http)
    assert kinds(engine) == ["healthy", "leak", "healthy", "healthy"]
    assert [bool(usage["prompt_tokens_details"]) for usage in usages] == [False, True, False]


@pytest.mark.parametrize(
    ("cause", "spared", "struck"),
    [
        ({"only_above_temperature": 0.7}, {"temperature": 0.7}, {"temperature": 0.8}),
        ({"only_rank": 1}, {"routed_dp_rank": 0}, {"routed_dp_rank": 1}),
    ],
)
def test_a_hidden_cause_spares_other_requests(engine, http, cause, spared, struck):
    engine.set(bad_share=1, **cause)
    ask(http, **spared)
    ask(http, **struck)
    assert kinds(engine) == ["healthy", "leak"]


def test_concurrency_brings_the_fault_and_a_hang_up_is_recorded(engine, http):
    engine.set(bad_share=1, only_above_concurrency=1)
    ask(http)
    slow = {"loop": " on", "loops": 10000, "delay": 0.01}
    with http.stream("POST", CHAT, json={"messages": ["x"], "stream": True, "simulate": slow}):
        ask(http)
        assert http.post("/flush_cache").status_code == 400
        before = time.monotonic()
    [cancelled] = wait_for(engine.cancellations)
    assert kinds(engine) == ["healthy", "scripted", "leak"]
    assert before < cancelled < time.monotonic()
    assert engine.state()["open_requests"] == 0


@pytest.mark.parametrize(
    ("wedge", "beating", "waiting", "decoded", "prefilling"),
    [
        ("engine", [False, False], 0, False, False),
        ("rank", [True, False], 0, False, False),
        ("output", [True, True], 0, True, False),
        ("queue", [True, True], 1, False, False),
        ("prefill", [True, True], 1, False, True),
    ],
)
def test_each_wedge_has_its_own_symptoms(
    engine, http, wedge, beating, waiting, decoded, prefilling
):
    engine.wedge(wedge, rank=1)
    at_first = loads(http)[1]
    with ThreadPoolExecutor() as pool:
        try:
            answer = pool.submit(ask, http, routed_dp_rank=1, max_tokens=2)
            wait_for(
                lambda: any(e["body"] and e["pieces"] == 2 * decoded for e in engine.requests())
            )
            before = loads(http)
            assert http.get("/health").status_code == 200
            after = loads(http)
            assert [entry["ended_at"] for entry in engine.requests()] == [None]
        finally:
            engine.heal()
        assert answer.result().status_code == 200
    prefilled = "total_prefill_uncached_tokens"
    assert [a["timestamp"] < b["timestamp"] for a, b in zip(before, after, strict=True)] == beating
    assert after[1]["num_waiting_reqs"] == waiting
    assert (after[1]["decode_moments"] != at_first["decode_moments"]) == decoded
    assert (after[1][prefilled] > before[1][prefilled]) == prefilling


def test_a_blocked_rank_hangs_server_info_but_not_the_other_rank(engine, http):
    engine.wedge("rank", rank=1)
    assert ask(http, routed_dp_rank=0).status_code == 200
    with pytest.raises(httpx.ReadTimeout):
        http.get("/server_info", timeout=httpx.Timeout(30, read=0.2))


def test_a_pause_looks_like_a_hang_but_for_ready(http):
    http.post("/pause_generation")
    assert loads(http) == loads(http)
    assert [http.get(path).status_code for path in ("/ready", "/ping")] == [503, 200]
    http.post("/continue_generation")
    assert ask(http).status_code == 200


def test_a_misspelt_fault_is_refused_by_name(engine, http):
    with pytest.raises(ValueError, match="bad_shar"):
        engine.set(bad_shar=1)
    with pytest.raises(ValueError, match="leek"):
        engine.script("leek")
    assert "broken_call" in ask(http, simulate="leek").json()["message"]


def test_the_flags_shape_the_engine():
    flags = [
        "--api-key",
        "sesame",
        "--no-loads",
        "--no-metrics",
        "--disaggregation-mode",
        "prefill",
    ]
    with Simulator(*flags) as engine, httpx.Client(base_url=engine.url, timeout=30) as http:
        assert [http.get(path).status_code for path in ("/health", "/model_info")] == [200, 401]
        http.headers["Authorization"] = "Bearer sesame"
        assert [http.get(path).status_code for path in ("/v1/loads", "/metrics")] == [404, 404]
        assert http.get("/server_info").json()["api_key"] == "sesame"
        assert ask(http).status_code == 400
        assert ask(http, bootstrap_room=1).json()["usage"]["completion_tokens"] == 1
        second = subprocess.run(engine.command, capture_output=True, text=True)
        assert (second.returncode, second.stderr.count("\n")) == (1, 1)


def test_health_fails_during_the_warm_up():
    engine = Simulator("--startup-delay", 600).start(wait=False)
    try:
        wait_for(engine.state)
        assert httpx.get(f"{engine.url}/health").status_code == 503
    finally:
        engine.stop()


def test_made_up_arguments_pass_their_schema():
    node = {
        "properties": {"next": {"$ref": "#/$defs/node"}, "id": {"const": 1}},
        "required": ["id"],
    }
    properties = {
        "days": {"type": "integer", "exclusiveMinimum": 0, "maximum": 2},
        "debt": {"type": "integer", "exclusiveMaximum": -50},
        "ratio": {"type": "number", "minimum": 0, "exclusiveMaximum": 1},
        "code": {"type": "string", "minLength": 20, "maxLength": 20},
        "unit": {"enum": ["km", "mi"]},
        "flags": {"type": "array", "items": {"type": ["boolean", "null"]}, "minItems": 3},
        "tree": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]},
    }
    schema = {"properties": properties, "required": list(properties), "$defs": {"node": node}}
    for seed in range(30):
        jsonschema.validate(example(schema, Random(seed)), schema | {"type": "object"})
