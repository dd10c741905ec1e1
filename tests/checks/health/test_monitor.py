"""The monitor in this process, against an engine on a real socket whose answers a test can hold."""

import asyncio
import contextlib
import subprocess
import sys
import time
from collections import Counter

import pytest
from aiohttp import web
from prometheus_client import CollectorRegistry
from structlog.testing import capture_logs

from sglang_watchdog.checks.health.assessment import HealthReason, State
from sglang_watchdog.checks.health.metrics import HealthMetrics
from sglang_watchdog.checks.health.monitor import Hooks, Monitor
from sglang_watchdog.checks.health.settings import EngineHealthSettings, HealthSettings
from sglang_watchdog.common.traffic import Traffic
from sglang_watchdog.engine.client import EngineClient
from sglang_watchdog.engine.roles import Role
from support.waiting import eventually, free_port

# It polls ten times a second, and no delay on a loaded machine can pass for a wedge.
SETTINGS = HealthSettings(suspect_after=0.3, wedged_after=120, canary_interval=0.1)


def loads(ranks=1, decoded=0):
    rank = {"timestamp": time.time(), "num_running_reqs": 2, "num_waiting_reqs": 0}
    return {"loads": [rank | {"dp_rank": n, "decode_moments": [decoded]} for n in range(ranks)]}


