"""The relay in the test's own process, before an engine that sends whatever it is told to."""

import asyncio
import contextlib
import time

import httpx
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from sglang_watchdog.common.address import Address, listen_on
from sglang_watchdog.relay.backends.backend import Backend
from sglang_watchdog.relay.backends.fallback import Fallback
from sglang_watchdog.relay.context import RelayContext
from sglang_watchdog.relay.inspection_queue import InspectionQueue
from sglang_watchdog.relay.listener import Listener
from sglang_watchdog.relay.metrics import EngineMetrics, RelayMetrics
from sglang_watchdog.relay.repair.settings import RepairSettings
from sglang_watchdog.relay.settings import RelaySettings
from sglang_watchdog.relay.timing import RelayTiming

from .cases import judge_for
from .clients import CHAT, HELLO
from .raw_engine import RawEngine

QUICK = RelayTiming(resend_delay=0.005, sweep=0.01, divert=0.01, divert_idle=0.01)


def _answering(answers):
    engine = RawEngine()
    engine.answer = lambda _: answers[min(len(engine.seen), len(answers)) - 1]
    return engine


class Relay:
    """`async with Relay(first_answer, second_answer) as relay: await relay.post()`

    An answer is the pieces that a `RawEngine` sends. The last one is given again and again.
    """

    def __init__(self, *answers, repair=False, timing=QUICK, **settings):
        self.engine, self.judgements = _answering(answers), []
        self._registry = CollectorRegistry()
        self._metrics = EngineMetrics(RelayMetrics(self._registry), "e")
        self._settings = RelaySettings(**settings)
        self._exit = contextlib.AsyncExitStack()
        self.backend = self.backend_for(self.engine)
        judge = judge_for()
        queue = InspectionQueue("e", judge, self._settings, self._metrics, self._on_judgement)
        self.context = RelayContext(self._settings, self._metrics, queue, self.backend)
        self.context.timing = timing
        self.context.repair = RepairSettings() if repair else None

    async def __aenter__(self):
        self._exit.enter_context(self.engine)
        listener, bound = Listener(self.context), listen_on(Address("127.0.0.1", 0), "a test")
        await listener.listen(bound)
        self.listener = listener
        hurry = asyncio.Event()
        hurry.set()
        self._exit.push_async_callback(listener.shut_down, hurry)
        self._exit.callback(asyncio.create_task(listener.run()).cancel)
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        client = httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=30)
        self.client = await self._exit.enter_async_context(client)
        return self

    async def __aexit__(self, *_):
        await self._exit.aclose()

    def backend_for(self, engine):
        return Backend("e", engine.url, self._settings, self._metrics)

    def add_fallback(self, *answers):
        """Call this before `async with`. Returns the engine that gives these answers."""
        engine = self._exit.enter_context(_answering(answers))
        self.context.fallback = Fallback(self.backend_for(engine), self.backend)
        self.context.fallback.problem = None
        return engine

    def tell(self, **changes):
        """Change these fields of the relay's orders."""
        self.backend.apply(replace(self.backend.orders, **changes))

    def fail(self, *, restart_coming=True):
        self.tell(failed=True, restart_coming=restart_coming)

    def recover(self):
        self.tell(abandoned_before=time.monotonic())
        self.tell(failed=False, restart_coming=True)

    async def post(self, request=HELLO, path=CHAT, **options):
        return await self.client.post(path, json=request, **options)

    def count_fast_events(self):
        """Returns a function that says how many events have taken the fast path since this call."""
        connections = set()

        class Noting(set):
            def add(self, attempt):
                connections.add(attempt.connection)
                super().add(attempt)

        self.backend.attempts = Noting()
        return lambda: sum(connection.fast_events for connection in connections)

    def metric(self, name, **labels):
        return self._registry.get_sample_value("sglang_watchdog_" + name, {"engine": "e", **labels})

    def _on_judgement(self, judgement, *_):
        self.judgements.append(judgement)
