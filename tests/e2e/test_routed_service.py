"""A router and its engines as one service: the real sglang-router before simulators."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.clients import CHAT, HELLO, http
from support.product import Product
from support.real_router import NEEDS_ROUTER, RealRouter
from support.receiver import Receiver
from support.simulator import Simulator
from support.waiting import free_port, wait_for
from support.watching import wait_for_polls

pytestmark = [pytest.mark.slow, NEEDS_ROUTER]

QUICK = ("--wedged-after", "3s", "--restart-after", "5s")


@contextlib.contextmanager
def watching(router, engines, *, restarts=True, relays=None, **config):
    """The restart backend is a webhook, so that the test decides when an engine is replaced.

    `relays` has the address of each engine's relay. The router starts once they listen.
    """
    listen = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        pager = stack.enter_context(Receiver())
        hooks = {name: stack.enter_context(Receiver()) for name in engines}
        listed = [{"name": "router", "role": "router", "upstream": router.url, "listen": listen}]
        if restarts:
            hooks["router"] = stack.enter_context(Receiver())
            listed[0]["restart"] = {"webhook": {"url": hooks["router"].url}}
        for name, engine in engines.items():
            restart = {"webhook": {"url": hooks[name].url}} if restarts else {}
            listed.append({"name": name, "upstream": engine.url, "restart": restart})
            if relays and name in relays:
                listed[-1]["listen"] = relays[name]
        product = Product(None, *QUICK, "--webhook", pager.url, config={"engines": listed} | config)
        clients = stack.enter_context(ThreadPoolExecutor(8))
        stack.enter_context(product)
        stack.enter_context(router)
        for name in (*engines, "router"):
            product.wait_state("healthy", name=name)
        yield SimpleNamespace(
            product=product,
            router=router,
            engines=engines,
            ask=lambda body=HELLO: clients.submit(http.post, f"http://{listen}{CHAT}", json=body),
            wait_for_hook=lambda name: wait_for(hooks[name].bodies, 30, f"the restart of {name}"),
            restarted=lambda: [name for name in hooks if hooks[name].bodies()],
            paged=lambda: [(page["engine"], page["kind"]) for page in pager.pages(status="firing")],
            relay=lambda: product.status("router")["relay"],
            readiness=lambda: (
                product.request("GET", "/readyz").status_code,
                http.get(f"http://{listen}/health").status_code,
                product.cli("status").returncode,
            ),
        )


@contextlib.contextmanager
def pair(check_every=1, **config):
    """The layout of config/systemd-pair.yaml, with a relay before the prefill server."""
    relay, flags = f"127.0.0.1:{free_port()}", ("--cb-timeout-duration-secs", 5)
    with (
        Simulator("--disaggregation-mode", "prefill") as prefill,
        Simulator("--disaggregation-mode", "decode") as decode,
        watching(
            RealRouter.before_pair(f"http://{relay}", decode.url, *flags, check_every=check_every),
            {"prefill": prefill, "decode": decode},
            relays={"prefill": relay},
            **config,
        ) as service,
    ):
        yield service


@contextlib.contextmanager
def replicas(**config):
    with (
        Simulator() as a,
        Simulator() as b,
        watching(RealRouter.before_replicas(a.url, b.url), {"a": a, "b": b}, **config) as service,
    ):
        yield service


def slow_stream(seconds):
    reply = {"content": "".join(f"w{n:02} " for n in range(seconds * 5)), "piece": 4, "delay": 0.2}
    return HELLO | {"stream": True, "simulate": reply}


def replace(service, *names):
    for name in names:
        service.wait_for_hook(name)
        service.engines[name].stop()
    time.sleep(2)
    for name in names:
        service.engines[name].start()


@pytest.mark.parametrize(("fault", "kind"), [("decode", "wedge"), ("prefill", "down")])
def test_a_fault_of_one_server_holds_requests_and_pages_once(fault, kind):
    recovery = {"groups": [["prefill", "decode"]], "down_grace": 0}
    with pair(check_every=3, recovery=recovery) as service:
        if kind == "wedge":
            service.engines[fault].wedge()
        else:
            service.engines[fault].stop()
        wait_for(lambda: not service.product.status(fault)["ready"])
        answers = [service.ask() for _ in range(4)]
        wait_for(lambda: service.relay()["held"] == 4, 30, "the requests to be held")
        assert service.readiness() == (503, 503, 1)
        replace(service, "prefill", "decode")
        assert [answer.result().status_code for answer in answers] == [200] * 4
        assert service.readiness() == (200, 200, 0)
        assert service.paged() == [(fault, kind)]
        assert service.restarted() == ["prefill", "decode"]


def test_a_frozen_decode_server_opens_one_incident_though_the_prefill_server_waits_for_it():
    with pair(recovery={"groups": [["prefill", "decode"]]}) as service:
        prefill, decode = service.engines.values()
        decode.process.send_signal(signal.SIGSTOP)
        prefill.wedge("queue")  # A real one keeps each request until the decode server takes it.
        answers = [service.ask(HELLO | {"stream": stream}) for stream in (True, False) * 2]
        replace(service, "prefill", "decode")
        assert [answer.result().status_code for answer in answers] == [200] * 4
        assert [incident["engine"] for incident in service.product.incidents()] == ["decode"]
        assert len(service.paged()) == 1


def test_a_manual_restart_holds_new_requests_and_lets_open_ones_finish():
    with pair() as service:
        decode = service.engines["decode"]
        decode.script(slow_stream(3)["simulate"], match="slowly")
        body = HELLO | {"stream": True, "messages": [{"role": "user", "content": "slowly"}]}
        begun = service.ask(body)
        wait_for(lambda: service.relay()["in_flight"] == 1)
        service.product.post("/api/restart", json={"engine": "decode"}).raise_for_status()
        new = service.ask()
        wait_for(lambda: service.relay()["held"] == 1, 30, "the new request to be held")
        replace(service, "decode")
        assert "w14" in begun.result().text and "[DONE]" in begun.result().text
        assert (new.result().status_code, service.paged()) == (200, [])


def test_a_request_that_hangs_at_the_router_is_cut_once_its_engine_is_gone():
    with pair(recovery={"down_grace": 0}) as service:
        service.router.process.send_signal(signal.SIGSTOP)  # So the router itself cannot end it.
        answer = service.ask()
        wait_for(lambda: service.relay()["in_flight"] == 1)
        service.engines["decode"].stop()
        wait_for(lambda: service.relay()["held"] == 1, 30, "the request to be cut and held")
        service.router.process.send_signal(signal.SIGCONT)
        replace(service, "decode")
        assert answer.result().status_code == 200


def test_one_bad_replica_leaves_the_service_ready_and_two_do_not():
    with replicas(recovery={"down_grace": 0}) as service:
        product, a, b = service.product, *service.engines.values()
        assert product.status("router")["engines_behind"] == ["a", "b"]
        a.wedge()
        product.wait_state("wedged", name="a")
        for _ in range(8):
            wait_for_polls(b, 1)
            assert product.status("router")["ready"]
        assert service.readiness() == (200, 200, 0)
        assert product.request("GET", "/readyz/a").status_code == 503
        a.stop()
        assert service.ask().result().status_code == 200
        assert service.paged() == [("a", "wedge")]
        b.stop()
        wait_for(lambda: not product.status("b")["ready"])
        answer = service.ask()
        wait_for(lambda: service.relay()["held"] == 1, 30, "the request to be held")
        assert service.readiness() == (503, 503, 1)
        replace(service, "b")
        assert answer.result().status_code == 200
        assert service.paged() == [("a", "wedge"), ("b", "down")]


def test_a_router_that_hangs_by_itself_is_paged():
    with pair() as service:
        service.router.process.send_signal(signal.SIGSTOP)
        assert wait_for(service.paged) == [("router", "wedge")]


def test_requests_are_held_for_a_router_that_crashes():
    with pair(recovery={"down_grace": 0}) as service:
        service.router.__exit__()
        service.wait_for_hook("router")
        answer = service.ask()
        wait_for(lambda: service.relay()["held"] == 1, 30, "the request to be held")
        with service.router:
            assert answer.result().status_code == 200
            assert service.paged() == [("router", "down")]


def test_nothing_is_held_for_engines_that_nobody_restarts():
    with pair(restarts=False) as service:
        service.engines["decode"].stop()
        service.product.wait_state("down", name="decode")
        assert service.ask().result(30).status_code >= 500
        assert service.product.wait_state("wedged", name="router")["reason_code"] == "peer_stuck"
        wait_for_polls(service.engines["prefill"], 3)
        assert service.paged() == [("decode", "down")]
