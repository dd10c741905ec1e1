"""A soak: agents use all three APIs while the engine, its fallback and the watchdog meet faults.

Every request must end in its own answer or a clear error, every fault must have its effect, and the
counters must add up. Upgrades come only in the first quarter, so that one process lives through the
last half. Its memory, descriptors and tasks must stay flat there.
"""

import argparse
import contextlib
import itertools
import json
import math
import random
import resource
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import anthropic
import openai
import psutil

from bench.soak_engine import turn_for
from support.clients import CHAT, FORMATS, HELLO, READ, tool
from support.receiver import HANG, Receiver
from support.simulator import Simulator
from support.upgrading import Upgradable, is_gone
from support.waiting import in_background, wait_for

FLAT = {"MiB": 1.0, "descriptors": 4, "tasks": 4}
SHAPES = {"prose": 2, "reasoning": 2, "calls": 4, "leak": 1, "cut": 1}
TOOLS = [READ, tool("write", text="string")]
STORM = 80
RIGHT, CANCELLED = "right answer", "cancelled"
NOT_ACCEPTED = "connection not accepted, for lack of a descriptor"
EVENTS = {
    "streams continued": ("stream_continuations_total", {"outcome": "continued"}),
    "new requests moved": ("moved_requests_total", {"request": "new"}),
    "open requests moved": ("moved_requests_total", {"request": "open"}),
    "requests sent again": ("resent_requests_total", {}),
    "repairs": ("repairs_total", {}),
    "probes": ("integrity_reads_total", {}),
    "corruptions": ("incidents_total", {"kind": "corruption"}),
    "restarts": ("restarts_total", {}),
    "cancel storms": ("cancel_storms_total", {}),
    "failed writes": ("store_errors_total", {}),
}


class Agents:
    """Clients that use the real SDKs without retries. An end in capitals fails the soak."""

    def __init__(self, url, count):
        self.url, self._count = url, count
        self.ends, self.right = Counter(), Counter()
        self.starved_until = 0.0
        """Until then the watchdog has no descriptor with which to take a new connection."""
        self._numbers, self._lock = itertools.count(100_000), threading.Lock()

    def working(self):
        return in_background(*[self._work] * self._count)

    def _work(self, done):
        rng = random.Random(next(self._numbers))
        while not done.is_set():
            [shape] = rng.choices(list(SHAPES), list(SHAPES.values()))
            stream = shape == "cut" or rng.random() < 0.7
            if self.ask(rng.choice(list(FORMATS)), shape, stream) != RIGHT:
                done.wait(0.5)

    def ask(self, api, shape, stream):
        end = self._end_of(api, shape, stream, next(self._numbers))
        with self._lock:
            self.ends[end] += 1
            self.right[f"{api} {'stream' if stream else 'whole'}"] += end == RIGHT
        return end

    def _end_of(self, api, shape, stream, number):
        context = "The log has nothing new. " * (number % 800)
        message = {"role": "user", "content": f"{context}Ticket {shape} {number}."}
        began = time.monotonic()
        try:
            turn = FORMATS[api](self.url, {"messages": [message], "tools": TOOLS}, stream)
        except (openai.APIError, anthropic.APIError) as error:
            if isinstance(error.body, dict):
                return f"clear error: {error.body.get('error', error.body)['message'][:70]}"
            if began < self.starved_until:
                return NOT_ACCEPTED  # The counts would differ if the watchdog had read the request.
            return f"UNCLEAR: {error.__cause__ or error!r}"[:100]
        except Exception as error:
            return f"UNCLEAR: {error!r}"[:100]
        got = turn.reasoning, turn.content, [(c["name"], c["arguments"]) for c in turn.calls]
        wanted = turn_for(shape, number)
        if got == wanted and turn.finish == ("tool_calls" if turn.calls else "stop"):
            return RIGHT
        print(f"Ticket {shape} {number}, {api}, stream={stream}: {turn} is not {wanted}")
        return "WRONG answer"


