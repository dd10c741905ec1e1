from collections import Counter
from functools import partial

import pytest

from sglang_watchdog.forensics.rates import Rate
from sglang_watchdog.forensics.replay.plan import ReplayPlan
from sglang_watchdog.forensics.replay.result import SweepResult, Tally
from sglang_watchdog.forensics.replay.sweep import apply_condition, run_sweep
from sglang_watchdog.forensics.trials.conditions import Condition, Factor
from sglang_watchdog.forensics.trials.sender import Sender
from sglang_watchdog.forensics.trials.workload import CHAT_PATH, agent_workload
from sglang_watchdog.inspection.settings import InspectionSettings
from sglang_watchdog.wire.marks import Proofs
from support.simulator import Simulator
from support.waiting import free_port

URL = "http://engine"


async def sweep(conditions, times=None):
    make_sender = partial(Sender, None, 30, InspectionSettings(), Proofs())
    workload = agent_workload("simulated", 512)
    result = await run_sweep(
        make_sender, workload, ReplayPlan(conditions, times), lambda: None, None
    )
    return list(result.tallies.values())


async def test_each_condition_gets_its_own_count_of_requests_and_its_own_tally():
    with Simulator("--dp-size", "2") as engine:
        engine.set(bad_share=1, only_rank=1, mix={"leak": 1})
        conditions = [Condition(engine.url, 7, rank=0), Condition(engine.url, 2, rank=1)]
        assert [tally.rate for tally in await sweep(conditions, 5)] == [Rate(0, 7), Rate(5, 5)]
        assert len(engine.requests()) == 12


async def test_a_condition_that_gets_no_answer_is_abandoned():
    (tally,) = await sweep([Condition(f"http://127.0.0.1:{free_port()}")])
    assert (tally.rate, tally.problems.total()) == (Rate(), 10)


@pytest.mark.slow
async def test_bypassing_the_cache_gives_each_request_a_new_salt():
    with Simulator() as engine:
        await sweep([Condition(engine.url), Condition(engine.url, cache=False)], 2)
        salts = [request["body"].get("cache_salt") for request in engine.requests()]
    assert salts.count(None) == 2 and len(set(salts) - {None}) == 2


def test_the_temperature_goes_where_the_route_reads_it():
    greedy, request = Condition(URL, temperature=0), {"sampling_params": {"top_k": 5}}
    assert apply_condition(greedy, {}, CHAT_PATH) == {"temperature": 0}
    sent = apply_condition(greedy, request, "/generate")
    assert sent == {"sampling_params": {"top_k": 5, "temperature": 0}}
    assert request == {"sampling_params": {"top_k": 5}}


@pytest.mark.parametrize(
    ("tally", "after_mass_cancel", "passed"),
    [
        (Tally(Rate(1, 100)), "", True),
        (Tally(Rate(2, 100)), "", False),
        (Tally(Rate(0, 99), problems=Counter({"HTTP 500": 1})), "", False),
        (Tally(Rate(0, 100)), "no answer in time", False),
    ],
)
def test_a_high_rate_an_error_or_a_wedge_fails_the_sweep(tally, after_mass_cancel, passed):
    result = SweepResult(
        ReplayPlan([Condition(URL)]), {Condition(URL): tally}, {URL: after_mass_cancel}
    )
    assert result.passed(max_bad=0.01) is passed


@pytest.mark.parametrize(("added", "passed"), [({Factor.RANK}, True), (set(), False)])
def test_the_gate_pools_the_factors_that_the_user_did_not_name(added, passed):
    tallies = {Condition(URL, rank=rank): Tally(Rate(rank == 0, 25)) for rank in range(4)}
    assert SweepResult(ReplayPlan(list(tallies), added=added), tallies).passed(0.01) is passed
