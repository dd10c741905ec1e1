"""The decision as a table. The ids H and L are those of docs/health.md."""

import math
from dataclasses import replace

import pytest
from prometheus_client import CollectorRegistry

from sglang_watchdog.checks.health.assessment import Assessment, HealthReason, State
from sglang_watchdog.checks.health.facts import Facts, Rank
from sglang_watchdog.checks.health.metrics import HealthMetrics
from sglang_watchdog.checks.health.rules.activity import Activity, Observation
from sglang_watchdog.checks.health.rules.engine import assess
from sglang_watchdog.checks.health.rules.gpu_work import GpuState
from sglang_watchdog.checks.health.samples import Samples, UsageSample
from sglang_watchdog.checks.health.settings import HealthSettings
from sglang_watchdog.common.http import ConnectionFailure
from sglang_watchdog.common.traffic import AdminCall, CancelStorm, OpenRequest, Traffic
from sglang_watchdog.engine.logs import LogEvent
from sglang_watchdog.engine.processes import ProcessStatus
from sglang_watchdog.engine.roles import Role
from sglang_watchdog.engine.sites import CallSite

NOW = 100_000.0


def asleep_in(collective):
    site = CallSite(collective, (collective,), in_collective=True)
    return Observation(Activity.ASLEEP, site, slept=True)


RECV = asleep_in("broadcast (recv_requests)")
REDUCE = asleep_in("all_reduce (run_batch)")
HICACHE = asleep_in("all_reduce (writing_check)")
PREFETCH = asleep_in("all_reduce (can_terminate_prefetch)")
GATHER = asleep_in("all_gather (prepare_mlp_sync_batch)")
GPU = Observation(Activity.WAITING_FOR_GPU, CallSite("synchronize"), gpu=GpuState.SPINNING)
PYTHON = Observation(Activity.IN_PYTHON, CallSite("match_prefix (get_next_batch_to_run)"))
COMPILE = Observation(Activity.COMPILING, CallSite("compile (run_batch)"))
STEP = Observation(Activity.COMPUTING, CallSite("synchronize"))


def ago(seconds):
    return NOW - seconds


def silent(seconds, **more):
    """A rank that has owed a canary, and given no heartbeat, for this long."""
    return Rank(
        **{
            "heartbeat_at": ago(seconds),
            "canary_due_since": ago(seconds),
            "canary_ok_at": ago(seconds + 1),
        }
        | more
    )


def turning(seconds, **more):
    return silent(seconds, heartbeat_at=NOW, **more)


def well(**more):
    return Rank(**{"heartbeat_at": NOW, "canary_ok_at": ago(1), "running": 0, "waiting": 0} | more)


def request(sent, last=None, *, tools=False, streamed=True, blocked=False):
    return OpenRequest(ago(sent), last and ago(last), streamed, tools, None, 100, blocked)


def traffic(*requests, **more):
    last = max((each.last_output for each in requests if each.last_output), default=None)
    return Traffic(requests, **{"last_output": last} | more)


def sampled(*each_second, complete=True):
    """The samples of the last seconds, each given as the observations by process name."""
    samples = Samples()
    for age, seen in zip(range(len(each_second), 0, -1), each_second, strict=True):
        samples = samples.with_sample(UsageSample(ago(age), ago(age - 1), seen, complete), 6)
    return samples


def named(*seen, name="scheduler_TP{}"):
    return {name.format(number): each for number, each in enumerate(seen)}


def stacks(*seen, count=3, complete=True, name="scheduler_TP{}"):
    return sampled(*[named(*seen, name=name)] * count, complete=complete)


def engine(*ranks, **more):
    return Facts(**{"launched_at": 0.0, "has_served": True, "ranks": dict(enumerate(ranks))} | more)


def call(path, sent, ended=None, status=None):
    return AdminCall(path, ago(sent), ended and ago(ended), status)


DECODING = {"decode_times": (ago(2), ago(1), NOW)}
VANISHED_PEER = {
    "decode": Assessment(State.DOWN, HealthReason.UNREACHABLE, "", stalled_for=30, unattended=True)
}
WEDGED_PEER = {"prefill": Assessment(State.WEDGED, HealthReason.SCHEDULER_STALLED, "")}
IDLE_PEER = {"prefill": Assessment(State.HEALTHY, HealthReason.IDLE, "")}
BUSY_PEER = {"prefill": Assessment(State.BUSY, HealthReason.LONG_PREFILL, "")}
STORM = Traffic(cancels=(ago(90),) * 3, last_storm=CancelStorm(ago(8), ago(7), 80))

