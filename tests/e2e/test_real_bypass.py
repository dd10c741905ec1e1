"""A bypass on real SGLang with a stale cache: `pytest -m engine`."""

import json

from support.clients import CHAT, http
from support.product import Product
from support.real_engine import ENGINE_TEST, MODEL, real_engine
from support.waiting import wait_for

pytestmark = ENGINE_TEST
PROMPT = (
    "Here is a list of codes. The code of apple is 4821. The code of river is 9377. The code of "
    "stone is 1560. The code of cloud is 7094. The code of tiger is 2238. The code of apple is"
)
CONFIG = {
    "integrity": {"interval": 0.5, "token_floor": 1_000_000},
    "recovery": {"spike_remedies": ["bypass_cache"]},
}


def complete(url, **fields):
    request = {"model": MODEL, "prompt": PROMPT, "max_tokens": 5, "temperature": 0, **fields}
    answer = http.post(url + "/v1/completions", json=request).raise_for_status().json()
    cached = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    return answer["choices"][0]["text"], cached


def cached_when_repeated(url):
    """The cached tokens of a repeated prompt in each of the other formats."""
    turn = [{"role": "user", "content": PROMPT}]
    requests = {
        CHAT: {"messages": turn, "max_tokens": 1},
        "/generate": {"text": PROMPT, "sampling_params": {"max_new_tokens": 1}},
        "/v1/responses": {"input": PROMPT, "max_output_tokens": 4},
        "/v1/messages": {"messages": turn, "max_tokens": 1},
    }
    found = {}
    for path, request in requests.items():
        for _ in range(2):
            answer = http.post(url + path, json={"model": MODEL, **request}).raise_for_status()
        usage = answer.json().get("usage") or answer.json()["meta_info"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or usage
        found[path] = details.get("cached_tokens") or details.get("cache_read_input_tokens", 0)
    return found


def test_a_bypass_gives_clients_the_right_answer_from_a_stale_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_STALE_CACHE", str(fault := tmp_path / "stale.json"))
    flags = "--tp", "1", "--sleep-on-idle", "--enable-cache-report"
    with real_engine(*flags) as engine, Product(engine.url, config=CONFIG) as product:

        def bypass():
            return next(iter(product.status()["recovery"]["remedies"]), {})

        product.wait_state("healthy")
        right, _ = complete(product.url)
        assert complete(product.url)[1] > 32
        wait_for(lambda: product.status()["integrity"]["cached"] >= 2, 90, "correct probes")
        fault.write_text(json.dumps({"share": 1, "part": 0.9}))
        wait_for(lambda: bypass().get("outcome") == "helped", 150, "a bypass that has helped")

        direct = [complete(engine.url) for _ in range(3)]
        relayed = [complete(product.url), *(complete(product.url, cache_salt="a") for _ in "12")]
        print(f"right: {right!r}, direct: {direct}, relayed: {relayed}")
        assert any(text != right for text, _ in direct)
        assert relayed == [(right, 0)] * 3
        wait_for(lambda: "confirms the bypass for 3 of 3" in bypass()["summary"])
        print(product.cli("status").stdout)

        cached = cached_when_repeated(product.url)
        assert [path for path, tokens in cached.items() if tokens] == ["/v1/messages"]
        wait_for(lambda: bypass()["outcome"] == "partly_helped")
        print(cached, bypass())
