"""How the ledger follows a condition, and hands a stored one back after a restart."""

import time

import pytest
from prometheus_client import CollectorRegistry

from sglang_watchdog.checks.cache.reads import ReadCounts
from sglang_watchdog.checks.pace.detector import STREAMS, Detector
from sglang_watchdog.checks.pace.pace import BatchLoad, PaceSample
from sglang_watchdog.checks.pace.settings import DegradedSettings
from sglang_watchdog.checks.rates.settings import SpikeSettings
from sglang_watchdog.checks.rates.spikes import SpikeDetector, TrafficKind
from sglang_watchdog.common.metrics import Families
from sglang_watchdog.common.rate import Rate
from sglang_watchdog.engine.topology import Topology
from sglang_watchdog.incidents.corruptions import CorruptionSource
from sglang_watchdog.incidents.degradations import DegradationSource
from sglang_watchdog.incidents.joining import Joining
from sglang_watchdog.incidents.ledger import Ledger
from sglang_watchdog.incidents.spikes import SpikeSource
from sglang_watchdog.paging.settings import PagingSettings
from sglang_watchdog.store.writer import StoreWriter

SLOW = {"gap_seconds": 0.2, "usual_gap_seconds": 0.02, "load": "8,8000,1", "series": STREAMS}
READS = {"cached_reads": 20, "cached_wrong": 3, "uncached_reads": 9, "uncached_wrong": 0}


class Probes:
    def resume(self, corruption):
        self.corruption = corruption

    def tally(self, since):
        return ReadCounts()


@pytest.fixture
async def ledger(tmp_path):
    registry = CollectorRegistry()
    writer = StoreWriter(tmp_path, Families(registry), lambda: None)
    yield Ledger(tmp_path, ["e"], PagingSettings(), writer, registry, str)
    await writer.close(0)


def resume(ledger, source, code, figures, reason="It is bad."):
    """An incident with the figures that a release has stored, which has been paged."""
    fields = {"headline": "Earlier", "reason": reason, "reason_code": code, "action": "None."}
    incident = ledger.open(source.kind, "e", figures=figures, **fields)
    incident.receivers = ["pager"]
    ledger.hand_over(source)
    ledger.reconcile(source)
    return incident


def is_untouched(incident, figures):
    return (incident.resolved_at, incident.update_due, incident.figures) == (None, False, figures)


@pytest.mark.parametrize(
    ("more", "reason", "where"),
    [
        ({}, "6 of 22 responses to requests with tools", TrafficKind(True)),
        ({"parsed_calls": 16}, "6 of 22 responses", TrafficKind(False)),
        ({"with_tools": True, "bad_dp_rank": 0, "worse_by": "cached"}, "", TrafficKind(True, 0)),
    ],
)
async def test_a_spike_resumes_where_it_was(ledger, more, reason, where):
    detector = SpikeDetector(SpikeSettings())
    source = SpikeSource("e", detector, ledger, Joining(ledger, Topology({})), None)
    figures = {"bad": 6, "responses": 22, "bad_share": 0.273} | more
    assert is_untouched(resume(ledger, source, "loop", figures, reason), figures)
    assert detector.uncured == where


async def test_a_corruption_resumes_in_its_tiers_and_ranks(ledger):
    probes, figures = Probes(), READS | {"tiers": "host", "wrong_dp_ranks": "1,2"}
    source = CorruptionSource("e", probes, Joining(ledger, Topology({})))
    assert is_untouched(resume(ledger, source, "cache", figures), figures)
    assert (probes.corruption.tiers, probes.corruption.dp_ranks) == (("host",), (1, 2))


async def test_new_figures_are_stored_and_only_a_new_symptom_updates_the_page(ledger):
    detector, now = Detector(DegradedSettings()), time.monotonic()
    source = DegradationSource("e", detector, Joining(ledger, Topology({})))
    incident = resume(ledger, source, "slow", SLOW)
    assert is_untouched(incident, SLOW)

    def run(seconds, failed):
        for at in seconds:
            detector.add_sample(STREAMS, PaceSample(now + at, BatchLoad(8, 8000), 0.3))
            detector.add_requests(now + at, Rate(failed, 10))
            detector.judge(now + at)
            ledger.reconcile(source)

    run(range(0, 30, 2), failed=0)
    assert incident.figures["gap_seconds"] == 0.3 and not incident.update_due
    run(range(30, 60, 2), failed=5)
    assert incident.reason_code == "errors" and incident.update_due
    assert "fails many requests" in incident.summary and "A token takes" in incident.summary
    assert ledger.recent() == [incident]


async def test_figures_that_cannot_be_read_are_not_called_a_cure(ledger):
    source = DegradationSource("e", Detector(DegradedSettings()), Joining(ledger, Topology({})))
    assert "the fault may remain" in resume(ledger, source, "slow", {"load": "x"}).resolution