class Engine:
    """`routes` gives each path's answer: a document, a function that makes one, or a status."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.calls = Counter()
        self.routes = {
            "/model_info": {"model_path": "first", "disaggregation_mode": "null"},
            "/v1/models": {"data": [{"id": "m"}]},
            "/server_info": {"version": "1", "tp_size": 1},
            "/v1/loads": loads,
            "/generate": {"text": "a"},
        }
        self._holds = {}
        self._runner = None

    async def start(self):
        self._runner = web.ServerRunner(web.Server(self._answer), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def stop(self):
        await self._runner.cleanup()

    async def hold(self, path, answer):
        """Wait for the next request for `path`. Setting the returned event sends it `answer`."""
        self._holds[path] = answer, (release := asyncio.Event())
        await eventually(lambda: path not in self._holds, what=f"a request for {path}")
        return release

    async def called(self, path, times):
        """Wait for this many more requests for `path`."""
        wanted = self.calls[path] + times
        await eventually(lambda: self.calls[path] >= wanted, what=f"requests for {path}")

    async def _answer(self, request):
        self.calls[request.path] += 1
        answer = self.routes.get(request.path, 404)
        if request.path in self._holds:
            answer, release = self._holds.pop(request.path)
            await release.wait()
        if isinstance(answer, int):
            return web.Response(status=answer)
        return web.json_response(answer() if callable(answer) else answer)


class RecordingMonitor(Monitor):
    """A monitor that records what its hooks are given."""

    def __init__(self, engine, **own):
        self.changes, self.starts = [], []
        hooks = Hooks(Traffic, dict, self.changes.append, lambda *start: self.starts.append(start))
        client, metrics = EngineClient(engine.url, None), HealthMetrics(CollectorRegistry())
        super().__init__("e", client, SETTINGS, EngineHealthSettings(**own), metrics, hooks)

    @contextlib.asynccontextmanager
    async def running(self):
        task = asyncio.create_task(self.run())
        try:
            yield self
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def reaches(self, state):
        await eventually(lambda: self.assessment.state is state, what=f"the state {state}")

    async def announces(self, starts):
        await eventually(lambda: len(self.starts) == starts, what="the engine's start")


@pytest.fixture
async def engine():
    engine = Engine()
    await engine.start()
    yield engine
    await engine.stop()


@pytest.fixture
async def monitor(engine):
    async with RecordingMonitor(engine).running() as monitor:
        await monitor.announces(1)
        yield monitor


async def test_an_engine_that_answers_a_canary_is_healthy_and_is_announced_once(engine, monitor):
    await engine.called("/v1/loads", 3)
    await monitor.reaches(State.HEALTHY)
    ((identity, version, arguments),) = monitor.starts
    assert (identity.model_path, version, arguments) == ("first", "1", {"tp_size": 1})
    assert monitor.served
    assert monitor.load() == {"state": "healthy", "running": 2, "waiting": 0}


async def test_a_launch_and_its_failure_show_at_once(monitor):
    monitor.launched(None)
    assert monitor.assessment.state is monitor.changes[-1].state is State.STARTING
    assert not monitor.served and monitor.load() == {"state": "starting"}
    monitor.launch_failed()
    assert monitor.assessment.reason is monitor.changes[-1].reason is HealthReason.PROCESS_GONE


async def test_of_several_launches_in_a_row_only_the_last_is_probed(engine, monitor):
    for _ in range(3):
        monitor.launched(None)
    await monitor.announces(2)
    await engine.called("/v1/loads", 3)
    assert engine.calls["/model_info"] == len(monitor.starts) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("launched", "state"), [(False, State.SUSPECT), (True, State.STARTING)])
async def test_counters_prove_service_only_in_an_engine_that_was_there_first(
    engine, launched, state
):
    engine.routes |= {"/v1/loads": lambda: loads(decoded=1000), "/generate": 500}
    monitor = RecordingMonitor(engine)
    if launched:
        monitor.launched(None)
    async with monitor.running():
        await engine.called("/generate", 8)
        await monitor.reaches(state)


async def test_a_port_that_opens_again_is_a_new_launch(engine, monitor):
    await engine.stop()
    await monitor.reaches(State.DOWN)
    engine.routes["/model_info"]["model_path"] = "second"
    await engine.start()
    await monitor.announces(2)
    states = [change.state for change in monitor.changes]
    assert states[states.index(State.DOWN) + 1] is State.STARTING
    assert monitor.starts[1][0].model_path == "second"


async def test_after_reprobe_only_a_new_canary_counts_as_service(engine, monitor):
    await engine.hold("/generate", {"text": "never sent"})
    monitor.reprobe()
    assert not monitor.served
    await eventually(lambda: monitor.served)
    assert len(monitor.starts) == 1


@pytest.mark.parametrize(
    ("path", "late"),
    [
        ("/model_info", {"model_path": "old", "disaggregation_mode": "prefill"}),
        ("/v1/loads", loads(ranks=4)),
        ("/generate", {"text": "a"}),
        ("/server_info", {"version": "old"}),
    ],
)
async def test_a_late_answer_from_a_replaced_launch_changes_nothing(engine, path, late):
    async with RecordingMonitor(engine).running() as monitor:
        release = await engine.hold(path, late)
        monitor.launched(None)
        monitor.starts.clear()
        engine.routes["/generate"] = 503
        release.set()
        await engine.called("/generate", 3)
        seen = monitor.described()
        assert (seen.state, seen.role) == (State.STARTING, Role.REGULAR)
        assert len(seen.evidence["ranks"]) == 1 and not monitor.starts


@pytest.mark.slow
async def test_a_late_report_of_a_replaced_launch_do_not_condemn_the_new_one(engine):
    engine.routes["/api/node"] = {"host": "other", "launch": ""}
    engine.routes["/api/stacks"] = {"stacks": []}
    async with RecordingMonitor(
        engine, workers=[engine.url], worker_token="t"
    ).running() as monitor:
        await monitor.announces(1)
        engine.routes["/generate"] = 503
        dead = [{"name": "scheduler_TP1", "pid": 9, "status": "dead"}]
        release = await engine.hold("/api/node", {"host": "other", "launch": "", "processes": dead})
        monitor.workers.order_new_launch()
        monitor.launched(None)
        release.set()
        await engine.called("/generate", 5)
        assert monitor.described().evidence["processes"] == []


@pytest.mark.slow
async def test_evidence_that_is_being_collected_at_a_restart_is_the_old_engines(engine):
    engine.routes["/api/node"] = {"host": "other", "launch": ""}
    engine.routes["/api/stacks"] = {"stacks": []}
    async with RecordingMonitor(
        engine, workers=[engine.url], worker_token="t"
    ).running() as monitor:
        await monitor.announces(1)
        monitor.settings = SETTINGS.model_copy(update={"stacks": False})
        engine.routes["/generate"] = 503
        await monitor.reaches(State.SUSPECT)
        stack = {"name": "scheduler_TP1", "frames": ["f (a.py:1)"]}
        engine.routes["/api/stacks"] = {"stacks": [stack]}
        monitor.settings = SETTINGS
        asyncio.get_running_loop().call_soon(monitor.launched, None)
        assert (await monitor.collect_evidence()).state is State.SUSPECT
        assert monitor.described().evidence["stacks"] == []


async def test_the_log_the_canary_form_and_the_expected_ranks_outlive_a_launch(engine):
    engine.routes |= {"/generate": 404, "/v1/chat/completions": {"choices": []}}
    engine.routes["/server_info"] = {"tp_size": 2, "nnodes": 2}
    async with RecordingMonitor(engine).running() as monitor:
        await monitor.announces(1)
        monitor.log.feed(b"CUDA error: an illegal memory access\n")
        monitor.launched(None)
        evidence = monitor.described().evidence
        assert "cuda" in evidence["log_signs"] and evidence["unseen_ranks"] == "2 of 2"
        await monitor.announces(2)
        assert engine.calls["/generate"] == 2  # Once with text, and once with token ids.


async def test_a_note_is_logged_once_and_not_at_every_launch(engine):
    with capture_logs() as logs:
        async with RecordingMonitor(engine).running() as monitor:
            await monitor.announces(1)
            monitor.launched(None)
            await monitor.announces(2)
    assert sum("processes cannot be seen" in entry["event"] for entry in logs) == 1


async def test_a_probe_that_raises_is_run_again(engine):
    def fail_once(_):
        del monitor.client.identify
        raise RuntimeError("a bug")

    monitor = RecordingMonitor(engine)
    monitor.client.identify = fail_once
    with capture_logs() as logs:
        async with monitor.running():
            await monitor.reaches(State.HEALTHY)
    assert [entry["event"] for entry in logs].count("a probe failed") == 1


@pytest.fixture
def start_server(tmp_path):
    """Starts a process that has an engine's command line and never opens a port."""
    started = []

    def start():
        program = "import time; time.sleep(120)  # sglang.launch_server"
        started.append(subprocess.Popen([sys.executable, "-S", "-c", program, tmp_path]))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


async def test_a_loading_engine_is_followed_by_its_command_line_until_none_is_left(start_server):
    async def is_followed(server):
        await eventually(lambda: [process.pid for process in monitor.processes] == [server.pid])

    monitor, child = RecordingMonitor(Engine()), start_server()
    monitor.launched(child.pid)
    async with monitor.running():
        await is_followed(child)
        child.kill()
        await asyncio.sleep(0.02)  # Start times are compared in clock ticks of 10 ms.
        monitor.launched(None)
        await is_followed(second := start_server())
        await asyncio.sleep(0.02)
        third = start_server()
        second.kill()
        await is_followed(third)
        third.kill()
        await monitor.reaches(State.DOWN)
    assert monitor.assessment.summary == "It ended before it had served."
