"""The wait for GPU memory after a kill, against a stand-in for `nvidia-smi`."""

import asyncio
import os
import subprocess
from types import SimpleNamespace

import pytest

from sglang_watchdog.checks.health.assessment import State
from sglang_watchdog.engine.processes import EngineProcess
from sglang_watchdog.recovery import release, replacement
from sglang_watchdog.recovery.policy import Decision, DecisionReason
from sglang_watchdog.recovery.settings import RestartSettings
from support.waiting import eventually
from support.weight_cache import WeightCache

# Linux gives out no pid above 2 ** 22, so neither of these runs here.
OLD_RANK, HOST_PID = 2**22 + 1, 2**22 + 2


class FakeGpu:
    """The only GPU, as a stand-in for `nvidia-smi` shows it."""

    def __init__(self, folder):
        self._folder = folder
        (folder / "readings").touch()
        (folder / "nvidia-smi").write_text(
            f"#!/bin/sh\ncd {folder}\n"
            "case $1 in --query-gpu*) cat card; echo >> readings;; *) cat users;; esac\n"
        )
        (folder / "nvidia-smi").chmod(0o755)

    def show(self, used, users):
        """Set the MiB in use, and the MiB of each process that the driver lists."""
        rows = "".join(f"GPU-a, {pid}, {mib}\n" for pid, mib in users.items())
        for name, text in (("card", f"GPU-a, 0, 0, 0, 70, 700, {used}\n"), ("users", rows)):
            (self._folder / "new").write_text(text)
            (self._folder / "new").replace(self._folder / name)

    async def keeps_waiting(self, task, readings):
        """Whether the task reads the GPU this many more times, and has not ended."""
        counter = self._folder / "readings"
        enough = counter.stat().st_size + readings
        await eventually(lambda: task.done() or counter.stat().st_size >= enough)
        return not task.done()


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return FakeGpu(tmp_path)


def start_waiting():
    old = [EngineProcess("scheduler", OLD_RANK, 1)]
    monitor = SimpleNamespace(
        processes=old, assessment=SimpleNamespace(state=State.WEDGED), has_served=True
    )
    engine = SimpleNamespace(monitor=monitor, restart=RestartSettings(), upstream="")
    killed = replacement.Replacement(engine, Decision(DecisionReason.MANUAL, ""))
    return asyncio.create_task(killed.wait_until_released(port=False))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("used", "users"),
    [
        pytest.param(70000, {OLD_RANK: 69500}, id="its own pid"),
        pytest.param(70000, {HOST_PID: 69500}, id="the host's pid"),
        pytest.param(70000, {}, id="no pid"),
        pytest.param("[N/A]", {HOST_PID: 69500}, id="no total"),
        pytest.param(70000, {HOST_PID: 39500, os.getpid(): 30000}, id="beside a tenant"),
    ],
)
async def test_the_wait_lasts_until_the_old_engines_memory_is_free(gpu, used, users):
    gpu.show(used, users)
    waiting = start_waiting()
    assert await gpu.keeps_waiting(waiting, 3)
    gpu.show(500, {})
    assert not await gpu.keeps_waiting(waiting, 3)


async def test_a_tenant_that_is_seen_to_run_is_not_waited_for(gpu):
    gpu.show(70000, {os.getpid(): 69500})
    assert not await gpu.keeps_waiting(start_waiting(), 2)


@pytest.mark.parametrize(("pid", "gives_up"), [(HOST_PID, True), (OLD_RANK, False)])
async def test_only_memory_of_an_unknown_owner_is_given_up_on(gpu, monkeypatch, pid, gives_up):
    monkeypatch.setattr(release, "UNKNOWN_OWNER_WAIT", 0.1)
    gpu.show(70000, {pid: 69500})
    waiting = start_waiting()
    assert await gpu.keeps_waiting(waiting, 4) != gives_up
    waiting.cancel()


@pytest.mark.slow
async def test_beside_a_weight_cache_daemon_the_wait_ends_when_memory_stops_falling(gpu, tmp_path):
    cache = WeightCache(tmp_path)
    with subprocess.Popen(cache.command) as daemon:
        try:
            await eventually(cache.worker, 10)
            gpu.show(70000, {})
            waiting = start_waiting()
            for used in (65000, 60000, 55000, 50000, 40000):
                assert await gpu.keeps_waiting(waiting, 2)
                gpu.show(used, {})
            assert not await gpu.keeps_waiting(waiting, 10)
        finally:
            daemon.kill()
