import pytest

from sglang_watchdog.common.rate import Rate
from sglang_watchdog.forensics.replay.plan import ReplayPlan
from sglang_watchdog.forensics.replay.result import SweepResult
from sglang_watchdog.forensics.replay.sweep import run_sweep
from sglang_watchdog.forensics.trials.conditions import Condition, Factor
from sglang_watchdog.forensics.trials.load import apply_condition
from sglang_watchdog.forensics.trials.sender import EngineAccess, Sender, Sent
from sglang_watchdog.forensics.trials.workload import CHAT_PATH, agent_workload
from sglang_watchdog.wire.routes import ApiFormat
from support.simulator import Simulator
from support.waiting import free_port

URL = "http://engine"


async def sweep(conditions, times=None):
    workload, plan = agent_workload("simulated", 512), ReplayPlan(conditions, times)
    async with Sender(EngineAccess(timeout=30)) as sender:
        return await run_sweep(sender, workload, plan, lambda: None, None)


async def test_each_condition_gets_its_own_count_of_requests_and_its_own_rate():
    with Simulator("--dp-size", "2") as engine:
        engine.set(bad_share=1, only_rank=1, mix={"leak": 1})
        conditions = [Condition(engine.url, 7, rank=0), Condition(engine.url, 2, rank=1)]
        assert list((await sweep(conditions, 5)).rates.values()) == [Rate(0, 7), Rate(5, 5)]
        assert len(engine.requests()) == 12


async def test_a_condition_that_gets_no_answer_is_abandoned():
    result = await sweep([Condition(f"http://127.0.0.1:{free_port()}")])
    assert (*result.rates.values(), result.problems.total()) == (Rate(), 10)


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


def result_of(rates, **plan):
    result = SweepResult(ReplayPlan(list(rates), **plan), ApiFormat.CHAT)
    result.rounds.append(rates)
    return result


@pytest.mark.parametrize(
    ("rate", "error", "after_mass_cancel", "passed"),
    [
        (Rate(1, 100), "", "", True),
        (Rate(2, 100), "", "", False),
        (Rate(0, 99), "HTTP 500", "", False),
        (Rate(0, 100), "", "no answer in time", False),
    ],
)
def test_a_high_rate_an_error_or_a_wedge_fails_the_sweep(rate, error, after_mass_cancel, passed):
    result = result_of({Condition(URL): rate})
    result.after_mass_cancel[URL] = after_mass_cancel
    if error:
        result.add(Condition(URL), Sent(problem=error))
    assert result.passed(max_bad=0.01) is passed


@pytest.mark.parametrize(("added", "passed"), [({Factor.RANK}, True), (set(), False)])
def test_the_gate_pools_the_factors_that_the_user_did_not_name(added, passed):
    rates = {Condition(URL, rank=rank): Rate(rank == 0, 25) for rank in range(4)}
    assert result_of(rates, added=added).passed(0.01) is passed