TABLE = {
    "H1": (
        engine(silent(6), samples=stacks(HICACHE, *[RECV] * 7)),
        "wedged ranks_out_of_step proven",
    ),
    "H2": (
        engine(silent(6), samples=stacks(PREFETCH, RECV, RECV, RECV)),
        "wedged ranks_out_of_step proven",
    ),
    "H3": (
        engine(silent(6), samples=stacks(RECV, REDUCE), traffic=STORM),
        "wedged ranks_out_of_step proven",
    ),
    "H4": (engine(silent(20), samples=stacks(*[GPU] * 8)), "wedged scheduler_stalled"),
    "H5 loading": (Facts(ago(1799)), "starting not_served_yet"),
    "H5 while nobody works": (
        Facts(ago(200), samples=stacks(GPU, GPU, count=60)),
        "wedged startup_stalled",
    ),
    "H5": (Facts(ago(1800)), "wedged startup_timeout"),
    "H6": (
        engine(silent(20), role=Role.PREFILL, samples=stacks(PYTHON, PYTHON)),
        "wedged scheduler_stalled",
    ),
    "H7": (
        engine(
            silent(6),
            samples=stacks(RECV, asleep_in("recv"), name="scheduler_PP{}"),
        ),
        "wedged ranks_out_of_step proven",
    ),
    "H8": (engine(silent(20), role=Role.DECODE, peers=WEDGED_PEER), "wedged peer_stuck withheld"),
    "H9": (
        engine(silent(3), processes={"scheduler_TP1": ProcessStatus.DEAD}),
        "wedged process_dead proven",
    ),
    "H10": (
        engine(turning(620, prefill_at=NOW, waiting=1), traffic=traffic(request(620))),
        "wedged decode_stalled",
    ),
    "H10 with only a canary waiting": (
        engine(turning(620, prefill_at=NOW, waiting=1)),
        "wedged decode_stalled withheld",
    ),
    "H11": (engine(silent(20, heartbeat_at=None, running=0, waiting=0)), "wedged no_progress"),
    "H12": (
        engine(well(), silent(20), traffic=traffic(request(5, 0.1))),
        "wedged scheduler_stalled partial",
    ),
    "H13": (engine(turning(20, running=0, waiting=9)), "wedged queue_stalled"),
    "H14": (engine(silent(20, heartbeat_at=None, running=0, waiting=26)), "wedged no_progress"),
    "H15": (
        engine(
            turning(80, running=3, waiting=2, **DECODING),
            traffic=replace(STORM, requests=(request(80),)),
        ),
        "wedged slots_held",
    ),
    "H15 while a client's long answer runs": (
        engine(
            turning(80, running=1, waiting=1, **DECODING),
            traffic=replace(STORM, requests=(request(90, streamed=False),)),
        ),
        "busy queue_full",
    ),
    "H15 while one request's many answers run and wait": (
        engine(
            turning(80, running=3, waiting=9, prefill_at=ago(89), **DECODING),
            traffic=replace(STORM, requests=(request(90, streamed=False),)),
        ),
        "busy queue_full",
    ),
    "H15 with too few cancels": (
        engine(turning(80, running=4, waiting=1, **DECODING), traffic=STORM),
        "busy queue_full",
    ),
    "H15 while it admits": (
        engine(turning(80, running=3, waiting=1, prefill_at=ago(9), **DECODING), traffic=STORM),
        "busy queue_full",
    ),
    "H15 by the log": (
        engine(
            turning(80, running=3, waiting=1, **DECODING), log_events={LogEvent.LOST_ABORT: NOW}
        ),
        "wedged slots_held withheld",
    ),
    "H16": (
        engine(
            well(transferring=4, transfer_growths=3, transferring_since=ago(61)),
            role=Role.DECODE,
            peers=IDLE_PEER,
        ),
        "wedged transfer_stalled",
    ),
    "H16 alone": (
        engine(
            well(transferring=4, transfer_growths=3, transferring_since=ago(61)), role=Role.DECODE
        ),
        "wedged transfer_stalled withheld",
    ),
    "H16 not yet": (
        engine(
            well(transferring=4, transfer_growths=3, transferring_since=ago(59)),
            role=Role.DECODE,
            peers=IDLE_PEER,
        ),
        "busy waiting_for_peer",
    ),
    "H16 behind a long prefill": (
        engine(
            well(transferring=4, transfer_growths=3, transferring_since=ago(500)),
            role=Role.DECODE,
            peers=BUSY_PEER,
        ),
        "busy waiting_for_peer",
    ),
    "H16 behind a wedge": (
        engine(
            well(transferring=4, transfer_growths=3, transferring_since=ago(61)), peers=WEDGED_PEER
        ),
        "wedged peer_stuck withheld",
    ),
    "H16 while it decodes": (
        engine(
            well(transferring=4, transfer_growths=3, transferring_since=ago(500), running=1),
            role=Role.DECODE,
        ),
        "healthy progress",
    ),
    "H16 router": (
        engine(silent(20, heartbeat_at=None), role=Role.ROUTER, peers=WEDGED_PEER),
        "wedged peer_stuck withheld",
    ),
    "a router whose engine has vanished with its watchdog": (
        engine(silent(20, answered_at=ago(30)), role=Role.ROUTER, peers=VANISHED_PEER),
        "wedged engines_gone withheld",
    ),
    "H17 front end": (
        engine(silent(20), connection_failure=ConnectionFailure.SILENT, failing_since=ago(20)),
        "wedged front_end_stuck",
    ),
    "H17 detokenizer": (
        engine(
            turning(
                20, running=0, waiting=0, canary_admitted_at=ago(19), prefill_at=ago(9), **DECODING
            ),
            traffic=traffic(request(20, streamed=False)),
        ),
        "wedged output_stuck",
    ),
    "H17 under load": (
        engine(
            turning(19, running=8, waiting=0, **DECODING), traffic=traffic(*[request(60, 20)] * 6)
        ),
        "wedged output_stuck",
    ),
    "L5 with silent streams": (
        engine(
            turning(19, running=8, waiting=1, **DECODING), traffic=traffic(*[request(60, 20)] * 8)
        ),
        "busy queue_full",
    ),
    "H18": (engine(turning(20, waiting=0), launched_at=ago(300)), "wedged output_stuck"),
    "L1": (
        engine(turning(500, prefill_at=ago(1), waiting=4), traffic=traffic(request(600, 500))),
        "busy long_prefill",
    ),
    "L1 late report": (
        engine(
            turning(25, prefill_at=NOW, waiting=4, decode_times=(ago(40), ago(30), NOW)),
            traffic=traffic(request(60, 25)),
        ),
        "busy queue_full",
    ),
    "L1 one long step": (engine(silent(90), samples=stacks(STEP, STEP)), "busy long_prefill"),
    "L2": (engine(silent(1200), log_events={LogEvent.COMPILING: ago(1199)}), "busy compiling"),
    "L2 past its limit": (
        engine(silent(1820), log_events={LogEvent.COMPILING: ago(1819)}),
        "wedged scheduler_stalled",
    ),
    "L2 before the silence": (
        engine(silent(20, canary_ok_at=ago(600)), log_events={LogEvent.COMPILING: ago(500)}),
        "wedged scheduler_stalled",
    ),
    "L2 with a step since": (
        engine(silent(20), log_events={LogEvent.COMPILING: ago(20), LogEvent.STEP: ago(19)}),
        "wedged scheduler_stalled",
    ),
    "L3": (engine(silent(108), samples=stacks(COMPILE, REDUCE)), "busy compiling"),
    "L3 just ended": (engine(silent(300, busy_at=ago(9))), "suspect scheduler_stalled"),
    "L4": (
        Facts(ago(900), connection_failure=ConnectionFailure.REFUSED, failing_since=ago(900)),
        "starting not_served_yet",
    ),
    "L5": (
        engine(turning(900, running=64, waiting=300, prefill_at=ago(1), **DECODING), traffic=STORM),
        "busy queue_full",
    ),
    "L5 with tokens": (
        engine(turning(900, waiting=300), traffic=traffic(request(900), request(9, 0.1))),
        "healthy progress",
    ),
    "L6 pause": (
        engine(
            silent(600), traffic=Traffic(admin_calls=(call("/pause_generation", 600, 599, 200),))
        ),
        "busy paused",
    ),
    "L6 unseen pause": (engine(silent(600), says_paused=True), "busy paused"),
    "L6 update that has no answer yet": (
        engine(
            silent(600),
            samples=stacks(RECV, REDUCE),
            traffic=Traffic(admin_calls=(call("/update_weights", 600),)),
        ),
        "wedged ranks_out_of_step withheld",
    ),
    "L6 just ended": (
        engine(
            silent(600),
            traffic=Traffic(admin_calls=(call("/update_weights", 600, 5, 200),)),
        ),
        "suspect scheduler_stalled",
    ),
    "L6 pause of the last launch": (
        engine(
            silent(20, canary_ok_at=-math.inf),
            launched_at=ago(21),
            calls_count_from=ago(21),
            traffic=Traffic(admin_calls=(call("/pause_generation", 22, 22, 200),)),
        ),
        "wedged scheduler_stalled",
    ),
    "L6 second pause": (
        engine(
            silent(600),
            traffic=Traffic(
                admin_calls=(
                    call("/continue_generation", 900, 899, 200),
                    call("/pause_generation", 600, 599, 200),
                )
            ),
        ),
        "busy paused",
    ),
    "L6 refused": (
        engine(silent(20), traffic=Traffic(admin_calls=(call("/pause_generation", 20, 20, 401),))),
        "wedged scheduler_stalled",
    ),
    "L7": (engine(silent(46), samples=stacks(PYTHON, *[REDUCE] * 7)), "wedged scheduler_stalled"),
    "L8": (
        engine(silent(5), connection_failure=ConnectionFailure.SILENT, failing_since=ago(5)),
        "suspect front_end_stuck",
    ),
    "L9": (engine(well(), traffic=traffic(request(3000))), "healthy progress"),
    "L10": (engine(well()), "healthy idle"),
    "tool call": (
        engine(well(**DECODING), traffic=traffic(request(100, 90, tools=True))),
        "busy tool_call",
    ),
    "long whole answer": (
        engine(
            turning(0.5, canary_ok_at=ago(10), **DECODING),
            traffic=traffic(request(300, streamed=False)),
        ),
        "healthy progress",
    ),
    "client not reading": (
        engine(
            well(canary_ok_at=ago(500)),
            canary_usable=False,
            traffic=traffic(request(600, 500, blocked=True)),
        ),
        "healthy idle",
    ),
    "own stall": (engine(silent(300), excluded=[(ago(299), NOW)]), "healthy idle"),
    "wrong key": (
        engine(
            Rank(),
            key_refused=True,
            canary_usable=False,
            traffic=traffic(request(900, streamed=False)),
        ),
        "healthy key_refused",
    ),
    "canaries and clients fail": (
        engine(
            well(canary_ok_at=ago(30), canary_status=500, canary_refused_since=ago(20)),
            traffic=Traffic(last_failure=ago(5)),
        ),
        "wedged canary_fails withheld",
    ),
    "canaries fail, and a process is dead": (
        engine(
            Rank(canary_ok_at=ago(30), canary_status=500, canary_refused_since=ago(3)),
            processes={"EngineCore_DP1": ProcessStatus.DEAD},
        ),
        "wedged process_dead proven",
    ),
    "found, and not yet heard": (
        engine(silent(1, canary_ok_at=-math.inf)),
        "starting not_served_yet",
    ),
    "not yet suspect": (engine(silent(2.9)), "healthy idle"),
    "not yet wedged": (engine(silent(19.9)), "suspect scheduler_stalled"),
    "stopped": (
        engine(silent(3), processes={"scheduler_TP1": ProcessStatus.STOPPED}),
        "wedged process_stopped proven",
    ),
    "stopped but serving": (
        engine(well(), processes={"scheduler_TP1": ProcessStatus.STOPPED}),
        "healthy idle",
    ),
    "another DP rank's process": (
        engine(silent(5), well(), processes={"scheduler_DP1": ProcessStatus.STOPPED}),
        "suspect scheduler_stalled",
    ),
    "two samples": (
        engine(silent(6), samples=stacks(RECV, REDUCE, count=2)),
        "suspect scheduler_stalled",
    ),
    "all at one site": (
        engine(silent(6), samples=stacks(REDUCE, REDUCE)),
        "suspect scheduler_stalled",
    ),
    "a rank unseen": (
        engine(silent(6), samples=stacks(RECV, REDUCE, complete=False)),
        "suspect scheduler_stalled",
    ),
    "one waits for its GPU": (
        engine(silent(6), samples=stacks(RECV, GPU)),
        "suspect scheduler_stalled",
    ),
    "sites change": (
        engine(
            silent(6),
            samples=sampled(
                named(RECV, REDUCE), named(RECV, REDUCE), named(replace(REDUCE, slept=False), RECV)
            ),
        ),
        "suspect scheduler_stalled",
    ),
    "heartbeat after the samples": (
        engine(turning(6, waiting=1), samples=stacks(RECV, REDUCE)),
        "suspect queue_stalled",
    ),
    "DP attention waits for a peer": (
        engine(
            silent(6),
            silent(6),
            samples=sampled(*[{"scheduler_DP0_TP0": GATHER, "scheduler_DP1_TP1": COMPILE}] * 3),
            dp_ranks_tied=True,
        ),
        "busy compiling",
    ),
    "port closed": (
        engine(well(), connection_failure=ConnectionFailure.REFUSED, failing_since=ago(1)),
        "down port_closed proven",
    ),
    "port closed, tokens flow": (
        engine(
            well(),
            connection_failure=ConnectionFailure.REFUSED,
            failing_since=ago(9),
            traffic=traffic(request(9, 0.1)),
        ),
        "healthy progress",
    ),
    "not yet unreachable": (
        engine(silent(19), connection_failure=ConnectionFailure.UNREACHABLE, failing_since=ago(19)),
        "suspect scheduler_stalled",
    ),
    "unreachable": (
        engine(silent(20), connection_failure=ConnectionFailure.UNREACHABLE, failing_since=ago(20)),
        "down unreachable",
    ),
}


