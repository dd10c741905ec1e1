"""Clients do what they like. That never harms a sound engine, and never hides one that wedges.

`RANDOM_CLIENTS_SEEDS=100-150 pytest -m slow tests/e2e/test_random_clients.py` plays other seeds.
"""

import contextlib
import os
from functools import partial
from random import Random

import httpx
import pytest

from support.clients import CHAT, HELLO, READ, http
from support.simulator import Simulator
from support.waiting import in_background, wait_for
from support.watching import KEY, WITH_KEY, hang_up_on, watching

pytestmark = pytest.mark.slow
FIRST, LAST = map(int, os.environ.get("RANDOM_CLIENTS_SEEDS", "0-3").split("-"))
CLIENTS, ACTS = 6, 14
PROMPTS = {
    CHAT: HELLO,
    "/v1/messages": HELLO | {"max_tokens": 500},
    "/v1/responses": {"model": "simulated", "input": "Hello"},
    "/v1/completions": {"model": "simulated", "prompt": "Hello"},
    "/generate": {"text": "Hello"},
}
UNDONE_BY = {
    "/pause_generation": "/continue_generation",
    "/release_memory_occupation": "/resume_memory_occupation",
    "/begin_weight_update": "/end_weight_update",
}
OTHER_PATHS = (
    *UNDONE_BY.values(),
    "/update_weights_from_disk",
    "/update_weights_from_nowhere",
    "/load_lora_adapter",
    "/abort_request",
    "/sleep",
    "/pause",
    "/pause_generation/",
    "/v1/responses/resp_1/cancel",
    "/v1/models",
    "/health_generate",
    "/flush_cache",
)
MARKS = [
    f"{prefix}-{name}"
    for prefix in ("X-Watchdog", "X-Request-Id-Watchdog")
    for name in ("Probe", "Replay", "Continued", "Moved", "Retry", "Salt")
]


def some_headers(random):
    headers = {mark: "1" for mark in MARKS if random.random() < 0.1}
    if random.random() < 0.4:
        headers["X-Data-Parallel-Rank"] = random.choice(["0", "1", "7", "-1", "first"])
    return headers


def some_generation(random):
    path = random.choice([CHAT, *PROMPTS])
    choices = {
        "stream": [True, True, False],
        "max_tokens": [0, 1, 2, 9, 9, 5000],
        "stream_interval": [1, 20, 100_000],
        "n": [2, 6],
        "routed_dp_rank": [0, 1, 7],
        "tools": [[READ]],
        "simulate": [{"content": "word " * 60, "delay": 0.04}],
    }
    share = {"stream": 1, "n": 0.1, "simulate": 0.3}
    fields = {
        k: random.choice(v) for k, v in choices.items() if random.random() < share.get(k, 0.4)
    }
    return path, PROMPTS[path] | fields


def send(random, method, url, body, headers):
    """A client waits a little for its answer, or hangs up unread, perhaps in mid-upload."""
    with contextlib.suppress(httpx.HTTPError, OSError):
        if random.random() < 0.5:
            timeout = random.choice([0.3, 0.3, 3])
            http.request(method, url, json=body, headers=headers, timeout=timeout)
        else:
            after, share = random.choice([0, 0.05, 0.5]), random.choice([1, 1, 1, 0.5])
            hang_up_on(url, body, headers=headers, method=method, after=after, sent_share=share)


def act(random, url, *, may_pause, needs_key):
    """Without `may_pause`, it makes no pause that the engine would accept."""
    headers, key = some_headers(random), WITH_KEY if random.random() < 0.7 else {}
    kind = random.random()
    if kind < 0.6:
        path, body = some_generation(random)
        send(random, "POST", url + path, body, headers | key)
    else:
        path = random.choice([*OTHER_PATHS, *UNDONE_BY, *UNDONE_BY])
        if path in UNDONE_BY and not may_pause:
            path, key = (path, {}) if needs_key else (UNDONE_BY[path], key)
        body = random.choice([{}, {"tags": ["weights"]}, {"tags": [f"{kind}"]}])
        method = random.choice(["POST"] * 5 + ["GET", "OPTIONS"])
        send(random, method, url + path, body, headers | key)


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_random_clients_harm_no_sound_engine_and_hide_no_wedge(seed):
    random = Random(seed)
    engine_has_key, watchdog_has_key = [(True, True), (False, False), (True, False)][seed % 3]
    flags = ["--dp-size", random.choice([1, 2]), "--max-running-requests", random.choice([2, 64])]
    flags += ["--api-key", KEY] * engine_has_key
    flags += random.choice([[], [], ["--no-loads"]])
    wedge = random.choice(["engine", "rank"])
    config = {"recovery": {"spike_remedies": ["flush_cache", "restart"]}}
    config |= {"api_key": KEY} if watchdog_has_key else {}
    acts = []

    def client(number, may_pause, stop):
        own = Random(f"{seed} {number} {may_pause}")
        while not stop.wait(own.uniform(0, 0.1)):
            act(own, watched.url, may_pause=may_pause, needs_key=engine_has_key)
            acts.append(number)

    def resume():
        for path in UNDONE_BY.values():
            http.post(watched.url + path, json={}, headers=WITH_KEY).raise_for_status()

    def keep_asking(stop):
        """Without the key, the watchdog can tell a wedge only by a request that it keeps."""
        while not stop.wait(0.05):
            request = HELLO | {"routed_dp_rank": 0}
            with contextlib.suppress(httpx.HTTPError):
                http.post(watched.url + CHAT, json=request, headers=WITH_KEY, timeout=5)

    def clients(*, may_pause):
        return [partial(client, number, may_pause) for number in range(CLIENTS)]

    with Simulator(*flags) as engine, watching(engine, wedged_after=3, **config) as watched:
        engine.set(token_delay=0.005, maintenance_delay=0.1)
        with in_background(*clients(may_pause=True)):
            wait_for(lambda: len(acts) >= CLIENTS * ACTS, 120, "the clients")
        resume()
        http.post(watched.url + CHAT, json=HELLO, headers=WITH_KEY).raise_for_status()
        watched.wait_state("healthy")
        assert not watched.restarted and watched.metric("spike_remedies_total") == 0
        assert {page["kind"] for page in watched.pager.pages()} <= {"paused"}

        with in_background(keep_asking, *clients(may_pause=False)):
            acts.clear()
            wait_for(lambda: len(acts) >= CLIENTS * 2, 120, "the clients")
            engine.wedge(wedge)
            assert watched.pager.wait_for_page("wedge", timeout=30)["severity"] == "critical"
            assert not watched.pager.pages("wedge", "resolved")
