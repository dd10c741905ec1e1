"""Probes that are refused, missing or late, with default settings, on a virtual clock."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from sglang_watchdog.checks.health.assessment import Assessment, HealthReason, State
from sglang_watchdog.common.traffic import AdminCall
from support.virtual_engine import CANARY, DROPPED, LATE, LOOP, VirtualEngine

ROUTES = (CANARY, "/v1/loads", "/metrics", "/v1/models", "/health", "/ready")
FAULTS = st.sampled_from([None, None, LATE, DROPPED, 400, 401, 404, 408, 429, 500, 502, 503, 504])
STEPS = st.lists(
    st.tuples(
        st.sampled_from([0.5, 4, 25, 130]), st.fixed_dictionaries(dict.fromkeys(ROUTES, FAULTS))
    ),
    min_size=1,
    max_size=4,
)
UNRECOGNISED = {CANARY: 503, "/v1/models": 400, "/v1/loads": 502, "/health": 408}
WAITING = {"frames": [["all_reduce", "torch/distributed/distributed_c10d.py"]], "host": "asleep"}
WORK = {
    "a GPU computes": WAITING | {"gpu": "working"},
    "a compiler runs": WAITING | {"gpu": "idle", "compiler": "ptxas"},
    "weights are read": WAITING | {"gpu": "idle", "reads": 1e6},
}


@settings(max_examples=25)
@given(steps=STEPS, work=st.sampled_from(list(WORK)), client_waits=st.booleans())
def test_no_sequence_of_bad_probes_restarts_an_engine_that_is_seen_to_work(
    steps, work, client_waits
):
    async def scenario(engine):
        await engine.serve()
        engine.requests[client_waits:] = []
        ranks = {"scheduler_TP0": WAITING | {"gpu": "idle"}, "scheduler_TP1": WORK[work]}
        for seconds, engine.routes in steps:
            assert await engine.hang(ranks, seconds) is None

    VirtualEngine().play(scenario)


@pytest.mark.slow
@settings(max_examples=25)
@given(steps=STEPS, queued=st.booleans(), client_waits=st.booleans())
def test_no_sequence_of_bad_probes_restarts_an_engine_whose_counters_move(
    steps, queued, client_waits
):
    async def scenario(engine):
        await engine.wait(5)
        engine.counters_move = True
        engine.load = {"num_running_reqs": 5, "num_waiting_reqs": int(queued)}
        if client_waits:
            engine.send()
        for seconds, routes in steps:
            # The counters must be seen to move, so they are readable once in each minute.
            for _ in range(1 + int(seconds // 60)):
                engine.routes = routes
                await engine.wait(min(seconds, 60))
                engine.routes = routes | {"/v1/loads": None}
                await engine.wait(12)
        assert engine.restarted_at is None

    engine = VirtualEngine()
    engine.card = None
    engine.play(scenario)


@pytest.mark.parametrize(
    "after_the_outage",
    [
        pytest.param(UNRECOGNISED, id="it seems to be starting"),
        pytest.param({"*": 401}, id="it will not identify itself"),
    ],
)
def test_work_still_counts_after_a_proxy_has_answered_for_the_engine(after_the_outage):
    async def scenario(engine):
        await engine.serve()
        ranks = dict.fromkeys(engine.ranks, WORK["weights are read"])
        for seconds, engine.routes in (25, {"*": 503}), (130, after_the_outage), (30, {}):
            assert await engine.hang(ranks, seconds) is None

    VirtualEngine().play(scenario)


def test_a_late_canary_never_restarts_an_engine_whose_counters_move():
    async def scenario(engine):
        await engine.wait(5)
        engine.counters_move, engine.routes = True, {CANARY: LATE}
        engine.load = {"num_running_reqs": 5, "num_waiting_reqs": 0}
        await engine.wait(400)

    engine = VirtualEngine(health={"busy_limits": {"queue_full": 60, "long_prefill": 60}})
    engine.play(scenario)
    assert engine.restarted_at is None and engine.monitor.assessment.state == "wedged"


@pytest.mark.parametrize("long_answer", [False, True])
@pytest.mark.parametrize(
    "routes",
    [
        pytest.param({"*": 401}, id="another key"),
        pytest.param({CANARY: 429}, id="a rate limit"),
        pytest.param({CANARY: 400, "/v1/loads": 404, "/metrics": 404}, id="routes gone"),
        pytest.param({CANARY: 500}, id="a server error"),
        pytest.param({CANARY: 503, "/v1/loads": 503}, id="a gateway's 503"),
        pytest.param({CANARY: DROPPED}, id="dropped"),
    ],
)
def test_a_refused_probe_is_a_note_and_a_metric(routes, long_answer):
    async def scenario(engine):
        await engine.wait(15)
        engine.routes, engine.card = routes, None
        if long_answer:
            engine.send()
        await engine.wait(200)
        refused = engine.metric("engine_probes_refused"), engine.monitor.described().notes
        engine.routes = {}
        await engine.wait(15)
        return refused

    engine = VirtualEngine()
    metric, notes = engine.play(scenario)
    assert metric == 1 and ("api_key" in notes[0] or "Canaries get" in notes[0])
    assert engine.states <= {"healthy", "suspect"} and engine.metric("engine_probes_refused") == 0


@pytest.mark.parametrize("status", [401, 429, 400])
def test_an_engine_whose_probes_are_refused_from_the_start_is_not_left_starting(status):
    engine = VirtualEngine()
    engine.routes = {"*": status}
    engine.play(lambda engine: engine.wait(10))
    assert engine.monitor.assessment.state == "healthy"


def test_a_refused_canary_does_not_hide_a_stream_that_has_stopped():
    async def scenario(engine):
        engine.routes, engine.card = {CANARY: 429}, None
        await engine.serve()
        return await engine.hang()

    assert 300 <= VirtualEngine().play(scenario) < 302


def test_an_engine_that_fails_canaries_and_clients_pages_and_is_not_restarted():
    async def scenario(engine):
        await engine.wait(5)
        engine.routes = {CANARY: 500}
        await engine.wait(15)
        engine.last_failure = engine.now()
        await engine.wait(200)

    engine = VirtualEngine()
    engine.play(scenario)
    assert engine.restarted_at is None and engine.monitor.assessment.reason == "canary_fails"


def test_an_engine_without_a_tokenizer_gets_token_ids():
    engine = VirtualEngine()
    engine.has_tokenizer = False
    engine.play(lambda engine: engine.wait(40))
    assert ["input_ids" in body for _, body in engine.canaries] == [False, True, True, True, True]
    assert engine.states == {"healthy"}


@pytest.mark.parametrize("answer", [502, 503, DROPPED])
def test_a_proxy_that_answers_for_the_engine_pages_and_restarts_nothing(answer):
    async def scenario(engine):
        await engine.wait(5)
        engine.routes = {"*": answer}
        await engine.wait(200)
        found = engine.monitor.assessment
        engine.routes = {}
        await engine.wait(5)
        return found

    engine = VirtualEngine()
    assert engine.play(scenario).reason == "proxy_answers"
    assert engine.restarted_at is None and engine.monitor.assessment.state == "healthy"


def test_a_wedge_does_not_end_because_the_proxy_begins_to_refuse_canaries():
    async def scenario(engine):
        engine.card = None
        await engine.wait(5)
        await engine.hang(seconds=60)
        engine.changes.clear()
        engine.routes = {"*": 502}
        engine.monitor.reprobe()
        await engine.wait(30)

    engine = VirtualEngine()
    engine.play(scenario)
    assert engine.states <= {"wedged", "down"} and not engine.monitor.served


def test_a_port_that_speaks_no_http_is_not_restarted_at_the_startup_limit():
    engine = VirtualEngine(health={"startup_limit": 30})
    engine.routes = {"*": DROPPED}
    engine.play(lambda engine: engine.wait(200))
    found = engine.monitor.described()
    assert (engine.restarted_at, found.reason) == (None, "startup_timeout")
    assert "gRPC" in found.notes[0]


@pytest.mark.parametrize("routes", [{}, {"/v1/loads": 404}])
def test_an_engine_that_comes_back_with_fewer_dp_ranks_is_healthy(routes):
    async def scenario(engine):
        await engine.wait(15)
        engine.dp_size, engine.routes = 2, routes
        await engine.wait(200)

    engine = VirtualEngine(dp_size=4)
    engine.play(scenario)
    assert engine.states == {"healthy"}
    assert routes or len(engine.monitor.assessment.ranks) == 2


@pytest.mark.parametrize(("waiting", "restarted"), [(2, False), (1, False), (0, True)])
def test_a_silent_stream_is_stuck_only_if_it_cannot_be_in_the_queue(waiting, restarted):
    async def scenario(engine):
        engine.card = None
        await engine.serve()
        engine.streaming, engine.counters_move, engine.routes = False, True, {CANARY: LATE}
        engine.load = {"num_running_reqs": 30, "num_waiting_reqs": waiting}
        await engine.wait(200)

    engine = VirtualEngine()
    engine.play(scenario)
    assert (engine.restarted_at is not None) is restarted
    assert engine.monitor.assessment.reason == ("output_stuck" if restarted else "queue_full")


@pytest.mark.slow
def test_a_full_engine_without_counters_is_not_restarted_while_its_own_check_passes():
    async def scenario(engine):
        engine.card, engine.routes = None, {"/v1/loads": 404}
        await engine.serve()
        engine.streaming, engine.routes[CANARY] = False, LATE
        await engine.wait(900)
        return engine.restarted_at, await engine.hang()

    restarted_while_full, seconds = VirtualEngine().play(scenario)
    assert restarted_while_full is None and seconds is not None


async def strand_requests_and_move_them(engine):
    """More requests are silent than the scheduler holds, and then the fallback takes them."""
    await engine.wait(5)
    engine.card, engine.counters_move, engine.routes = None, True, {CANARY: LATE}
    for running in 3, 3, 3, 4, 3:
        engine.load = {"num_running_reqs": running, "num_waiting_reqs": 0}
        engine.send()
        await engine.wait(5)
    assert engine.monitor.assessment.reason == "output_stuck"
    engine.requests.clear()


@pytest.mark.parametrize("waiting", [0, 1])
def test_stuck_output_outlasts_the_requests_that_showed_it(waiting):
    async def scenario(engine):
        await strand_requests_and_move_them(engine)
        engine.load = {"num_running_reqs": 3, "num_waiting_reqs": waiting}
        await engine.wait(125)

    engine = VirtualEngine()
    engine.play(scenario)
    assert engine.restarted_at and engine.monitor.assessment.reason == "output_stuck"


@pytest.mark.parametrize(("running", "restarted"), [(1, False), (0, True)])
def test_a_begun_stream_with_tools_is_stuck_once_it_has_left_the_scheduler(running, restarted):
    async def scenario(engine):
        engine.card = None
        await engine.serve()
        engine.requests[0] = structs.replace(engine.requests[0], has_tools=True)
        engine.streaming, engine.counters_move, engine.routes = False, True, {CANARY: LATE}
        engine.load = {"num_running_reqs": running, "num_waiting_reqs": 0}
        await engine.wait(200)

    engine = VirtualEngine()
    engine.play(scenario)
    assert (engine.restarted_at is not None) is restarted


@pytest.mark.parametrize("clients_stay", [False, True])
def test_requests_that_the_front_end_keeps_back_are_not_stuck_output(clients_stay):
    """A weight update that bypasses the relay waits for two long answers, and admits nothing."""

    async def scenario(engine):
        await engine.wait(5)
        engine.card, engine.counters_move, engine.routes = None, True, {CANARY: LATE}
        engine.load = {"num_running_reqs": 2, "num_waiting_reqs": 0}
        for _ in range(5):
            engine.send()
        await engine.wait(20)
        engine.requests[2:] = engine.requests[2:] if clients_stay else []
        await engine.wait(400)

    engine = VirtualEngine()
    engine.play(scenario)
    assert (engine.restarted_at, engine.monitor.assessment.reason) == (None, "queue_full")


def test_one_answer_ends_the_evidence_of_stuck_output():
    async def scenario(engine):
        await strand_requests_and_move_them(engine)
        engine.last_output = engine.now()
        engine.send()
        await engine.wait(400)

    engine = VirtualEngine()
    engine.play(scenario)
    assert (engine.restarted_at, engine.monitor.assessment.reason) == (None, "queue_full")


def test_requests_in_a_queue_that_the_engine_does_not_count_are_not_stuck_output():
    async def scenario(engine):
        await engine.wait(5)
        engine.card, engine.counters_move, engine.routes = None, True, {CANARY: LATE}
        engine.load = {"num_running_reqs": 1, "num_waiting_reqs": 1}
        for _ in range(3):
            engine.send()
        await engine.wait(200)

    engine = VirtualEngine()
    engine.play(scenario)
    assert (engine.restarted_at, engine.monitor.assessment.reason) == (None, "queue_full")


def test_stuck_output_pages_on_time_although_the_gpus_work():
    async def scenario(engine):
        await engine.serve()
        engine.streaming, engine.counters_move, engine.routes = False, True, {CANARY: LATE}
        engine.load = {"num_running_reqs": 30, "num_waiting_reqs": 0}
        await engine.wait(25)
        paged = engine.monitor.assessment
        await engine.wait(200)
        return paged.state, paged.reason, engine.restarted_at

    assert VirtualEngine().play(scenario) == ("wedged", "output_stuck", None)


def test_a_release_whose_scheduler_must_answer_for_its_loads_is_judged_like_any_other():
    async def scenario(engine):
        engine.timestamps, engine.card = False, None
        await engine.serve()
        await engine.hang(seconds=25)

    engine = VirtualEngine()
    engine.play(scenario)
    assert engine.monitor.assessment.reason == "scheduler_stalled"


def test_a_router_is_never_asked_what_only_its_workers_can_answer():
    async def scenario(engine):
        await engine.wait(5)
        engine.peers = {"decode": Assessment(State.WEDGED, HealthReason.SCHEDULER_STALLED, "")}
        engine.routes = {"*": LATE, "/health": 200}
        await engine.wait(200)

    engine = VirtualEngine(titles=())
    engine.play(scenario, role="router")
    assert (engine.restarted_at, engine.monitor.assessment.reason) == (None, "peer_stuck")


def transfer(queue_at, peer=HealthReason.IDLE, timestamps=True):
    """A decode server whose canaries pass. Returns the seconds until its restart, or None."""

    async def scenario(engine):
        state = State.HEALTHY if peer is HealthReason.IDLE else State.BUSY
        engine.peers, engine.timestamps = {"prefill": Assessment(state, peer, "")}, timestamps
        began = engine.now()
        for second in range(0, 500, 10):
            queues = {"decode_transfer_queue_reqs": queue_at(second)}
            engine.load = engine.load | {"disaggregation": queues}
            await engine.wait(10)
        return engine.restarted_at and engine.restarted_at - began

    engine = VirtualEngine()
    engine.ranks = dict.fromkeys(engine.ranks, LOOP | {"gpu": "idle"})
    return engine.play(scenario, role="decode")


@pytest.mark.parametrize("timestamps", [True, False])
def test_a_transfer_queue_that_only_grows_is_a_wedge(timestamps):
    assert 175 < transfer(lambda second: 1 + second // 10, timestamps=timestamps) < 200


def test_a_stalled_transfer_is_over_only_when_tokens_are_decoded_again():
    """The engine drops the requests that wait after a while, and canaries skip the transfer."""

    async def scenario(engine):
        engine.peers = {"prefill": Assessment(State.HEALTHY, HealthReason.IDLE, "")}
        for queued in *range(1, 9), 0, 0, 0:
            engine.load = engine.load | {"disaggregation": {"decode_transfer_queue_reqs": queued}}
            await engine.wait(10)
        before = engine.monitor.assessment
        engine.counters_move, engine.load = True, engine.load | {"num_running_reqs": 1}
        await engine.wait(15)
        return "wedged" in engine.states, before.state, before.works

    engine = VirtualEngine()
    engine.ranks = dict.fromkeys(engine.ranks, LOOP | {"gpu": "idle"})
    assert engine.play(scenario, role="decode") == (True, "healthy", False)
    assert engine.changes[-1].works


def test_an_orphaned_request_is_left_to_the_engines_own_time_out():
    assert transfer(lambda second: int(second < 310)) is None


@pytest.mark.parametrize("peer", [HealthReason.COMPILING, HealthReason.PAUSED])
def test_decode_waits_for_a_prefill_server_that_is_busy(peer):
    assert transfer(lambda second: 1 + second // 10, peer) is None


def call(engine, path, *tags):
    engine.admin_calls.append(AdminCall(path, engine.now(), engine.now(), 200, frozenset(tags)))


@pytest.mark.parametrize(
    ("release", "resume"),
    [("/release_memory_occupation", "/resume_memory_occupation"), ("/sleep", "/wake_up")],
)
def test_no_canary_is_sent_until_every_kind_of_memory_is_back(release, resume):
    async def canaries_after(engine, *arguments):
        call(engine, *arguments)
        engine.canaries.clear()
        await engine.wait(150)
        return len(engine.canaries)

    async def scenario(engine):
        await engine.wait(5)
        steps = (release,), (resume, "weights"), (resume, "kv_cache")
        return [await canaries_after(engine, *step) > 0 for step in steps]

    assert VirtualEngine().play(scenario) == [False, False, True]


def test_an_idle_engine_that_can_release_its_memory_unseen_gets_no_canary():
    async def scenario(engine):
        await engine.wait(200)
        idle = len(engine.canaries)
        engine.card = None
        engine.send()
        return idle, await engine.hang()

    idle, seconds = VirtualEngine(enable_memory_saver=True).play(scenario)
    assert idle == 1 and 300 <= seconds < 302


def test_a_release_that_bypasses_the_relay_is_seen_on_the_gpus():
    async def scenario(engine):
        await engine.serve()
        engine.memory_mib = 3000
        await engine.hang(dict.fromkeys(engine.ranks, LOOP | {"gpu": "idle"}), 300)

    engine = VirtualEngine(enable_memory_saver=True)
    engine.play(scenario)
    assert (engine.restarted_at, engine.monitor.assessment.reason) == (None, "paused")


def test_a_pause_that_bypasses_the_relay_is_seen_in_the_log():
    line = b'[2026-01-01 03:00:00] INFO:     127.0.0.1:5 - "POST /%b_generation HTTP/1.1" 200 OK\n'

    async def scenario(engine):
        engine.card = None
        await engine.wait(5)
        engine.monitor.log.feed(line % b"pause")
        assert await engine.hang(seconds=200) is None
        engine.monitor.log.feed(line % b"continue")
        return await engine.hang()

    assert 300 <= VirtualEngine().play(scenario) < 315


def test_a_sleeping_vllm_is_asked_before_each_canary():
    async def scenario(engine):
        engine.routes = {"/model_info": 404, "/get_model_info": 404, "/v1/loads": 404}
        engine.routes["/is_sleeping"] = {"is_sleeping": False}
        await engine.wait(5)
        engine.routes["/is_sleeping"] = {"is_sleeping": True}
        await engine.wait(200)
        asleep = len(engine.canaries), engine.monitor.assessment.reason
        engine.routes["/is_sleeping"] = {"is_sleeping": False}
        await engine.wait(15)
        return asleep

    engine = VirtualEngine()
    assert engine.play(scenario) == (1, "paused") and len(engine.canaries) > 1