class Faults:
    """Each fault returns once it has had its effect, and raises if that does not come."""

    def __init__(self, product, engine, fallback, agents):
        self.product, self.engine, self.fallback, self.agents = product, engine, fallback, agents
        self.process = psutil.Process(product.pid)
        self.fired, self.missed, self._earlier_events = Counter(), Counter(), Counter()
        self._wedges = itertools.cycle(["engine", "output", "queue", "output"])
        self.upgrades = [self.upgrade, self.wedge_during_upgrade]
        self.others = [
            self.cancel_storm,
            self.wedge,
            self.stale_cache,
            self.crash,
            self.full_disk,
            self.wedge_without_fallback,
            self.few_descriptors,
            self.fallback_dies_in_use,
        ]

    def inject(self, fault):
        """A fault that misses its effect fails the soak, but does not end it."""
        try:
            self._inject(fault)
        except AssertionError as error:
            print(f"{fault.__name__}: {error}")
            self.missed[f"{fault.__name__}: {error}"] += 1
            self.engine.wait_ready().set(wedge=None, stale_share=0)
            if not self.fallback.process:
                self.fallback.start()

    def _inject(self, fault):
        before = self._engine_pid()
        fault()
        self.fired[fault.__name__] += 1
        time.sleep(1)
        self.product.wait_state("healthy", 300)
        # Probes switch themselves off if the engine fails twice during its first 20.
        enough = self.product.metric("integrity_reads_total") + 20
        wait_for(lambda: self._slowly("integrity_reads_total") >= enough, 120, "20 probes")
        wait_for(lambda: self.product.metric("fallback_usable"), 60, "the fallback")
        if fault in (self.cancel_storm, self.stale_cache, self.full_disk, self.few_descriptors):
            assert self._engine_pid() == before, f"{fault.__name__} restarted a healthy engine"

    def events(self):
        """Counts of all processes. What an old one does after its handover is left out."""
        now = {name: int(self.product.metric(m, **labels)) for name, (m, labels) in EVENTS.items()}
        return {name: count + self._earlier_events[name] for name, count in now.items()}

    def memory(self):
        return self.process.memory_info().rss / 2**20

    def use_at_rest(self):
        """The SDKs keep their idle connections, so those are left out."""
        descriptors = self.process.num_fds() - self.product.metric("client_connections")
        return {"descriptors": int(descriptors), "tasks": int(self.product.metric("tasks"))}

    def cancel_storm(self):
        endless = {"loop": " a1 b2", "loops": 99, "delay": 0.5}
        body = json.dumps(HELLO | {"stream": True, "simulate": endless})
        request = f"POST {CHAT} HTTP/1.1\r\nHost: soak\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        with contextlib.ExitStack() as stack:
            address = "127.0.0.1", self.product.port
            opened = [
                stack.enter_context(socket.create_connection(address, 60)) for _ in range(STORM)
            ]
            for connection in opened:
                connection.sendall(request.encode())
            for connection in opened:
                connection.recv(1)
        self.agents.ends[CANCELLED] += STORM

    def wedge(self):
        with self._restarted():
            self.engine.wedge(next(self._wedges))

    def crash(self):
        with self._restarted() as engine:
            engine.kill()

    def wedge_without_fallback(self):
        wait_for(lambda: not self.fallback.state()["open_requests"], 60, "an idle fallback")
        self.fallback.stop()
        self.wedge()
        self.fallback.start()

    def fallback_dies_in_use(self):
        with self._restarted():
            self.engine.wedge()
            wait_for(lambda: self.fallback.state()["open_requests"], 60, "a move")
            time.sleep(0.5)
            self.fallback.stop()
        self.fallback.start()

    def stale_cache(self):
        is_open = partial(self._slowly, "open_incidents", kind="corruption")
        self.engine.set(stale_share=0.7)
        wait_for(is_open, 120, "the probes to find the stale cache")
        self.engine.set(stale_share=0)
        wait_for(lambda: not is_open(), 300, "the corruption to resolve")

    def full_disk(self):
        self._limit(resource.RLIMIT_FSIZE, 1)

    def few_descriptors(self):
        self.agents.starved_until = math.inf
        self._limit(resource.RLIMIT_NOFILE, 20)
        self.agents.starved_until = time.monotonic()

    def upgrade(self, meanwhile=None):
        """A long stream in each API is still open in the old process when the new one serves."""
        old, engine = self.process, self._engine_pid()
        with ThreadPoolExecutor() as pool:
            for api in FORMATS:
                pool.submit(self.agents.ask, api, "long", True)
            self._earlier_events = Counter(self.events())
            self.product.upgrade()
            self.process = self.product.successors[-1]
            assert self._engine_pid() == engine, "an upgrade restarted the engine"
            if meanwhile:
                meanwhile()
        wait_for(lambda: is_gone(old), 120, "the old process to end")

    def wedge_during_upgrade(self):
        self.upgrade(self.wedge)

    def _slowly(self, metric, **labels):
        time.sleep(0.5)
        return self.product.metric(metric, **labels)

    def _engine_pid(self):
        return self.engine.wait_ready().state()["pid"]

    @contextlib.contextmanager
    def _restarted(self):
        engine = psutil.Process(self._engine_pid())
        yield engine
        wait_for(lambda: is_gone(engine), 120, "the restart")
        self.engine.wait_ready()

    def _limit(self, kind, value):
        old = resource.prlimit(self.process.pid, kind)
        resource.prlimit(self.process.pid, kind, (value, old[1]))
        time.sleep(6)
        resource.prlimit(self.process.pid, kind, old)


