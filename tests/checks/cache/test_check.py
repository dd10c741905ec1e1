"""The probes of `bisect`, on an engine whose device holds only so many tokens."""

from collections import OrderedDict

import pytest

from sglang_watchdog.checks.cache import check as module
from sglang_watchdog.checks.cache.reads import Source
from sglang_watchdog.checks.cache.request import CannotProbe
from sglang_watchdog.checks.cache.scores import Scores
from sglang_watchdog.engine.client import Identity
from sglang_watchdog.engine.roles import Role

CAPACITY = 20_000
FLAGS = {"max_total_num_tokens": CAPACITY, "enable_hierarchical_cache": True}


class Engine:
    """What comes back from the host is stale."""

    def __init__(self):
        self.device, self.host, self.ranks, self.caches = OrderedDict(), set(), set(), True

    async def send(self, client, identity, request):
        key = request.salt, request.dp_rank
        self.ranks.add(request.dp_rank)
        tier = (
            Source.DEVICE if self.device.pop(key, 0) else Source.HOST if key in self.host else None
        )
        self.device[key] = request.scored_from
        self.host.add(key)
        while sum(self.device.values()) > CAPACITY:
            self.device.popitem(last=False)
        scored = tuple((n, -5.0 if tier is Source.HOST else -0.1) for n in range(60))
        return Scores(scored, (), request.scored_from * bool(tier and self.caches), tier)


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(module, "send_probe", (found := Engine()).send)
    return found


def check(flags=FLAGS, **options):
    return module.check(None, Identity(Role.REGULAR, native=True), flags, 20, **options)


async def test_the_host_tier_is_reached_if_the_incident_names_it(engine):
    assert (await check()).wrong == 0
    assert (await check(tiers=[Source.HOST])).wrong == 3


async def test_each_rank_of_dp_attention_is_pinned(engine):
    assert (await check(FLAGS | {"dp_size": 1, "attn_dp_size": 4})).cached == 20
    assert engine.ranks == {0, 1, 2, 3}


async def test_reads_that_miss_the_cache_are_no_pass(engine):
    engine.caches = False
    with pytest.raises(CannotProbe, match="Too few"):
        await check()
    assert (await check({"disable_radix_cache": True})).total == 20
