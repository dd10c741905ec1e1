"""A spike and a corruption through the incident service, to receivers on loopback."""

import asyncio
import contextlib
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from sglang_watchdog.api import inspect_text
from sglang_watchdog.checks.cache.reads import Corruption, Fault, ReadCounts, Source
from sglang_watchdog.checks.rates.settings import SpikeSettings
from sglang_watchdog.common.errors import Unavailable
from sglang_watchdog.common.traffic import RequestMeta
from sglang_watchdog.engine.roles import Role
from sglang_watchdog.engine.topology import Placement, Topology
from sglang_watchdog.forensics.report.document import write_report
from sglang_watchdog.incidents import ledger, service
from sglang_watchdog.incidents.diagnosis import describe_probes
from sglang_watchdog.paging.settings import PagingSettings
from sglang_watchdog.recovery.interfaces import EventKind, RecoveryEvent
from sglang_watchdog.store.reader import Store
from sglang_watchdog.store.settings import CaptureSettings
from support.clients import WITH_TOOLS, block, dsml
from support.receiver import Receiver
from support.waiting import eventually

ENGINES = ("router", "prefill", "other")
PLACEMENTS = dict(
    zip(ENGINES, map(Placement, (Role.ROUTER, Role.PREFILL, Role.REGULAR)), strict=True)
)
LEAK = block(dsml("read", path="a"))
META = RequestMeta("chat", 1, None, False, b"")
NO_PATTERN = {"causes": [], "overall": {"bad": 10}, "more_needed": 60}


class Probes:
    corruption = unavailable = not_audited = None
    reads_anything = True
    audits = SimpleNamespace(of_bad_responses=lambda since: [], last_skip="")

    def tally(self, since):
        return ReadCounts(cached=30, uncached=10)

    def resume(self, corruption):
        self.corruption = corruption

    async def burst(self):
        await asyncio.Event().wait()  # No page may wait for it.


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(service, "JUDGE_INTERVAL", 0.01)
    monkeypatch.setattr(ledger, "ACTION_WAIT", 0.01)
    monkeypatch.setattr(ledger, "UPDATE_GAP", 0.0)


@contextlib.asynccontextmanager
async def running(state_dir, *receivers, split=lambda engine, since: NO_PATTERN):
    options = service.IncidentOptions(
        SpikeSettings(), PagingSettings(receivers=receivers), CaptureSettings(), (), False
    )
    incidents = service.IncidentService(
        state_dir,
        dict.fromkeys(ENGINES, "http://127.0.0.1:1"),
        options,
        CollectorRegistry(),
        Topology(PLACEMENTS),
        split,
    )
    probes = {name: Probes() for name in ENGINES}
    for name in ENGINES:
        incidents.watch_probes(name, probes[name])

    def spike():
        judgement = inspect_text(LEAK, WITH_TOOLS)
        for _ in range(10):
            incidents.on_response("router", judgement, b"{}", META, dict)

    def corrupt(engine="prefill", fault=Fault.CACHE):
        found = Corruption(
            fault, "3 were wrong.", time.monotonic(), ReadCounts(20, 3), (Source.HOST,)
        )
        probes[engine].corruption = found

    def end_spike():
        incidents.reconfigure(replace(options, spikes=SpikeSettings(enabled=False)))

    await incidents.start()
    task = asyncio.create_task(incidents.run())
    try:
        yield SimpleNamespace(
            incidents=incidents,
            spike=spike,
            corrupt=corrupt,
            end_spike=end_spike,
            cure=lambda: setattr(probes["prefill"], "corruption", None),
            emit=lambda kind, text: incidents.on_recovery(RecoveryEvent("router", kind, text)),
        )
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        await incidents.close()


async def told(hook, words):
    await eventually(lambda: words in str(hook.bodies()), 10, words)


@pytest.mark.parametrize("first", ["spike", "corrupt"])
async def test_one_fault_is_one_page_across_a_restart_and_ends_with_its_last_part(tmp_path, first):
    with Receiver() as hook, Receiver() as pager:
        receivers = {"url": hook.url}, {"url": pager.url, "min_severity": "error"}
        async with running(tmp_path, *receivers) as rig:
            getattr(rig, first)()
            await eventually(hook.pages)
            getattr(rig, "corrupt" if first == "spike" else "spike")()
            await told(hook, "cure that first")
            await eventually(pager.pages)
            rig.cure()
            await told(hook, "rightly again")
            await rig.incidents.ledger.pager.drain(5)
        async with running(tmp_path, *receivers) as rig:
            assert not hook.pages(status="resolved") + pager.pages(status="resolved")
            rig.end_spike()
            await eventually(lambda: all(r.pages(status="resolved") for r in (hook, pager)))
    for receiver in hook, pager:
        stages = [page["status"] for page in receiver.pages() if page["status"] != "updated"]
        assert stages == ["firing", "resolved"]
        assert len({page["id"] for page in receiver.pages()}) == 1
    assert {page["kind"] for page in pager.pages()} == {"corruption"}


async def test_a_corruption_that_cannot_explain_a_spike_has_its_own_page(tmp_path):
    with Receiver() as hook:
        async with running(tmp_path, {"url": hook.url}) as rig:
            rig.spike()
            await eventually(hook.pages)
            rig.corrupt("other")
            await eventually(lambda: hook.pages("corruption", "firing"))
    assert not any(page["related"] for page in hook.pages())