def counts(product, agents, receiver):
    """Each count as the watchdog has it, and as it is seen from outside. No request is open."""
    taken = agents.ends.total() - agents.ends[NOT_ACCEPTED]
    firing = {page["id"] for page in receiver.pages(status="firing")}
    return {
        "requests": (product.metric("requests_total"), taken),
        "cancelled": (product.metric("cancellations_total"), agents.ends[CANCELLED]),
        "answered": (product.metric("requests_total", outcome="ok"), agents.ends[RIGHT]),
        "pages": (product.metric("opened_pages_total"), len(firing)),
        "internal faults": (product.metric("inspection_errors_total"), 0),
    }


def soak(faults, receiver, seconds):
    """Returns the counts of the last three quarters, and the growth over the last half."""
    product, agents, began = faults.product, faults.agents, time.monotonic()

    def inject_until(moment, schedule):
        """Returns the memory after each fault, of which there is at least one."""
        memory = []
        with agents.working():
            while not memory or time.monotonic() - began < moment:
                faults.inject(fault := next(schedule))
                memory.append(faults.memory())
                elapsed = time.monotonic() - began
                print(
                    f"{elapsed:5.0f} s  {fault.__name__:<23} {memory[-1]:.1f} MiB, "
                    f"{agents.ends[RIGHT]} right of {agents.ends.total()}",
                    flush=True,
                )
        time.sleep(6)  # Idle connections to the engine close after 4 s.
        return memory

    others = itertools.cycle(faults.others)
    inject_until(seconds / 4, itertools.cycle(faults.upgrades + faults.others))
    before = counts(product, agents, receiver)
    inject_until(seconds / 2, others)
    halfway = faults.use_at_rest()
    memory = inject_until(seconds, others)
    grown = {name: use - halfway[name] for name, use in faults.use_at_rest().items()}
    tenth = max(len(memory) // 10, 1)
    grown["MiB"] = round(median(memory[-tenth:]) - median(memory[:tenth]), 2)
    since = {
        name: tuple(int(late - early) for early, late in zip(before[name], pair, strict=True))
        for name, pair in counts(product, agents, receiver).items()
    }
    return since, grown


def report(faults, counted, grown):
    """Print what happened, and return what is wrong with it."""
    agents, product = faults.agents, faults.product
    fired = {each.__name__: faults.fired[each.__name__] for each in faults.upgrades + faults.others}
    happened = faults.events() | {"upgrades": len(product.successors)}
    logged = [line for line in product.log().splitlines() if '"fault"' in line]
    cuts = (each for each in product.samples() if each.name.endswith("continuations_total"))
    for title, table in {
        "Faults": fired,
        "What the watchdog did": happened,
        "Cut streams in the last process": {c.labels["outcome"]: c.value for c in cuts if c.value},
        "How requests ended": agents.ends,
        "Right answers": dict(sorted(agents.right.items())),
        "After the first quarter (counted by the watchdog, seen from outside)": counted,
        "Faults in the watchdog's log": Counter(x[x.find('"fault"') :][:120] for x in logged),
        "Growth over the last half": grown,
    }.items():
        print(f"{title}:", *(f"  {name}: {value}" for name, value in table.items()), sep="\n")
    return [
        *(f"never happened: {name}" for name, count in (fired | happened).items() if not count),
        *faults.missed,
        *(end for end in agents.ends if end[0].isupper()),
        *(f"the counts of {name} differ" for name, (own, seen) in counted.items() if own != seen),
        *(f"grew by over {most} {name}" for name, most in FLAT.items() if grown[name] > most),
        *(["the watchdog logged a fault of its own"] if logged else []),
    ]


def ticket_engine(*flags):
    engine = Simulator(*flags)
    engine.command[:3] = sys.executable, "-m", "bench.soak_engine"
    return engine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--agents", type=int, default=16)
    options, engine = parser.parse_args(), ticket_engine("--ignore-sigterm")
    with (
        Receiver(default=HANG) as silent,
        Receiver(default=500) as failing,
        Receiver() as live,
        ticket_engine() as fallback,
    ):
        config = {
            "fallback": fallback.url,
            "relay": {"move_after": "2s", "return_over": "2s"},
            "integrity": {"interval": 0.2, "token_floor": 10_000_000},
            "recovery": {"min_interval": 0, "max_restarts": 100, "window": "1m"},
            "paging": {"receivers": [{"url": each.url} for each in (silent, failing, live)]},
        }
        flags = ("--mode", "repair", "--wedged-after", "4s", "--restart-after", "5s")
        with Upgradable(None, *flags, config=config, command=engine.command) as product:
            product.wait_state("healthy")
            faults = Faults(product, engine, fallback, Agents(product.url, options.agents))
            problems = report(faults, *soak(faults, live, 60 * options.minutes))
    print("FAILED:" if problems else "Passed.", *problems, sep="\n  ")
    raise SystemExit(bool(problems))


if __name__ == "__main__":
    main()
