"""Who is behind whom, and that every part of a watchdog has the same answer."""

from contextlib import closing

import pytest

from sglang_watchdog.checks.health.probe_window import ProbeWindow
from sglang_watchdog.checks.probe_target import ProbedServer, find_target
from sglang_watchdog.engine.roles import Role
from sglang_watchdog.engine.topology import Placement, Topology
from sglang_watchdog.service.app import App
from sglang_watchdog.service.config.model import Config
from sglang_watchdog.service.placements import presumed_topology
from sglang_watchdog.store import database
from sglang_watchdog.store.epochs import EpochWriter, LaunchRecord
from support.waiting import free_port

REGULAR, PREFILL, DECODE = map(Placement, (Role.REGULAR, Role.PREFILL, Role.DECODE))
ROUTER = Placement(Role.ROUTER, has_relay=True)
PAIR = {"router": ROUTER, "p": PREFILL, "d": DECODE}


def test_a_router_has_its_peers_behind_it_or_else_every_engine_that_is_no_router():
    some = ROUTER._replace(peers=("b", "all", "gone"))
    topology = Topology({"a": REGULAR, "b": REGULAR, "all": ROUTER, "some": some})
    assert topology.routers == {"all": ("a", "b"), "some": ("b",)}
    assert topology.routers_of("b") == ("all", "some") and topology.behind("a") == ()


def test_an_engine_beside_a_pair_has_no_part_in_it():
    topology = Topology(PAIR | {"other": REGULAR})
    assert topology.behind("router") == topology.peers("router") == ("p", "d")
    assert (topology.peers("p"), topology.peers("d")) == (("d",), ("p",))
    assert topology.routers_of("other") == topology.peers("other") == ()


def test_a_name_that_has_gone_is_in_no_answer_and_gets_empty_ones():
    topology = Topology({"router": ROUTER, "p": PREFILL._replace(peers=("d", "p"))})
    assert topology.peers("p") == ()
    for ask in topology.behind, topology.routers_of, topology.peers, topology.entrances:
        assert ask("d") == ()


@pytest.mark.parametrize(
    ("role", "has_relay", "router_has_relay", "entrances"),
    [
        (Role.DECODE, True, True, ("router",)),
        (Role.DECODE, True, False, ("e",)),
        (Role.DECODE, False, True, ("router",)),
        (Role.DECODE, False, False, ()),
        (Role.PREFILL, True, True, ("router",)),
        (Role.PREFILL, True, False, ("e",)),
    ],
)
def test_remedies_apply_where_the_responses_are_read(role, has_relay, router_has_relay, entrances):
    router = ROUTER._replace(has_relay=router_has_relay)
    topology = Topology({"router": router, "e": Placement(role, has_relay=has_relay)})
    assert topology.entrances("e") == entrances
    assert ("e" in topology.entering_at("router")) is (entrances == ("router",))


def test_the_answers_follow_the_roles_that_the_engines_tell():
    topology = Topology({"router": ROUTER, "p": REGULAR, "other": REGULAR})
    assert topology.behind("router") == ("p", "other") and topology.is_assumed("router")
    topology.learn_role("p", Role.PREFILL)
    assert topology.behind("router") == ("p",) and not topology.is_assumed("router")
    assert not topology.confirmed
    topology.learn_role("router", Role.ROUTER)
    topology.learn_role("other", Role.REGULAR)
    assert topology.confirmed


@pytest.mark.parametrize(("set_to", "role"), [("regular", Role.PREFILL), ("decode", Role.DECODE)])
def test_a_stored_role_stands_unless_the_settings_give_one(tmp_path, set_to, role):
    with closing(database.open_for_writing(tmp_path)) as connection:
        epochs = EpochWriter(connection, tmp_path)
        epochs.watch("e", "http://e", 1)
        epochs.start("e", LaunchRecord(2, "1", {"disaggregation_mode": "prefill"}), surely_new=True)
    config = Config(engines=[{"name": "e", "role": set_to}])
    assert presumed_topology(config, tmp_path).engines["e"].role is role


def test_a_prefill_server_is_probed_through_its_router_only_while_it_is_the_only_one():
    def target(engines):
        def describe(name):
            return ProbedServer(engines[name].role, ProbeWindow(True), None, {}, client=name)

        return find_target("p", Topology(engines), describe, lambda _: False, enabled=True)

    assert target(PAIR).through == "router"
    assert target(PAIR | {"second": PREFILL}).through is None


@pytest.fixture
async def app(tmp_path):
    """A router before two engines. Nothing runs, so nothing is sent to their addresses."""
    names = "router", "a", "b"
    engines = [{"name": name, "upstream": f"http://127.0.0.1:{free_port()}"} for name in names]
    engines[0] |= {"role": "router", "listen": f"127.0.0.1:{free_port()}"}
    app = App(Config(engines=engines), tmp_path, ())
    yield app
    for engine in app.engines.values():
        await engine.monitor.client.close()
    await app.incidents.close()


def remedies_at_router(app):
    relay = app.status()["engines"][0]["relay"]
    return relay["cap"], relay["bypasses_cache"]


async def test_a_router_obeys_each_engine_until_that_one_lifts_its_remedy(app):
    a, b = (app.engines[name].for_recovery().relay for name in "ab")
    for engine, limit in (a, 4), (b, 8):
        engine.cap(limit)
        engine.bypass_cache(True)
    assert remedies_at_router(app) == (4, True)
    for engine, left in (a, (8, True)), (b, (None, False)):
        engine.cap(None)
        engine.bypass_cache(False)
        assert remedies_at_router(app) == left


async def test_a_router_follows_a_change_of_the_engines_behind_it(app):
    router, b = app.engines["router"], app.engines["b"].for_recovery().relay
    b.cap(4)
    everyone = app.topology.engines
    for peers, cap in (("a",), None), (("a", "b"), 4):
        app.topology.set_engines({**everyone, "router": ROUTER._replace(peers=peers)})
        router.director.sync()
        assert app.status()["engines"][0]["engines_behind"] == list(peers)
        assert remedies_at_router(app) == (cap, False)
        assert b.carries_clients is ("b" in peers)
