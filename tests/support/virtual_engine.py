"""The real monitor and policy on a virtual clock, so that default limits take no time to test.

Only the edges are replaced: the engine's HTTP answers, and the readings of processes and GPUs.
"""

import asyncio
import contextlib
import dataclasses
import json
from collections import Counter

import pytest
from msgspec import structs
from prometheus_client import CollectorRegistry

from sglang_watchdog.checks.health.metrics import HealthMetrics
from sglang_watchdog.checks.health.monitor import Hooks, Monitor
from sglang_watchdog.checks.health.probes import gpu_watch
from sglang_watchdog.checks.health.probes.worker_messages import HostGpus
from sglang_watchdog.checks.health.settings import EngineHealthSettings, HealthSettings
from sglang_watchdog.common.http import ConnectionFailure
from sglang_watchdog.common.traffic import OpenRequest, Traffic
from sglang_watchdog.engine import processes, stacks
from sglang_watchdog.engine.client import Answer, EngineClient
from sglang_watchdog.engine.gpu import Gpu
from sglang_watchdog.engine.gpu_faults import KernelLog
from sglang_watchdog.engine.processes import EngineProcess, ProcessStatus, ProcessTree
from sglang_watchdog.engine.stacks import Stack
from sglang_watchdog.engine.usage import ProcessUsage
from sglang_watchdog.recovery.history_record import RestartHistory
from sglang_watchdog.recovery.policy import Situation, decide
from sglang_watchdog.recovery.settings import RecoverySettings

from .virtual_loop import VirtualLoop

LATE, DROPPED = "late", "dropped"
"""What a route can do, besides giving its real answer (None) or a status."""
CANARY = "canary"
H100 = {"idle": (0, 0, 75), "spinning": (100, 0, 115), "working": (100, 55, 520)}
"""Use, memory traffic and power in each state."""
LOOP = {"frames": [["broadcast", "torch/distributed/distributed_c10d.py"]], "host": "turning"}


