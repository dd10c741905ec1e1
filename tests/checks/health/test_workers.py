"""Which worker stands for a node, when two claim it."""

import pytest

from sglang_watchdog.checks.health.probes.worker_messages import (
    NodeOrder,
    NodeProcess,
    NodeReport,
    WorkerJoins,
)
from sglang_watchdog.checks.health.probes.workers import Workers
from sglang_watchdog.checks.health.settings import EngineHealthSettings
from sglang_watchdog.engine.layout import Layout
from sglang_watchdog.engine.processes import ProcessStatus
from sglang_watchdog.recovery.settings import RestartSettings
from sglang_watchdog.service.worker.agent import Worker, WorkerState

RANK = "scheduler_TP1"


class Head(Workers):
    """Each worker answers with one running rank, unless it is `silent` or `stale`."""

    def __init__(self):
        self.now, self.silent, self.stale = 0.0, set(), set()
        super().__init__(EngineHealthSettings(), lambda: 3.0, lambda: self.now)
        self.joining = 1
        self.order_new_launch()

    async def _call(self, url, body, kind, limit):
        host = url.split("/")[2].partition(":")[0]
        launch = "earlier" if host in self.stale else body["launch"]
        report = NodeReport(host, launch, [NodeProcess(RANK, 7, ProcessStatus.RUNNING)])
        return (None, 0) if host in self.silent else (report, 200)

    def claim(self, host):
        self.join(host, WorkerJoins(1, host, 5083, "head:5000", host))

    async def after(self, seconds, **order):
        self.now += seconds
        await self.poll(Layout(), NodeOrder(has_served=True, **order))
        return {each.host: each.status for each in self.processes().values()}


async def test_a_worker_that_answers_keeps_its_node_also_through_a_restart():
    head = Head()
    head.claim("first")
    assert await head.after(1) == {"first": "running"}
    for _ in range(2):
        with pytest.raises(ValueError, match="has a worker already, on first"):
            head.claim("second")
        head.order_new_launch()


async def test_the_ranks_of_a_replaced_worker_are_dead_unless_the_engine_serves_on():
    head = Head()
    head.claim("first")
    await head.after(1)
    head.silent.add("first")
    assert await head.after(4) == {} and head.hosts(head.now)[0].away_for == 4
    head.claim("second")
    assert await head.after(1, serving=True) == await head.after(30) == {"first": "dead"}
    assert await head.after(1, serving=True) == {"second": "running"}


async def test_a_worker_with_the_ranks_of_an_earlier_launch_proves_nothing_and_gives_way():
    head = Head()
    head.stale.add("old")
    head.claim("old")
    assert await head.after(1) == {}
    head.claim("new")
    assert await head.after(1) == {"new": "running"}


async def test_a_child_does_not_become_part_of_a_launch_that_has_served_without_it():
    class Ended:
        pid, status = None, -9

    worker = Worker(RestartSettings(), Ended(), None)
    worker.state = WorkerState("earlier")
    assert (await worker.obey(NodeOrder("present", has_served=True))).launch == "earlier"
