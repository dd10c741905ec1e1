"""The real `Recovery`, policy and outage tracker in one event loop, with stand-ins around them."""

import asyncio
import contextlib
import math
import time
from dataclasses import replace
from types import SimpleNamespace

from prometheus_client import CollectorRegistry

from sglang_watchdog.checks.cache.reads import tally
from sglang_watchdog.checks.health.assessment import Assessment, HealthReason, RankAssessment, State
from sglang_watchdog.common.traffic import OpenRequest, Traffic
from sglang_watchdog.incidents.outages import OutageTracker
from sglang_watchdog.recovery.interfaces import EngineHandles
from sglang_watchdog.recovery.metrics import RecoveryMetrics
from sglang_watchdog.recovery.policy import SupervisorStatus
from sglang_watchdog.recovery.restarters.base import Restarter, Supervision
from sglang_watchdog.recovery.service import Recovery
from sglang_watchdog.recovery.settings import RecoverySettings, RestartSettings

from .waiting import eventually


def _one_rank(state, reason, proven=False):
    return Assessment(state, reason, reason, proven, ranks=(RankAssessment(0, state, reason, ""),))


IDLE = _one_rank(State.HEALTHY, HealthReason.IDLE)
WORKING = _one_rank(State.HEALTHY, HealthReason.PROGRESS)
SUSPECT = _one_rank(State.SUSPECT, HealthReason.NO_PROGRESS)
WEDGED = _one_rank(State.WEDGED, HealthReason.PROCESS_STOPPED, proven=True)
UNPROVEN_WEDGE = _one_rank(State.WEDGED, HealthReason.NO_PROGRESS)
ONE_RANK_WEDGED = replace(WEDGED, ranks=(*WEDGED.ranks, replace(IDLE.ranks[0], dp_rank=1)))
DOWN = Assessment(State.DOWN, HealthReason.PROCESS_GONE, "Its process has exited.", True)
STARTING = Assessment(State.STARTING, HealthReason.NOT_SERVED_YET, "It has not served yet.")


def open_request(age=0.0):
    return OpenRequest(time.monotonic() - age, None, True, False, None, 100, False)


class CountingRestarter(Restarter):
    """Counts restarts. `action` is what a restart does; by default it does nothing."""

    name = "stand_in"

    def __init__(self):
        self.restarts = 0
        self.action = None
        self.supervisor = SupervisorStatus.UNKNOWN

    async def restart(self, replacement):
        self.restarts += 1
        if self.action:
            await self.action(replacement)
        return "done"

    async def check(self):
        return "allowed"

    async def supervision(self):
        return Supervision(self.supervisor)


class Engine:
    """One engine's monitor, relay and probes, as recovery sees them. The test sets their state."""

    def __init__(self, name, on_change):
        self.name, self._on_change = name, on_change
        self.restarter = CountingRestarter()
        self.assessment, self.has_served = STARTING, True
        self.processes, self.requests, self.abandoned = (), [], []
        self.held = self.spiking = False
        self.flushes = self.traffic_reads = self.unsalted = 0
        self.corruption, self.reads = None, []
        self.carries_clients, self.bypassed, self.limit = True, False, None

    def become(self, assessment):
        self.assessment = assessment
        self._on_change(self.name, assessment)

    def handles(self, restart):
        return EngineHandles(
            self.name,
            "http://127.0.0.1:1",  # Only an engine without `processes` would be looked for here.
            restart,
            self,
            self,
            lambda: self.save_evidence(),
            lambda: self.spiking,
            lambda: 0.02,
            self,
            lambda: None,
        )

    async def save_evidence(self):
        pass

    @property
    def served(self):
        return self.assessment.ready

    blocked_at = -math.inf
    workers = SimpleNamespace(order_new_launch=tuple)

    def launched(self, pid):
        self.become(STARTING)

    def launch_failed(self):
        self.become(DOWN)

    def reprobe(self):
        pass

    async def may_be_starting(self):
        return True

    async def flush_cache(self):
        self.flushes += 1

    def traffic(self):
        self.traffic_reads += 1
        return Traffic(tuple(self.requests))

    def hold(self, on):
        self.held = on

    def cap(self, limit):
        self.limit = limit

    def bypass_cache(self, on):
        self.bypassed = on

    def tally(self, since):
        return tally(read for read in self.reads if read.at >= since)

    async def burst(self):
        return tally(())

    def abandon(self, opened_before):
        self.abandoned.append(opened_before)


class Process:
    """An engine's server process. `status()` takes `answers` in turn, and repeats the last."""

    name, pid = "server", 0

    def __init__(self, *answers):
        self.answers = list(answers)

    def status(self):
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        if isinstance(answer, Exception):
            raise answer
        return answer

    def age(self):
        return 86400.0

    def send_signal(self, number):
        self.status()


class Ledger:
    """Keeps the incidents. The real ledger pages each one that is opened."""

    def __init__(self):
        self.incidents = []

    def open(self, kind, engine, **fields):
        now = time.time()
        incident = SimpleNamespace(
            kind=kind, engine=engine, id="id", summary="", began_at=now, is_open=True, **fields
        )
        self.incidents.append(incident)
        return incident

    def unresolved(self, engine, *kinds):
        found = [each for each in self.incidents if each.is_open and each.engine == engine]
        return [each for each in found if not kinds or each.kind in kinds]

    def resolve(self, incident, resolution):
        incident.is_open = False

    def set_action(self, incident, action):
        incident.action = action

    def note(self, incident, kind, text):
        pass

    def announce(self, incident):
        pass


class Rig:
    def __init__(self, state_dir, names, settings):
        self.events, self.ledger = [], Ledger()
        self.engines = {name: Engine(name, self._on_change) for name in names}
        self._trackers = {name: OutageTracker(name, self.ledger) for name in names}
        handles = [engine.handles(RestartSettings()) for engine in self.engines.values()]
        self.registry = CollectorRegistry()
        metrics = RecoveryMetrics(self.registry)
        self.recovery = Recovery(handles, settings, state_dir, metrics, self._on_event)
        for name, engine in self.engines.items():
            self.recovery.engines[name].restarter = engine.restarter
            engine.processes = (Process("running"),)
            engine.become(IDLE)

    def __getitem__(self, name):
        return self.engines[name]

    def kinds(self, name):
        return [event.kind for event in self.events if event.engine == name]

    def paged(self):
        return [(incident.engine, incident.kind) for incident in self.ledger.incidents]

    async def wait_event(self, name, kind):
        await eventually(lambda: kind in self.kinds(name), 5, f"{kind} of {name}")

    async def wait_decision(self, name, code):
        await eventually(lambda: self.recovery.status(name)["decision_code"] == code, 5, code)

    async def wait_until_done(self, name):
        await eventually(lambda: not self.recovery.status(name)["restarting"], 5, "the action")

    def _on_change(self, name, assessment):
        self._trackers[name].on_assessment(assessment)
        self.recovery.on_assessment(name, assessment)

    def _on_event(self, event):
        self.events.append(event)
        self._trackers[event.engine].on_recovery(event)


@contextlib.asynccontextmanager
async def running(state_dir, names="a", **settings):
    """`async with running(tmp_path, "ab") as rig`: each letter is an engine, and all are idle.

    Several engines form one group, in the order given.
    """
    defaults = {"down_grace": 0, "groups": [list(names)] if len(names) > 1 else []}
    rig = Rig(state_dir, names, RecoverySettings(**defaults | settings))
    loop = asyncio.create_task(rig.recovery.run())
    try:
        yield rig
    finally:
        loop.cancel()
        await rig.recovery.stop(0)
