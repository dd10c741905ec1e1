"""What `replay` varies by default, and what it says of the rest."""

import json
from itertools import repeat

import pytest

from sglang_watchdog.common.errors import UserError
from sglang_watchdog.forensics.replay.scope import choose_ranks, temperatures
from sglang_watchdog.forensics.trials.workload import CHAT_PATH, Workload
from support.product import cli
from support.real_router import NEEDS_ROUTER, RealRouter
from support.simulator import Simulator


@pytest.mark.parametrize(
    ("path", "request_", "levels"),
    [
        (CHAT_PATH, {}, [None, 0]),
        (CHAT_PATH, {"temperature": 0.6}, [0.6, 0]),
        (CHAT_PATH, {"temperature": 0}, [0, 1]),
        ("/generate", {"sampling_params": {"temperature": 0}}, [0, 1]),
    ],
)
def test_the_requests_own_temperature_is_compared_with_another(path, request_, levels):
    assert temperatures(Workload(path, lambda *_: repeat(request_), "")) == levels


@pytest.mark.parametrize(
    ("counts", "named", "levels", "left_out"),
    [
        ({"a": 1}, [], [], ""),
        ({"a": 4}, [], [0, 1, 2, 3], ""),
        ({"a": 4}, [1, 3], [1, 3], "2 of 4 ranks got no pinned request"),
        ({"a": 2, "b": 4}, [], [0, 1], "2 of 4 ranks got no pinned request"),
        ({"a": 9}, [], list(range(8)), "1 of 9 ranks got no pinned request"),
        ({"a": 4, "b": "a router"}, [], [], "a router"),
        ({"a": "a router"}, [0, 1], [0, 1], ""),
    ],
)
def test_ranks_that_are_left_out_are_named(counts, named, levels, left_out):
    found = choose_ranks(counts, named, 8)
    assert (list(found.levels), found.left_out) == (levels, left_out)


def test_a_rank_that_the_engine_lacks_is_refused():
    with pytest.raises(UserError, match="a has no DP rank above 3"):
        choose_ranks({"a": 4}, [4], 8)


@pytest.fixture(scope="module")
def four_ranks():
    with Simulator("--dp-size", "4") as engine:
        yield engine


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "worse"),
    [({"only_rank": 2}, {"rank": [2]}), ({"only_above_temperature": 0.5}, {"temperature": [None]})],
)
def test_the_default_run_names_the_cause(four_ranks, fault, worse):
    four_ranks.reset()
    four_ranks.set(bad_share=1, **fault)
    found = json.loads(cli("replay", "--upstream", four_ranks.url, "--json").stdout)
    assert (found["worse"], found["not_tested"], len(found["cleared"])) == (worse, {}, 3)


@pytest.mark.slow
def test_a_fixed_count_varies_ranks_only_when_asked_and_says_so(four_ranks):
    four_ranks.reset()
    four_ranks.set(bad_share=1, only_rank=2)
    fixed = ("replay", "--upstream", four_ranks.url, "--concurrency", "4", "-n", "10")
    assert "Not tested: the DP rank, since with --times" in cli(*fixed).stdout
    assert "Only on rank 2" in cli(*fixed, "--rank", "all").stdout


@pytest.fixture(scope="module")
def router(four_ranks):
    with RealRouter.before_replicas(four_ranks.url) as started:
        yield started


@pytest.mark.slow
@NEEDS_ROUTER
@pytest.mark.parametrize(
    ("flags", "why"), [((), "is a router"), (("--rank", "0,2"), "ignores routed_dp_rank")]
)
def test_ranks_behind_a_router_are_not_tested(four_ranks, router, flags, why):
    four_ranks.reset()
    four_ranks.set(bad_share=1, only_rank=2)
    done = cli("replay", "--upstream", router.url, "--max-requests", "300", "--json", *flags)
    found = json.loads(done.stdout)
    assert why in found["not_tested"]["rank"] and "cache" in found["not_tested"]
    assert "parser" not in found["sentence"]
    assert {each["rank"] for each in found["conditions"]} == {None}
