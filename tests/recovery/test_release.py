"""The wait for GPU memory after a kill, against a stand-in for `nvidia-smi`."""

import asyncio
import os
import subprocess
from types import SimpleNamespace

import pytest

from sglang_watchdog.checks.health.assessment import State
from sglang_watchdog.engine.processes import EngineProcess
from sglang_watchdog.recovery import replacement
from sglang_watchdog.recovery.policy import Decision, DecisionReason
from sglang_watchdog.recovery.settings import RestartSettings
from support.waiting import eventually
from support.weight_cache import WeightCache

# Linux gives out no pid above 2 ** 22, so neither of these runs here.
OLD_RANK, HOST_PID = 2**22 + 1, 2**22 + 2


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """Sets the MiB in use on the only GPU, and the MiB of each process that the driver lists."""
    (tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\ncd {tmp_path}\ncase $1 in --query-gpu*) cat card;; *) cat users;; esac\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def show(used, users):
        rows = "".join(f"GPU-a, {pid}, {mib}\n" for pid, mib in users.items())
        for name, text in (("card", f"GPU-a, 0, 0, 0, 70, 700, {used}\n"), ("users", rows)):
            (tmp_path / "new").write_text(text)
            (tmp_path / "new").replace(tmp_path / name)

    return show


def start_waiting():
    old = [EngineProcess("scheduler", OLD_RANK, 1)]
    monitor = SimpleNamespace(
        processes=old, assessment=SimpleNamespace(state=State.WEDGED), has_served=True
    )
    engine = SimpleNamespace(monitor=monitor, restart=RestartSettings(), upstream="")
    killed = replacement.Replacement(engine, Decision(DecisionReason.MANUAL, ""))
    return asyncio.create_task(killed.wait_until_released(port=False))


async def ends_within(task, seconds):
    return bool((await asyncio.wait([task], timeout=seconds))[0])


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
    gpu(used, users)
    waiting = start_waiting()
    assert not await ends_within(waiting, 0.6)
    gpu(500, {})
    assert await ends_within(waiting, 5)


async def test_a_tenant_that_is_seen_to_run_is_not_waited_for(gpu):
    gpu(70000, {os.getpid(): 69500})
    assert await ends_within(start_waiting(), 5)


@pytest.mark.parametrize(("pid", "gives_up"), [(HOST_PID, True), (OLD_RANK, False)])
async def test_only_memory_of_an_unknown_owner_is_given_up_on(gpu, monkeypatch, pid, gives_up):
    monkeypatch.setattr(replacement, "UNKNOWN_OWNER_WAIT", 0.1)
    gpu(70000, {pid: 69500})
    waiting = start_waiting()
    assert await ends_within(waiting, 5 if gives_up else 1) == gives_up
    waiting.cancel()


@pytest.mark.slow
async def test_beside_a_weight_cache_daemon_the_wait_ends_when_memory_stops_falling(gpu, tmp_path):
    cache = WeightCache(tmp_path)
    with subprocess.Popen(cache.command) as daemon:
        try:
            await eventually(cache.worker, 10)
            gpu(70000, {})
            waiting = start_waiting()
            for used in (65000, 60000, 55000, 50000, 40000):
                assert not await ends_within(waiting, 0.4)
                gpu(used, {})
            assert await ends_within(waiting, 4)
        finally:
            daemon.kill()
