"""Audits of real turns on real SGLang, alone and as a pair: `pytest -m engine -s`."""

import json
import time
from random import Random
from statistics import median

import httpx
import pytest

from support.conversations import CHAT, ask, conversations, facts, wrong_among
from support.product import Product
from support.real_engine import ENGINE_TEST, MODEL, START_LIMIT, real_engine, real_pair
from support.receiver import Receiver
from support.waiting import wait_for

pytestmark = ENGINE_TEST
SMALL = "--tp", "1", "--sleep-on-idle", "--max-total-tokens", "16384"
STALE = {"share": 0.15, "part": 0.5}
AUDITS_ALONE = {"integrity": {"enabled": False, "audit": True}}
SOUND_ANSWERS = 30


@pytest.fixture
def fault(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_STALE_CACHE", str(tmp_path / "stale"))
    return tmp_path / "stale"


def flush(cache_url):
    wait_for(lambda: httpx.post(f"{cache_url}/flush_cache", timeout=60).is_success, 120, "a flush")


def play(url, cache_url, fault, seed, *, config=None, stale=STALE, long=False):
    """A new watchdog meets the fault. Returns how many wrong answers came before its page."""
    with Receiver() as receiver, Product(url, "--webhook", receiver.url, config=config) as product:
        product.wait_state("healthy", START_LIMIT)
        with conversations(product.url, seed, long=long) as answered:
            wait_for(lambda: len(answered) >= SOUND_ANSWERS, 600, "sound answers")
            fault.write_text(json.dumps(stale))
            began = time.monotonic()
            page = receiver.wait_for_page("corruption", timeout=900)
            paged = time.monotonic()
            fault.unlink()
        since = [each for each in answered if each.at > began]
        wait_for(lambda: product.status()["quality"]["responses"] >= len(since))
        time.sleep(1)  # Rows are stored twice a second.
        listed = json.loads(product.cli("affected", page["id"], "--json").stdout)["responses"]
        tokens = {
            p: product.metric("integrity_tokens_total", purpose=p) for p in ("routine", "burst")
        }
        assert page["reason_code"] == "cache" and len(product.incidents()) == 1
    flush(cache_url)
    wrong = wrong_among(since, url)
    flush(cache_url)
    assert {each.request_id for each in wrong} <= {each["request_id"] for each in listed}
    shown = {each["request_id"] for each in listed if each["shown_wrong"]}
    assert shown <= {each.request_id for each in since}
    before_page = sum(each.at <= paged for each in wrong)
    print(
        f"\nPaged after {paged - began:.0f} s and {before_page} wrong answers of "
        f"{sum(each.at <= paged for each in since)}. Listed {len(listed)}, "
        f"{len(shown)} shown wrong. Tokens: {tokens}. {page['summary']}",
        flush=True,
    )
    return before_page


def test_a_stale_cache_is_paged_after_at_most_five_wrong_answers(fault):
    with real_engine(*SMALL) as engine:
        assert median(play(engine.url, engine.url, fault, seed) for seed in range(5)) <= 5


def test_so_is_that_of_a_pair_through_its_router(fault, tmp_path):
    with real_pair(tmp_path, *SMALL) as pair:
        url, cache_url, config = pair["router"].url, pair["prefill"].url, {"role": "router"}
        assert median(play(url, cache_url, fault, seed, config=config) for seed in range(5)) <= 5


def test_audits_find_it_without_probes_and_where_no_probe_is_long_enough(fault):
    with real_engine(*SMALL) as engine:
        play(engine.url, engine.url, fault, 5, config=AUDITS_ALONE)
        play(engine.url, engine.url, fault, 6, stale=STALE | {"above": 400}, long=True)


def in_every_format(system, first, second):
    """The two turns of a conversation, as a path and two requests for each format."""
    turns = [[{"role": "user", "content": first}]]
    turns.append(
        [*turns[0], {"role": "assistant", "content": "Yes."}, {"role": "user", "content": second}]
    )
    texts = [f"{system}\n{first}", f"{system}\n{first} Yes.\n{second}"]
    greedy = {"model": MODEL, "temperature": 0}
    head = {"role": "system", "content": system}
    return {
        CHAT: [greedy | {"messages": [head, *m], "max_tokens": 8} for m in turns],
        "/v1/messages": [
            greedy | {"system": system, "messages": m, "max_tokens": 8} for m in turns
        ],
        "/v1/responses": [
            greedy | {"instructions": system, "input": m, "max_output_tokens": 10} for m in turns
        ],
        "/v1/completions": [greedy | {"prompt": text, "max_tokens": 8} for text in texts],
        "/generate": [
            {"text": text, "sampling_params": {"temperature": 0, "max_new_tokens": 8}}
            for text in texts
        ],
    }


def audit_of(product, request_id):
    done = wait_for(
        lambda: (d := product.cli("audit", request_id, "--json", timeout=600)).stdout and d
    )
    return json.loads(done.stdout)


@pytest.mark.parametrize("ranks", [1, 2])
def test_audit_tells_a_stale_turn_from_a_sound_one_in_every_format(fault, ranks):
    """The fault has gone when the audit runs. No request names a rank."""
    quiet = {"integrity": {"enabled": False, "audit": True, "interval": 3600}}
    with (
        real_engine(*SMALL, "--dp", str(ranks)) as engine,
        Product(engine.url, config=quiet) as product,
    ):
        product.wait_state("healthy", START_LIMIT)
        random, found = Random(0), {}
        for path in in_every_format("", "", ""):
            for is_stale in False, True:
                questions = "Is Bob a baker?", "Where does Grace live, and what is her job?"
                first, second = in_every_format(facts(random), *questions)[path]
                for _ in range(ranks):  # The ranks take turns.
                    httpx.post(engine.url + path, json=first, timeout=300).raise_for_status()
                fault.write_text(json.dumps({"share": int(is_stale)}))
                headers = {"X-Request-Id": (name := f"turn-{len(found)}")}
                httpx.post(
                    product.url + path, json=second, headers=headers, timeout=300
                ).raise_for_status()
                fault.unlink()
                found[path, is_stale] = (audit := audit_of(product, name))["engine_at_fault"]
                print(path, is_stale, audit["outcome"], audit["evidence"], flush=True)
        assert found == {case: case[1] for case in found}


def test_a_spike_that_a_sound_engine_makes_is_not_blamed_on_the_cache():
    markup = '<｜DSML｜function_calls>\\n<｜DSML｜invoke name=\\"false\\" string=\\"false\\">87'
    tool = {"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}
    with (
        real_engine(*SMALL) as engine,
        Receiver() as receiver,
        Product(engine.url, "--webhook", receiver.url) as product,
    ):
        product.wait_state("healthy", START_LIMIT)
        system = {"role": "system", "content": facts(Random(0))}
        for number in range(30):
            request = {
                "model": MODEL,
                "messages": [system, {"role": "user", "content": f"Go {number}."}],
            }
            if number % 3:
                ask(product.url, request | {"tools": [tool], "ebnf": f'root ::= "{markup}"'})
            else:
                ask(product.url, request | {"temperature": 3, "max_tokens": 48})
            if product.incidents():
                break
        [spike] = wait_for(lambda: [i for i in product.incidents() if "audit" in i["figures"]], 300)
        print(spike["summary"], product.status()["integrity"])
        assert spike["kind"] == "leak_spike" and spike["figures"]["audit"] == "request"
        assert "KV cache" not in spike["summary"] and product.status()["integrity"]["wrong"] == 0


def test_a_sound_engine_in_bfloat16_under_load_pages_nobody_in_half_an_hour():
    """Probes and audits get a hundred times their usual allowance."""
    config = {"integrity": {"interval": 5, "token_floor": 100_000}}
    with (
        real_engine(*SMALL, "--dtype", "bfloat16") as engine,
        Product(engine.url, config=config) as product,
    ):
        product.wait_state("healthy", START_LIMIT)
        with conversations(product.url, 7, temperatures=(0, 0.7, 1)) as answered:
            time.sleep(1800)
        reads = product.status()["integrity"]
        print(len(answered), "answers.", reads, "Noise:", product.metric("integrity_noise"))
        assert product.incidents() == [] and reads["wrong"] == 0
        assert reads["audits"] > 30 and reads["cached"] > reads["audits"]
