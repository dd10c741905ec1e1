"""What one watchdog costs before the real router with many simulated engines, while all are idle.

Real watchdogs answer for the engines, 50 in each, so that the fleet fits a small machine. The
router's own CPU time over the same seconds stands beside the watchdog's.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import time

import psutil

from sglang_watchdog.simulator.options import parse_options
from sglang_watchdog.simulator.server import SimulatedServer
from support.clients import CHAT, HELLO, http
from support.product import Product
from support.real_router import RealRouter
from support.waiting import free_port, wait_for

_PER_WATCHDOG = 50


def simulate(ports, mode):
    async def serve():
        flags = (["--port", str(port), "--disaggregation-mode", mode] for port in ports)
        await asyncio.gather(*(SimulatedServer(parse_options(each)).run() for each in flags))

    with contextlib.redirect_stdout(None):
        asyncio.run(serve())


def start_engines(stack, count, mode):
    """Returns the URLs of their relays."""
    urls = []
    for first in range(0, count, _PER_WATCHDOG):
        ports = {free_port(): free_port() for _ in range(min(_PER_WATCHDOG, count - first))}
        simulators = multiprocessing.Process(target=simulate, args=(list(ports), mode))
        simulators.start()
        stack.callback(simulators.kill)
        engines = [
            {"name": f"{mode}-{port}", "upstream": f"http://127.0.0.1:{port}", "listen": listen}
            for port, listen in ports.items()
        ]
        config = {"engines": engines}
        watchdog = stack.enter_context(Product(None, config=config))
        wait_for(lambda each=watchdog: each.request("GET", "/readyz").is_success, 120)
        urls += [f"http://127.0.0.1:{listen}" for listen in ports.values()]
    return urls


def start_router(stack, count, layout):
    if layout == "replicas":
        words = ["--worker-urls", *start_engines(stack, count, "null")]
    else:
        words = ["--pd-disaggregation"]
        for role in ("prefill", "decode"):
            urls = start_engines(stack, count // 2, role)
            words += [word for url in urls for word in (f"--{role}", url)]
    words += ["--health-check-endpoint", "/watchdog/ready", "--policy", "round_robin"]
    return stack.enter_context(RealRouter(count, *words, check_every=2))


def measure(count, layout, seconds):
    with contextlib.ExitStack() as stack:
        router = start_router(stack, count, layout)
        product = stack.enter_context(Product(router.url, config={"role": "router"}))
        began = time.monotonic()
        wait_for(lambda: product.metric("members", state="healthy") == count, 300)
        learned = time.monotonic() - began
        http.post(product.url + CHAT, json=HELLO).raise_for_status()
        time.sleep(10)
        processes = psutil.Process(product.pid), psutil.Process(router.process.pid)
        before, began = [sum(each.cpu_times()[:2]) for each in processes], time.monotonic()
        time.sleep(seconds)
        took = time.monotonic() - began
        used = zip(processes, before, strict=True)
        own, routers = ((sum(each.cpu_times()[:2]) - was) / took for each, was in used)
        assert product.metric("members", state="healthy") == count and not product.incidents()
        print(
            f"{count} {layout}: learned in {learned:.1f} s; the watchdog takes {own:.1%} of a core "
            f"and {processes[0].memory_info().rss >> 20} MiB, and the router {routers:.1%}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, nargs="+", default=[2, 200])
    parser.add_argument("--layout", choices=("pairs", "replicas"), nargs="+", default=["pairs"])
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    for count in options.engines:
        for layout in options.layout:
            measure(count, layout, options.seconds)
