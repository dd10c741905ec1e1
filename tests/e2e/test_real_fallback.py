"""Two real engines behind the real router, each the other's fallback: `pytest -m engine`."""

import contextlib
import signal

from support.clients import openai_client
from support.greedy_traffic import GreedyTraffic
from support.product import Product
from support.real_engine import ENGINE_TEST, START_LIMIT, real_replicas
from support.real_router import RealRouter
from support.receiver import Receiver
from support.waiting import wait_for

pytestmark = ENGINE_TEST


def test_the_streams_of_a_frozen_engine_resume_on_the_other(tmp_path):
    with contextlib.ExitStack() as stack:
        engines = stack.enter_context(real_replicas(tmp_path))
        pager = stack.enter_context(Receiver())
        flags = ("--mode", "repair", "--webhook", pager.url)
        frozen, survivor = products = [Product(each.url, *flags, config={}) for each in engines]
        for product, other in (frozen, survivor), (survivor, frozen):
            product.config_file.write_text(f"fallback: {other.url}")
            stack.enter_context(product)
        for product in products:
            product.wait_state("healthy", START_LIMIT)
            product.wait_metric("fallback_usable", 1, START_LIMIT)
        router = RealRouter.before_replicas(frozen.url, survivor.url, check_every=60)
        stack.enter_context(router)
        traffic = stack.enter_context(GreedyTraffic(openai_client(router.url, START_LIMIT)))

        traffic.open_streams()
        stranded = frozen.status()["relay"]["in_flight"]
        engines[0].process("scheduler").send_signal(signal.SIGSTOP)
        traffic.ask()
        wait_for(lambda: not frozen.status()["ready"], 120, "the fault to be found")
        traffic.ask()
        traffic.assert_nothing_lost()

        assert frozen.metric("stream_continuations_total", outcome="continued") >= stranded > 0
        assert survivor.metric("moved_requests_total") == 0
        assert pager.pages(status="firing") == [pager.wait_for_page("wedge")]