@pytest.mark.parametrize(("facts", "expected"), TABLE.values(), ids=TABLE)
def test_the_state_and_its_reason(facts, expected):
    found = assess(facts, HealthSettings(), NOW)
    marks = {"proven": found.proven, "partial": found.partial, "withheld": not found.restartable}
    assert (
        " ".join([found.state, found.reason, *(mark for mark in marks if marks[mark])]) == expected
    )


def test_the_reason_names_the_ranks_their_sites_and_the_storm():
    facts = engine(silent(6), samples=stacks(RECV, *[REDUCE] * 7))
    sentence = (
        "TP0 waits in broadcast (recv_requests) while TP1-TP7 wait in all_reduce (run_batch): the "
        "ranks are out of step. The odd rank is TP0, which is asleep."
    )
    assert assess(facts, HealthSettings(), NOW).summary == sentence
    after_storm = assess(replace(facts, traffic=STORM), HealthSettings(), NOW)
    assert (
        after_storm.summary
        == f"{sentence} The likely trigger is a storm of 80 cancellations just before."
    )


@pytest.mark.parametrize(("began", "ended"), [(200, 100), (1, 0)])
def test_a_storm_long_before_a_wedge_or_after_it_began_is_not_its_trigger(began, ended):
    storm = Traffic(last_storm=CancelStorm(ago(began), ago(ended), 80))
    found = assess(engine(silent(20), traffic=storm), HealthSettings(), NOW)
    assert (found.state, found.trigger) == (State.WEDGED, None)


def test_time_that_a_cause_explains_does_not_count_towards_a_restart():
    assert assess(TABLE["L2 past its limit"][0], HealthSettings(), NOW).stalled_for == 20


def test_the_wedge_counter_starts_at_zero_for_each_reason_that_a_wedge_can_have():
    registry = CollectorRegistry()
    HealthMetrics(registry).add_engine("e")
    (wedges,) = (family for family in registry.collect() if family.name.endswith("_wedges"))
    outcomes = [expected.split() for _, expected in TABLE.values()]
    reasons = {reason for state, reason, *_ in outcomes if state == "wedged"}
    assert {sample.labels["reason"] for sample in wedges.samples} == reasons
