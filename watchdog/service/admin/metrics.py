"""Metrics about the watchdog's own process."""

import asyncio
from importlib.metadata import version
from time import monotonic

from prometheus_client import CollectorRegistry, ProcessCollector

from ...common.metrics import NAMESPACE, Families

LAG_INTERVAL = 0.25
_LAG_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class ProcessMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        make = Families(registry)
        ProcessCollector(namespace=NAMESPACE, registry=registry)
        build = make.gauge(
            "build_info", "Always 1; the label is the watchdog's version.", "version"
        )
        build.labels(version("sglang-watchdog")).set(1)
        self.reload_success = make.gauge(
            "config_reload_success", "0 if the last reload failed, so the old settings hold."
        )
        self.reload_success.set(1)
        self.refusals = make.counter(
            "admin_refusals", "Requests to the admin listener that were not admitted."
        )
        self.crashes = make.counter(
            "crashes", "Times that the serving process crashed or was killed, and was replaced."
        )
        self._tasks = make.gauge("tasks", "Tasks on the event loop.")
        self._lag = make.histogram(
            "event_loop_lag_seconds",
            "How late a timer fires, four times a second. Every token can be delayed as much.",
            _LAG_BUCKETS,
        )

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._tasks.set_function(lambda: len(asyncio.all_tasks(loop)))
        while True:
            due = monotonic() + LAG_INTERVAL
            await asyncio.sleep(LAG_INTERVAL)
            self._lag.observe(max(monotonic() - due, 0))
