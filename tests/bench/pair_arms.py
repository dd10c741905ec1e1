"""Two ways to keep a real pair in service: with the watchdog, and with a liveness probe."""

import contextlib
import threading
import time
from dataclasses import dataclass, field
from functools import partial

import httpx
import openai

from support.clients import http, openai_client
from support.product import Product
from support.receiver import Receiver
from support.waiting import in_background, wait_for
from support.watched_pair import router_before, watching

SETTINGS = {
    "integrity": {"interval": 3, "token_floor": 4000},
    "recovery": {"spike_remedies": ["bypass_cache"]},
}
CHECK_EVERY, CHECK_TIMEOUT, FAILURES = 10, 30, 3


@dataclass
class Arm:
    client: openai.OpenAI
    product: Product | None = None
    pager: Receiver | None = None
    restarts: list[float] = field(default_factory=list)
    loads: list[float] = field(default_factory=list)
    """When both servers were ready again."""


@contextlib.contextmanager
def with_watchdog(pair, before_restart):
    with (
        Receiver() as prefill,
        Receiver() as decode,
        Receiver() as router,
        watching(pair, {"prefill": prefill, "decode": decode, "router": router}, **SETTINGS) as up,
    ):
        product, pager, client = up
        arm = Arm(client, product, pager)

        def restart_when_told(stop):
            while not stop.wait(0.1):
                if len(prefill.bodies()) > len(arm.restarts):
                    _restart(pair, arm, before_restart, turn_of=told)

        def told(name):
            hook = {"prefill": prefill, "decode": decode}[name]
            wait_for(lambda: len(hook.bodies()) >= len(arm.restarts), 120, f"the hook of {name}")

        with in_background(restart_when_told):
            yield arm


@contextlib.contextmanager
def without_watchdog(pair, before_restart):
    """A supervisor restarts both servers once either has failed `/health` three times in a row."""
    with router_before(pair) as router:
        arm, one_at_a_time = Arm(openai_client(router.url)), threading.Lock()

        def probe(server, stop):
            failures, due, loads = 0, 0.0, 0
            while not stop.wait(max(0, due - time.monotonic())):
                due = time.monotonic() + CHECK_EVERY
                failures = 0 if _is_healthy(server) else failures + 1
                with one_at_a_time:
                    if loads < len(arm.loads):
                        failures, loads = 0, len(arm.loads)
                    elif failures >= FAILURES:
                        _restart(pair, arm, before_restart)

        with in_background(*(partial(probe, server) for server in pair.values())):
            yield arm


def _is_healthy(server):
    try:
        return http.get(f"{server.url}/health", timeout=CHECK_TIMEOUT).is_success
    except httpx.TransportError:
        return False


def _restart(pair, arm, before_restart, turn_of=lambda name: None):
    arm.restarts.append(time.monotonic())
    before_restart()
    for name, server in pair.items():
        turn_of(name)
        server.kill()
        server.start()
    for server in pair.values():
        server.wait_ready()
    arm.loads.append(time.monotonic())
