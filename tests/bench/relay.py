"""The relay beside a direct connection, nginx and sglang-router, in one run."""

import argparse
import asyncio
import platform
import resource
import socket
import statistics
import sys
import time

import uvloop

from sglang_watchdog.forensics.trials.workload import TOOLS

from .events import KINDS, TEXT
from .load import Load, Totals, request
from .peers import peer, source


def _history(size):
    """A conversation of about so many characters."""
    text = TEXT * (size // len(TEXT) + 1)
    return [
        {"role": ("user", "assistant")[n % 2], "content": text[n * 4500 : (n + 1) * 4500]}
        for n in range(size // 4500)
    ]


STREAM = {"stream": True, "gap": 20, "max_tokens": 400}
ALL = ("direct", "nginx", "sglang-router", "observe")
MODES = ("nginx", "observe", "repair")
_STREAMS = {"clients": 256, **STREAM}
_AGENT = {"clients": 1, "pause": 0.01, **STREAM, "max_tokens": 1, "tools": TOOLS}
_AGENT_KINDS = {
    kind: {**_STREAMS, "kind": kind, "tools": TOOLS} for kind in KINDS if kind != "text"
}
_AGENT_KINDS["choices"] |= {"n": 4, "clients": 64}
_AGENT_KINDS["responses"]["tools"] = [{"type": "function"} | each["function"] for each in TOOLS]
_AGENT_KINDS["messages"]["tools"] = [each["function"] for each in TOOLS]
_LARGE_TURNS = {
    "answer": {},
    "call": {},
    "streamed-call": {"stream": True},
    "leak": {"stream": True, "history": _history(4_000_000)},
    "burst": {"stream": True},
}
SCENARIOS = {
    "streams": (ALL, _STREAMS),
    "repair": (("nginx", "repair", "repair-no-cont"), {**_STREAMS, "tools": TOOLS}),
    **{kind: (MODES, fields) for kind, fields in _AGENT_KINDS.items()},
    "small": (ALL, {"clients": 32, "pause": 0.02}),
    "tracing": (("observe", "observe-sampled", "observe-traced"), {"clients": 32, "pause": 0.02}),
    "small-full": (ALL, {"clients": 32}),
    "agent": ((*ALL, "repair"), {**_AGENT, "history": _history(400_000)}),
    "agent-4mb": (MODES, {**_AGENT, "history": _history(4_000_000)}),
    **{
        f"stall-{kind}": (MODES, {"large": kind, "tools": TOOLS, **fields})
        for kind, fields in _LARGE_TURNS.items()
    },
    "half-load": (ALL, {**_STREAMS, "clients": 128}),
    "many": (("observe", "repair"), {**_STREAMS, "clients": 2560, "gap": 200}),
    "long": (("observe", "repair"), {**_STREAMS, "max_tokens": 4000}),
    "most": (("observe",), {**_STREAMS, "gap": 2}),
    "idle": (("observe",), {"clients": 0}),
}
_WARM_UP = {"long": 60, "many": 40, "arguments": 9}
"""Seconds after which the streams have reached their usual lengths."""
COLUMNS = (
    "events/s",
    "µs/event",
    "µs/request",
    "p99 delay ms",
    "% held",
    "first token ms",
    "stall ms",
    "KiB/stream",
    "% CPU",
    "MiB",
    "skipped",
)


async def measure(relay, seconds, warm_up, clients, **fields):
    await asyncio.sleep(1)
    before = relay.memory()
    async with Load(relay.port, clients, **fields) as load:
        await asyncio.sleep(warm_up)
        load.totals = totals = Totals()
        cpu, began = relay.cpu(), time.monotonic()
        await asyncio.sleep(seconds)
        cpu, took, memory = relay.cpu() - cpu, time.monotonic() - began, relay.memory()
    assert not totals.failures, f"{totals.failures} requests failed"
    streams = clients > 1 and fields.get("stream")
    figures = {"% CPU": 100 * cpu / took, "MiB": memory / 2**20}
    if streams:
        figures |= {"events/s": totals.events / took, "µs/event": 1e6 * cpu / totals.events}
        figures["p99 delay ms"] = statistics.quantiles(totals.delays, n=100)[-1] / 1000
        held = sum(delay > 750 * fields["gap"] for delay in totals.delays)  # Most of a gap.
        figures["% held"] = 100 * held / len(totals.delays)
        figures["KiB/stream"] = (memory - before) / clients / 1024
    elif clients:
        figures["µs/request"] = 1e6 * cpu / totals.requests
    if clients == 1:
        figures["first token ms"] = statistics.median(totals.first_tokens) / 1000
    return figures


def _ask(port, data):
    """Sends a request and drops its answer. It runs in a thread, so that it delays no reading."""
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(data)
        tail = connection.recv(1 << 16)
        assert tail.startswith(b"HTTP/1.1 200")
        while not tail.endswith((b"\r\n0\r\n\r\n", b'"total_tokens":40}}')):
            piece = connection.recv(1 << 20)
            assert piece, "the answer was cut"
            tail = tail[-32:] + piece


async def measure_stall(relay, **fields):
    """The longest delay of an event in another stream, as the median over five large turns.

    The time after the answer counts too, since the watchdog may inspect it then.
    """
    data, longest = request(**fields), []
    async with Load(relay.port, 1, stream=True, gap=1, max_tokens=1_000_000) as bystander:
        for _ in range(5):
            await asyncio.sleep(0.2)
            bystander.totals = totals = Totals()
            await asyncio.to_thread(_ask, relay.port, data)
            await asyncio.sleep(1)
            longest.append(max(totals.delays))
    return {"stall ms": statistics.median(longest) / 1000}


def measure_once(name, upstream, scenario, seconds):
    fields = SCENARIOS[scenario][1]
    with peer(name, upstream) as relay:
        if "large" in fields:
            figures = uvloop.run(measure_stall(relay, **fields))
        else:
            figures = uvloop.run(measure(relay, seconds, _WARM_UP.get(scenario, 2), **fields))
        if product := relay.product:
            figures["skipped"] = product.metric("responses_not_inspected_total", reason="overload")
            assert not product.metric("inspection_errors_total")
            assert not product.metric("responses_not_inspected_total", reason="unreadable")
    return figures


def python_build():
    return f"Python {platform.python_version()} from {sys.base_prefix}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=", ".join(SCENARIOS))
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--runs", type=int, default=3, help="the median of so many is shown")
    parser.add_argument("--only", nargs="*", help="only these relays")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    print(python_build())
    print(f"{'':36}", *(f"{title:>14}" for title in COLUMNS))
    with source() as upstream:
        for scenario in options.scenarios or SCENARIOS:
            names = SCENARIOS[scenario][0]
            runs = {name: [] for name in names if name in (options.only or names)}
            for _ in range(1 if _WARM_UP.get(scenario, 0) > 10 else options.runs):
                for name in runs:  # In turn, so that a slow minute of the machine hits them all.
                    runs[name].append(measure_once(name, upstream, scenario, options.seconds))
            for name, found in runs.items():
                own = (
                    ("events/s", "p99 delay ms", "first token ms") if name == "direct" else COLUMNS
                )
                cells = [
                    f"{statistics.median(run[c] for run in found):.2f}"
                    if c in found[0] and c in own
                    else ""
                    for c in COLUMNS
                ]
                print(f"{scenario:21}{name:15}", *(f"{cell:>14}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
