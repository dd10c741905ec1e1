"""Two simulators, each with its own watchdog, behind the real sglang-router."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import yaml

from sglang_watchdog.relay.backends.fallback_watch import CHECK_EVERY
from sglang_watchdog.wire.marks import MOVED_HEADER
from support.clients import HELLO, openai_client
from support.product import Product
from support.real_router import NEEDS_ROUTER, RealRouter
from support.simulator import Simulator
from support.waiting import wait_for

pytestmark = [pytest.mark.slow, NEEDS_ROUTER]

FLAGS = ("--mode", "repair", "--wedged-after", "10s")
STORY = "".join(f" w{n:02}" for n in range(25))
TELL = HELLO | {"messages": [{"role": "user", "content": "Tell a story."}]}


@contextlib.contextmanager
def replicas(*, fall_back_to_router, **relay):
    with contextlib.ExitStack() as stack:
        clients = stack.enter_context(ThreadPoolExecutor(16))
        engines = [stack.enter_context(Simulator()) for _ in range(2)]
        products = [Product(each.url, *FLAGS, config={}) for each in engines]
        router = RealRouter.before_replicas(*(each.url for each in products), check_every=60)
        config = {"relay": relay} | ({"fallback": router.url} if fall_back_to_router else {})
        for engine, product in zip(engines, products, strict=True):
            engine.script({"content": STORY, "piece": 4, "delay": 0.2}, match="story", repeat=True)
            product.config_file.write_text(yaml.safe_dump(config))
            stack.enter_context(product).wait_state("healthy")
        stack.enter_context(router)
        for product in products if fall_back_to_router else ():
            product.wait_metric("fallback_usable", 1)
        create = openai_client(router.url).chat.completions.create

        def tell(stream):
            if not stream:
                return create(**TELL).choices[0].message.content
            chunks = create(**TELL, stream=True)
            return "".join(choice.delta.content or "" for c in chunks for choice in c.choices)

        yield SimpleNamespace(
            engines=engines,
            products=products,
            ask=lambda *streams: [clients.submit(tell, stream) for stream in streams],
        )


def test_the_router_can_be_the_fallback():
    with replicas(fall_back_to_router=True) as service:
        (a, b), (of_a, of_b) = service.engines, service.products
        answers = service.ask(*[True] * 4)
        wait_for(lambda: sum(entry["pieces"] > 2 for entry in a.requests()) == 2)
        a.wedge()
        answers += service.ask(True, True, False, False)
        assert [answer.result() for answer in answers] == [STORY] * 8
        assert of_a.metric("stream_continuations_total", outcome="continued") == 2
        assert any(MOVED_HEADER.decode() in entry["headers"] for entry in b.requests())
        assert of_b.metric("moved_requests_total") == 0


def test_the_router_stays_usable_whichever_engine_is_down():
    """The router asks only one of its engines which model it has loaded."""
    with replicas(fall_back_to_router=True) as service:
        for engine, product in zip(service.engines, service.products, strict=True):
            product.wait_state("healthy")
            engine.stop()
            time.sleep(CHECK_EVERY + 2)
            assert product.status()["relay"]["fallback"]["problem"] is None
            engine.start()


def test_no_request_circles_through_the_router_while_both_engines_are_down():
    with replicas(fall_back_to_router=True) as service:

        def held():
            return sum(product.status()["relay"]["held"] for product in service.products)

        for engine in service.engines:
            engine.stop()
        began = time.monotonic()
        answers = service.ask(True, True, False, False)
        wait_for(lambda: held() == 4, 60, "the requests to be held")
        moved = sum(each.metric("moved_requests_total") for each in service.products)
        # Each request waits for two seconds or more before it tries the fallback again.
        assert moved <= 4 * (1 + (time.monotonic() - began) / 2)
        for engine in service.engines:
            engine.start(wait=False)
        assert all(answer.result() for answer in answers)


@pytest.mark.parametrize("fault", ["wedge", "stop"])
def test_without_holding_the_router_retries_a_request_that_has_no_output(fault):
    with replicas(fall_back_to_router=False, hold_requests=False) as service:
        a, b = service.engines
        a.wedge()
        answers = service.ask(True, True) + service.ask(False, False)
        wait_for(lambda: len(a.requests()) == 2)
        if fault == "stop":
            a.stop()
        wait_for(lambda: not service.products[0].status()["ready"])
        answers += service.ask(True, True, False, False)
        assert [answer.result() for answer in answers] == [STORY] * 8
        assert len(b.requests()) == 8