async def test_the_page_and_its_resolve_say_what_is_in_force_and_whether_it_worked(tmp_path):
    with Receiver() as hook:
        async with running(tmp_path, {"url": hook.url}) as rig:
            rig.corrupt()
            await eventually(hook.pages)
            rig.emit(EventKind.REMEDY_APPLIED, "Bypassing the cache.")
            rig.emit(EventKind.REMEDY_CHECKED, "It has not helped.")
            rig.emit(EventKind.REMEDY_CHECKED, "It has helped.")
            await told(hook, "Bypassing the cache. It has helped.")
            rig.cure()
            [resolve] = await eventually(lambda: hook.pages(status="resolved"))
            rig.emit(EventKind.BYPASS_LIFTED, "Lifted the bypass.")
    assert resolve["action"] == "Bypassing the cache. It has helped."
    with Store.open(tmp_path) as store:
        report = write_report(store, resolve["id"]).markdown
    assert "- Bypassing the cache.\n- It has helped.\n- Lifted the bypass." in report


async def test_having_no_remedy_left_does_not_hide_the_cap(tmp_path):
    with Receiver() as hook:
        async with running(tmp_path, {"url": hook.url}) as rig:
            rig.spike()
            await eventually(hook.pages)
            rig.emit(EventKind.REMEDY_APPLIED, "Capped concurrency at 8.")
            rig.emit(EventKind.WITHHELD, "Every remedy has been tried.")
            await told(hook, "Capped concurrency at 8. Every remedy has been tried.")


async def test_updates_are_bounded_and_change_nothing_that_a_receiver_knows_a_page_by(tmp_path):
    with Receiver() as hook, Receiver() as manager, Receiver() as duty, Receiver() as spared:
        receivers = (
            {"url": hook.url},
            {"type": "alertmanager", "url": manager.url},
            {"type": "pagerduty", "url": duty.url, "routing_key": "k" * 32},
            {"type": "slack", "url": spared.url, "updates": False},
        )
        async with running(tmp_path, *receivers) as rig:
            rig.corrupt()
            await eventually(hook.pages)
            for number in range(ledger.MAX_UPDATES + 3):
                rig.emit(EventKind.REMEDY_CHECKED, f"Check {number}.")
                await asyncio.sleep(0.01)
                await rig.incidents.ledger.pager.drain(5)
            rig.cure()
            await eventually(lambda: hook.pages(status="resolved"))
            await rig.incidents.ledger.pager.drain(5)
    assert [page["update"] for page in hook.pages()] == [0, *range(1, ledger.MAX_UPDATES + 1), 0]
    assert len({seen.headers["webhook-id"] for seen in hook.requests}) == len(hook.requests)
    assert len({str(alert["labels"]) for [alert] in manager.bodies()}) == 1
    assert "Check 9." in str(manager.bodies()) and "Check 9." in str(duty.bodies())
    assert len({event["dedup_key"] for event in duty.bodies()}) == 1
    assert len(spared.bodies()) == 2


async def test_an_update_waits_in_the_outbox_behind_its_page_across_a_restart(tmp_path):
    with Receiver(default=500) as hook:
        async with running(tmp_path, {"url": hook.url}) as rig:
            rig.corrupt()
            await eventually(lambda: hook.requests)
            [incident] = rig.incidents.ledger.unresolved()
            for number in 1, 2:
                rig.emit(EventKind.REMEDY_CHECKED, f"Check {number}.")
                await eventually(lambda sent=number: incident.updates == sent)
        hook.default = 200
        async with running(tmp_path, {"url": hook.url}):
            await told(hook, "Check 2.")
    assert [(page["status"], page["update"]) for page in hook.pages()] == [
        ("firing", 0),
        ("updated", 2),
    ]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (Fault.CACHE, "Start without --enable-hierarchical-cache"),
        (Fault.TRANSFER, "--disaggregation-transfer-backend"),
        (Fault.COMPUTATION, "Bypassing the cache will not help"),
        (Fault.KV_CANARY, "`kv_canary violation` line"),
    ],
)
async def test_the_report_fits_the_fault(tmp_path, fault, words):
    async with running(tmp_path) as rig:
        rig.incidents.on_engine_start("prefill", "1", {"enable_hierarchical_cache": True})
        rig.corrupt(fault=fault)
        [incident] = await eventually(rig.incidents.ledger.unresolved)
    with Store.open(tmp_path) as store:
        report = write_report(store, incident.id).markdown
    assert words in report and "| Wrong cached reads | 3 of 20 |" in report
    assert ("hierarchical cache is on" in report) == (fault in (Fault.CACHE, Fault.KV_CANARY))


@pytest.mark.parametrize(
    ("tallies", "words"),
    [
        ({}, "No probe could check the cache. Probes are off."),
        ({"a": ReadCounts(inconclusive=9)}, "No probe could check the cache."),
        ({"a": ReadCounts(uncached=9)}, "none was read from the cache"),
        ({"a": ReadCounts(20, 1, 9)}, "in doubt: 1 of 20 cached reads was wrong"),
        ({"a": ReadCounts(20, 0, 9)}, "could miss one that hits under 14% of reads"),
        (
            {"a": ReadCounts(20, 0, 9), "b": ReadCounts(uncached=9)},
            "did not reach every engine's cache",
        ),
    ],
)
def test_probes_claim_no_more_than_their_reads_show(tallies, words):
    assert words in describe_probes(tallies, "Probes are off.")


async def test_a_spike_that_cannot_be_split_pages_and_its_timeline_says_why(tmp_path):
    def split(engine, since):
        raise Unavailable("its process could not start")

    with Receiver() as hook:
        async with running(tmp_path, {"url": hook.url}, split=split) as rig:
            rig.spike()
            await eventually(hook.pages)
            [incident] = rig.incidents.ledger.recent()
            await eventually(lambda: "not compared: its process could" in str(incident.timeline))