class VirtualEngine(EngineClient):
    """A scenario changes the attributes, and lets time pass with `wait`."""

    def __init__(self, titles=("scheduler_TP0", "scheduler_TP1"), health=None, **arguments):
        self.url, self.api_key = "http://127.0.0.1:1", None
        self.arguments = {"tp_size": len(titles)} | arguments
        self.ranks = dict.fromkeys(titles, LOOP | {"gpu": "working"})
        self.server = LOOP
        self.card, self.power_limit, self.memory_mib = H100, 700, 70000
        self.gpu_pid_offset, self.other_gpus, self.gpu_faults = 0, [], []
        self.stacks_readable = True
        self.dp_size = arguments.get("dp_size", 1)
        self.routes, self.calls, self.canaries = {}, Counter(), []
        self.hung = self.counters_move = self.streaming = False
        self.timestamps = self.has_tokenizer = True
        self.load = {"num_running_reqs": 0, "num_waiting_reqs": 0}
        self.requests, self.admin_calls, self.peers = [], [], {}
        self.routers, self.command = tuple, ()
        self.last_output = self.last_failure = self.restarted_at = None
        self.changes, self.registry = [], CollectorRegistry()
        self._health = HealthSettings(**health or {})
        self.recovery = RecoverySettings()
        self._beat = self._decoded = 0.0

    def play(self, scenario, **own):
        """Run `scenario(self)`, and return its result."""
        with (
            pytest.MonkeyPatch.context() as patch,
            asyncio.Runner(loop_factory=VirtualLoop) as run,
        ):
            self.now = run.get_loop().time
            patch.setattr(processes, "find_engine", lambda _: self._tree())
            patch.setattr(processes, "find_successor", self._successor)
            patch.setattr(processes, "process_tree", lambda *_, **__: self._tree())
            patch.setattr(EngineProcess, "status", lambda _: ProcessStatus.RUNNING)
            patch.setattr(stacks, "sample", self._sample)
            patch.setattr(gpu_watch, "read_host_gpus", self._gpus)
            patch.setattr(KernelLog, "read", lambda *_: [])
            return run.run(self._play(scenario, EngineHealthSettings(**own)))

    async def _play(self, scenario, own):
        hooks = Hooks(self._traffic, lambda: self.peers, self.changes.append, lambda *_: None)
        hooks = dataclasses.replace(hooks, routers=lambda: self.routers())
        metrics = HealthMetrics(self.registry)
        self.monitor = Monitor("e", self, self._health, own, metrics, hooks, self.now)
        task = asyncio.create_task(self.monitor.run())
        try:
            return await scenario(self)
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def wait(self, seconds):
        """Let this much time pass, or less if the policy restarts the engine."""
        end = self.now() + seconds
        while self.now() < end and self.restarted_at is None:
            await asyncio.sleep(0.25)
            if self.streaming:
                self.last_output = self.now()
                self.requests[0] = structs.replace(self.requests[0], last_output=self.now())
            found = self.monitor.assessment
            situation = Situation(
                found.state,
                found.proven,
                found.stalled_for,
                found.still_for,
                down_for=found.stalled_for,
                restartable=found.restartable,
                step_limit=found.step_limit,
            )
            if decide(situation, RestartHistory(), self.recovery, self.now()).remedy:
                self.restarted_at = self.now()

    def send(self, *, streamed=False):
        self.requests.append(OpenRequest(self.now(), None, streamed, False, None, 100, False))

    async def serve(self, seconds=10):
        self.send(streamed=True)
        self.streaming = True
        await self.wait(seconds)

    async def hang(self, ranks=None, seconds=2000):
        """Stop, with the ranks as given. Returns the seconds until the restart, or None."""
        began = self.now()
        self.hung, self.streaming = True, False
        self.ranks = ranks or self.ranks
        await self.wait(seconds)
        return self.restarted_at and self.restarted_at - began

    @property
    def states(self):
        return {change.state.value for change in self.changes}

    def metric(self, name):
        return self.registry.get_sample_value(f"sglang_watchdog_{name}", {"engine": "e"})

    # The edges.

    def reopen(self):
        pass

    async def close(self):
        pass

    async def call(self, path, body=None, *, timeout=5.0, method="", headers=None):
        route = CANARY if body else path
        self.calls[route] += 1
        await asyncio.sleep(0.01)
        fault = self.routes.get(route, self.routes.get("*"))
        blocked = route in (CANARY, "/server_info") or (
            route == "/v1/loads" and not self.timestamps
        )
        if body:
            self.canaries.append((self.now(), body))
        if fault == LATE or (fault is None and blocked and self.hung):
            await asyncio.sleep(timeout or 1e9)
            return Answer(failure=ConnectionFailure.SILENT)
        if fault == DROPPED:
            return Answer(failure=ConnectionFailure.DROPPED)
        answer = fault or (self._canary(body) if body else self._page(path))
        return (
            Answer(answer) if isinstance(answer, int) else Answer(200, json.dumps(answer).encode())
        )

    def _canary(self, body):
        if body.get("routed_dp_rank", 0) >= self.dp_size:
            return 400
        return (
            {"text": "a"}
            if self.has_tokenizer or "input_ids" in body
            else 400
            if "text" in body
            else 500
        )

    def _page(self, path):
        self._beat = self._beat if self.hung else self.now()
        self._decoded += 1000 * (self.counters_move or self.streaming)
        rank = self.load | {"decode_moments": [self._decoded], "total_prefill_uncached_tokens": 0}
        rank = rank | {"timestamp": self._beat} if self.timestamps else self.load
        return {
            "/v1/loads": {"loads": [rank | {"dp_rank": n} for n in range(self.dp_size)]},
            "/model_info": {"model_path": "m", "disaggregation_mode": "null"},
            "/v1/models": {"data": [{"id": "m"}]},
            "/server_info": self.arguments,
            "/health": 503 if self.hung else {},
            "/health_generate": 503 if self.hung else {},
        }.get(path, 404)

    def _traffic(self):
        return Traffic(
            tuple(self.requests),
            self.last_output,
            admin_calls=tuple(self.admin_calls),
            last_failure=self.last_failure,
        )

    def _tree(self):
        names = enumerate(["server", *self.ranks], 100)
        return ProcessTree(
            tuple(EngineProcess(name, pid, 1) for pid, name in names), True, launcher=self.command
        )

    def _successor(self, old, *_):
        return ProcessTree() if old.processes else self._tree()

    def _sample(self, found, frames=True, network=False):
        self.calls["py-spy"] += 1
        return [self._stack(each, frames and self.stacks_readable) for each in found]

    def _stack(self, process, readable):
        rank, now = self.ranks.get(process.name, self.server), self.now()
        host = rank["host"]
        line = int(now * 1000) if host == "python" else 1
        frames = tuple(f"{name} ({file}:{line})" for name, file in rank["frames"] if readable)
        burns = host in ("spinning", "gil", "python")
        usage = ProcessUsage(
            now,
            sleeps=None if burns else 7 if host == "asleep" else int(now * 1000),
            running={process.pid: 7} if burns else {},
            cpu_seconds=now * (burns or "thread_works" in rank),
            bytes_read=int(now * rank.get("reads", 0)),
            compiler=rank.get("compiler"),
        )
        holds_gil = readable and host in ("gil", "python")
        return Stack(process.name, frames=frames, holds_gil=holds_gil, pid=process.pid, usage=usage)

    def _gpus(self, _, faults):
        self.calls["nvidia-smi"] += 1
        states = [*(rank["gpu"] for rank in self.ranks.values()), *self.other_gpus]
        gpus = [
            Gpu(
                f"GPU-{index}",
                str(index),
                *self.card[state],
                self.power_limit,
                self.memory_mib,
                {101 + index + self.gpu_pid_offset: self.memory_mib},
            )
            for index, state in enumerate(states if self.card else ())
        ]
        return HostGpus(gpus, self.gpu_faults if faults else None)
