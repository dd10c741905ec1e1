"""A cache that returns wrong data, from the first probe to the resolve."""

import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from support.clients import CHAT, WITH_TOOLS, http
from support.product import Product
from support.real_router import NEEDS_ROUTER, RealRouter
from support.receiver import Receiver
from support.simulator import Simulator
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.slow

PROBING = {"integrity": {"interval": 0.1, "token_floor": 1_000_000}}


def paging(receiver):
    return {"paging": {"receivers": [{"url": receiver.url}]}}


def test_a_stale_cache_pages_once_across_a_restart_and_resolves(engine):
    with Receiver() as hook, Product(engine.url, config=PROBING | paging(hook)) as product:
        engine.set(stale_share=0.5)
        page = hook.wait_for_page("corruption")
        assert page["reason_code"] == "cache"
        assert "prefix cache" in page["summary"] and page["figures"]["cached_wrong"] >= 3
        product.stop()
        product.start()
        product.wait_metric("integrity_reads_total", 4, outcome="wrong")
        engine.set(stale_share=0)
        resolve = hook.wait_for_page("corruption", "resolved")
        assert "uncached reads were correct" in resolve["summary"]
        assert [each["id"] for each in hook.pages(status="firing")] == [resolve["id"]]


def test_switching_the_probes_off_is_not_called_a_cure(engine):
    with Receiver() as hook, Product(engine.url, config=PROBING | paging(hook)) as product:
        engine.set(stale_share=0.5)
        hook.wait_for_page("corruption")
        off = {"integrity": {"enabled": False}} | paging(hook)
        product.config_file.write_text(yaml.safe_dump(off))
        product.process.send_signal(signal.SIGHUP)
        summary = hook.wait_for_page("corruption", "resolved")["summary"]
        assert "the fault may remain. Probes are off" in summary


def send_turns(url, count):
    """Every other turn has a salt of its own, and so is computed afresh."""

    def ask(number):
        salt = {"cache_salt": uuid.uuid4().hex} if number % 2 else {}
        http.post(url + CHAT, json=WITH_TOOLS | salt).raise_for_status()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ask, range(count)))


def wait_for_update(hook, words):
    def updates():
        return [page for page in hook.pages(status="updated") if words in page["summary"]]

    return wait_for(updates, 60, f"an update that says {words!r}")[0]


def test_a_spike_s_page_learns_what_the_bad_responses_share(engine):
    with Receiver() as hook, Product(engine.url, config=PROBING | paging(hook)) as product:
        product.wait_state("healthy")
        engine.set(bad_share=0.34, only_cached=True, mix={"leak": 1}, seed=1)
        send_turns(product.url, 300)
        first = hook.wait_for_page("leak_spike")
        wait_for_update(hook, "Probes found no fault")
        update = wait_for_update(hook, "Worse with cached share")
        assert "That points to the KV cache" in update["summary"]
        assert update["id"] == first["id"] and update["figures"]["worse_by"] == "cached"
        assert hook.pages(status="firing") == [first]
        report = product.cli("report", first["id"]).stdout
        assert "That points to the KV cache" in report
        for text in first["summary"], update["summary"], report:
            assert "The parser works" in text and "check that --tool-call-parser" not in text
        assert "DSML" not in str(hook.bodies())


@NEEDS_ROUTER
def test_a_spike_at_the_router_and_a_stale_cache_in_prefill_are_one_page():
    listen = f"127.0.0.1:{free_port()}"
    with (
        Receiver() as hook,
        Simulator("--disaggregation-mode", "prefill") as prefill,
        Simulator("--disaggregation-mode", "decode") as decode,
        RealRouter.before_pair(prefill.url, decode.url, check_every=60) as router,
    ):
        engines = [
            {"name": "router", "role": "router", "upstream": router.url, "listen": listen},
            {"name": "prefill", "upstream": prefill.url},
            {"name": "decode", "upstream": decode.url},
        ]
        config = {"engines": engines, "spikes": {"window": "20s", "resolve_after": "1s"}}
        with Product(None, config=config | PROBING | paging(hook)) as product:
            product.wait_state("healthy", name="router")
            decode.set(bad_share=0.2, mix={"leak": 1}, seed=1)
            send_turns(f"http://{listen}", 100)
            first = hook.wait_for_page("leak_spike")
            prefill.set(stale_share=0.5)
            update = wait_for_update(hook, "reads wrong data from its prefix cache")
            product.stop()
            product.start().wait_state("healthy", name="router")
            decode.set(bad_share=0)
            send_turns(f"http://{listen}", 700)
            wait_for_update(hook, "The spike on router has ended")
            assert product.metric("open_pages") == 1 and not hook.pages(status="resolved")
            prefill.set(stale_share=0)
            resolve = hook.wait_for_page("leak_spike", "resolved")
            assert {page["id"] for page in hook.pages()} == {first["id"]}
            assert hook.pages(status="firing") == [first] and product.metric("open_pages") == 0
            assert "computes rightly again" in resolve["summary"]
            report = product.cli("report", *update["related"]).stdout
            assert report.startswith("# The prefix cache returns wrong data")
            assert f"`{first['id']}` is the same fault" in report
