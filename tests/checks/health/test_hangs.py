"""When a silent engine is restarted, with default settings, on a virtual clock."""

import pytest
from msgspec import structs

from sglang_watchdog.checks.health.assessment import Assessment, HealthReason, State
from sglang_watchdog.common.traffic import AdminCall
from sglang_watchdog.engine.gpu_faults import GpuFault
from sglang_watchdog.recovery.settings import RecoverySettings
from support.hangs import CASES, arguments_of
from support.virtual_engine import CANARY, H100, LOOP, VirtualEngine

HANGS = [case for case in CASES if "restart_within" in case["expect"]]
HEALTHY = [case for case in CASES if "healthy_for" in case["expect"]]
C10D = "torch/distributed/distributed_c10d.py"
GB10 = {"idle": (0, None, 11), "spinning": (96, None, 24), "working": (96, None, 62)}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["id"])


def rank(host, gpu, *frames, **more):
    frames = [frame.split("@") for frame in frames or ["synchronize@torch/cuda/streams.py"]]
    return {"frames": frames, "host": host, "gpu": gpu, **more}


def titled(*ranks, titles=("TP0", "TP1", "TP2", "TP3")):
    return {f"scheduler_{title}": each for title, each in zip(titles, ranks, strict=False)}


def ranks_of(case):
    return {title.removeprefix("sglang::"): each for title, each in case["ranks"].items()}


def hang(ranks, seconds=2000, arguments=None, health=None, **attributes):
    """Serve, then hang. Returns the seconds until the restart, or None, and the engine."""

    async def scenario(engine):
        await engine.serve()
        return await engine.hang(ranks, seconds)

    engine = VirtualEngine(ranks, health, **arguments_of(ranks) | (arguments or {}))
    vars(engine).update(attributes)
    return engine.play(scenario), engine


STUCK_KERNEL = titled(rank("spinning", "spinning"), rank("spinning", "spinning"))
LONG_STEP = titled(rank("spinning", "working"), rank("spinning", "working"))
RECEIVING = rank("asleep", "idle", f"broadcast@{C10D}", "receive@a.py")
REDUCING = rank("asleep", "idle", f"all_reduce@{C10D}", "step@a.py")
COMPILING = rank("gil", "idle", "lower@tilelang/engine/lower.py", "step@a.py")


@each(HANGS)
def test_a_reported_hang_is_restarted_in_time_and_its_odd_rank_is_named(case):
    seconds, engine = hang(ranks_of(case))
    limit = case["expect"]["restart_within"]
    assert limit - 5 < seconds < limit
    for name in case["expect"].get("names", ()):
        assert f"The odd rank is {name}" in engine.monitor.assessment.summary


def test_ranks_that_step_together_are_wedged_together():
    ranks = titled(*STUCK_KERNEL.values(), titles=("DP0_TP0", "DP1_TP1"))

    async def scenario(engine):
        await engine.serve()
        engine.requests[0] = structs.replace(engine.requests[0], dp_rank=1)
        await engine.hang(ranks)

    engine = VirtualEngine(ranks, **arguments_of(ranks))
    engine.play(scenario)
    wedges = [change for change in engine.changes if change.state == "wedged"]
    assert wedges and not any(each.partial or "DP rank" in each.summary for each in wedges)


@pytest.mark.slow
@each(HANGS)
def test_without_gpu_readings_no_hang_outlasts_the_engines_limit_for_a_step(case):
    seconds, engine = hang(ranks_of(case), card=None)
    assert seconds < 10 if case["expect"]["restart_within"] == 10 else 300 <= seconds < 302
    assert any("nvidia-smi" in note for note in engine.monitor.described().notes)


@each(HEALTHY)
def test_a_healthy_engine_is_left_alone(case):
    assert hang(ranks_of(case), case["expect"]["healthy_for"])[0] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "reason", "limit"),
    [
        (LONG_STEP, "long_prefill", "long_prefill"),
        (titled(RECEIVING, COMPILING), "compiling", "compiling"),
        (titled(RECEIVING, REDUCING | {"compiler": "nvcc"}), "compiling", "compiling"),
        (titled(RECEIVING, REDUCING | {"reads": 50_000}), "weight_update", "weight_update"),
        (titled(RECEIVING, REDUCING | {"gpu": "working"}), "long_prefill", "long_prefill"),
    ],
)
def test_work_that_is_seen_holds_until_its_limit_and_outranks_a_proof(ranks, reason, limit):
    seconds, engine = hang(ranks, health={"busy_limits": {limit: 200}})
    assert 200 < seconds < 330
    assert reason in {change.reason for change in engine.changes if change.state == "busy"}


def test_a_compiler_under_the_front_end_is_work_too():
    assert hang(titled(RECEIVING, REDUCING), 200, server=LOOP | {"compiler": "cc1plus"})[0] is None


@pytest.mark.parametrize("afterwards", [STUCK_KERNEL, titled(RECEIVING, REDUCING)])
@pytest.mark.parametrize("work", [LONG_STEP, titled(RECEIVING, COMPILING)])
@pytest.mark.parametrize("lasting", [20.1, 151.4])
def test_a_restart_comes_30_s_after_the_work_ends_at_the_earliest(work, afterwards, lasting):
    async def scenario(engine):
        await engine.serve()
        assert await engine.hang(work, lasting) is None
        return await engine.hang(afterwards)

    assert 30 <= VirtualEngine().play(scenario) < 40


def test_a_collection_adds_no_time_and_the_stillness_after_it_counts_from_its_end():
    async def scenario(engine):
        await engine.serve()
        assert (
            await engine.hang(titled(rank("gil", "idle"), STUCK_KERNEL["scheduler_TP1"]), 46)
            is None
        )
        return await engine.hang(STUCK_KERNEL)

    assert 28 < VirtualEngine().play(scenario) < 35
    assert 115 < hang(titled(rank("gil", "idle"), REDUCING))[0] < 120


def test_a_collection_gets_the_time_that_the_operator_sets_for_it():
    health = {"busy_limits": {"garbage_collection": 60}}
    assert 175 < hang(titled(rank("gil", "idle"), REDUCING), health=health)[0] < 182


@pytest.mark.parametrize(
    ("ranks", "attributes"),
    [
        pytest.param(STUCK_KERNEL, {"stacks_readable": False}, id="no stacks"),
        pytest.param(titled(rank("spinning", "idle"), REDUCING), {}, id="CPU beside an idle GPU"),
        pytest.param(titled(rank("gil", "spinning"), REDUCING), {}, id="the GIL is held"),
        pytest.param(
            titled(RECEIVING | {"host": "turning"}, REDUCING | {"host": "turning"}),
            {},
            id="ranks that only seem to stand in two collectives",
        ),
        pytest.param(STUCK_KERNEL, {"server": rank("gil", "idle")}, id="a busy front end"),
        pytest.param(
            STUCK_KERNEL, {"card": None, "arguments": {"device": "cpu"}}, id="it runs on CPUs"
        ),
    ],
)
def test_what_cannot_be_told_waits_for_restart_after(ranks, attributes):
    seconds, engine = hang(ranks, **attributes)
    assert 115 < seconds < 120 and not any(change.proven for change in engine.changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "attributes",
    [
        pytest.param({"card": None}, id="no readings"),
        pytest.param({"card": dict.fromkeys(H100, H100["spinning"])}, id="none ever showed work"),
        pytest.param({"gpu_pid_offset": 5000, "other_gpus": ["working"] * 2}, id="a neighbour's"),
    ],
)
def test_a_step_on_gpus_that_cannot_be_read_pages_early_and_gets_the_engines_limit(attributes):
    seconds, engine = hang(STUCK_KERNEL, **attributes)
    wedge = next(change for change in engine.changes if change.state == "wedged")
    assert 300 <= seconds < 302 and 20 <= wedge.stalled_for < 21


@pytest.mark.slow
@pytest.mark.parametrize(("said", "limit"), [(900, 900), (45.5, 45.5), (None, 300), ("soon", 300)])
def test_the_limit_for_a_step_is_the_one_that_the_engine_reports(said, limit):
    seconds, _ = hang(LONG_STEP, card=None, arguments={"watchdog_timeout": said})
    assert limit <= seconds < limit + 2


@pytest.mark.parametrize("given", [60, 120])
def test_a_restart_after_that_is_given_decides_whatever_the_engines_limit(given):
    seconds, _ = hang(LONG_STEP, card=None, recovery=RecoverySettings(restart_after=given))
    assert given - 5 < seconds < given


def test_a_rank_that_is_missing_leaves_it_undecided():
    assert 300 <= hang(titled(RECEIVING, REDUCING), arguments={"tp_size": 4})[0] < 302


@pytest.mark.parametrize(
    "attributes",
    [
        pytest.param({"other_gpus": ["working"] * 2}, id="a neighbour's GPUs work"),
        pytest.param({"gpu_pid_offset": 5000}, id="the driver lists the host's pids"),
        pytest.param({"card": {s: (u, 0, w) for s, (u, _, w) in H100.items()}}, id="only power"),
        pytest.param({"card": {s: (u, m, None) for s, (u, m, _) in H100.items()}}, id="no power"),
    ],
)
def test_a_hang_is_told_from_a_long_step_by_whatever_the_gpus_give(attributes):
    assert hang(STUCK_KERNEL, **attributes)[0] < 30
    assert hang(LONG_STEP, 200, **attributes)[0] is None


def test_a_card_without_traffic_or_limit_is_judged_by_its_own_power():
    def play(ranks):
        async def scenario(engine):
            engine.card, engine.power_limit = GB10, None
            engine.ranks = dict.fromkeys(ranks, LOOP | {"gpu": "idle"})
            await engine.wait(5)
            engine.ranks = LONG_STEP
            await engine.serve()
            return await engine.hang(ranks, 200)

        return VirtualEngine().play(scenario)

    assert play(STUCK_KERNEL) < 30 and play(LONG_STEP) is None


def test_gpus_that_differ_and_cannot_be_matched_to_their_ranks_are_no_evidence():
    ranks = titled(rank("asleep", "spinning"), rank("spinning", "idle"))
    assert 300 <= hang(ranks, gpu_pid_offset=5000)[0] < 302


@pytest.mark.slow
@pytest.mark.parametrize(
    ("power", "limit", "restarted_at"), [(340, 700, None), (250, 700, 300), (340, None, 300)]
)
def test_a_gpu_that_keeps_its_power_and_moves_no_memory_is_not_still(power, limit, restarted_at):
    card = {"working": (100, 55, 320), "spinning": (100, 1, power)}
    seconds, _ = hang(STUCK_KERNEL, 400, card=card, power_limit=limit)
    assert seconds == (restarted_at and pytest.approx(restarted_at, abs=1))


def test_ranks_whose_other_threads_work_are_not_out_of_step():
    assert hang(titled(RECEIVING, REDUCING | {"thread_works": True}))[0] > 115


def test_an_engine_core_that_works_while_its_workers_sleep_gets_time():
    ranks = {"EngineCore": rank("python", "idle"), "Worker_TP0": rank("asleep", "idle")}
    assert hang(ranks, arguments={"tp_size": 1})[0] > 115


def test_memory_that_another_tenant_frees_is_no_pause():
    async def scenario(engine):
        await engine.serve()
        engine.memory_mib = 3000
        return await engine.hang(titled(RECEIVING, REDUCING), 60)

    assert VirtualEngine().play(scenario) < 10


def test_a_call_that_a_hung_engine_never_answers_buys_no_time():
    async def scenario(engine):
        await engine.serve()
        await engine.hang(STUCK_KERNEL, 5)
        engine.admin_calls.append(AdminCall("/load_lora_adapter", engine.now(), None, None))
        return await engine.hang(seconds=60)

    assert VirtualEngine().play(scenario) < 25


def test_a_starting_engine_whose_config_file_may_name_more_ranks_is_left_to_load():
    engine = VirtualEngine()
    engine.command, engine.routes = ("sglang", "serve", "--config", "a.yaml"), {"/health": 503}
    assert engine.play(lambda engine: engine.hang(titled(REDUCING, REDUCING), 200)) is None


@pytest.mark.parametrize(
    ("titles", "tied"),
    [
        (("DP0_TP0", "DP0_TP1", "DP1_TP0", "DP1_TP1"), False),
        (("DP0_TP0", "DP0_TP1", "DP1_TP2", "DP1_TP3"), True),
        (("MOE_DP0_TP0", "MOE_DP0_TP1", "MOE_DP1_TP2", "MOE_DP1_TP3"), True),
    ],
)
def test_work_excuses_only_the_ranks_that_are_tied_to_it(titles, tied):
    ranks = titled(RECEIVING, RECEIVING, RECEIVING, COMPILING, titles=titles)
    seconds, _ = hang(ranks, 200, arguments={"tp_size": 2, "enable_dp_attention": False})
    assert seconds is None if tied else seconds < 30


@pytest.mark.parametrize("served_for", [20, 23, 26, 29])
@pytest.mark.parametrize("behind_router", [True, False])
def test_a_desync_is_proven_in_time_although_no_request_passes_this_engines_relay(
    served_for, behind_router
):
    async def scenario(engine):
        def router(stalled_for):
            return [Assessment(State.HEALTHY, HealthReason.PROGRESS, "", False, stalled_for)]

        if behind_router:
            engine.routers = lambda: router(0)
        else:
            engine.counters_move, engine.load = True, engine.load | {"num_running_reqs": 3}
        await engine.wait(served_for)
        began, engine.counters_move = engine.now(), False
        if behind_router:
            engine.routers = lambda: router(engine.now() - began)
        return await engine.hang(titled(RECEIVING, REDUCING))

    assert VirtualEngine().play(scenario, role="decode") < 10


def test_idle_time_never_counts():
    async def scenario(engine):
        await engine.serve()
        engine.requests.clear()
        assert await engine.hang(STUCK_KERNEL, 300) is None
        engine.send()
        return await engine.hang()

    assert 28 < VirtualEngine(health={"canary": False}).play(scenario) < 36


def test_a_log_line_about_compiling_buys_time_only_where_no_rank_is_seen():
    def play(**attributes):
        async def scenario(engine):
            await engine.serve()
            await engine.hang(STUCK_KERNEL, 1)
            engine.monitor.log.feed(
                b"[2026-01-01 03:00:00 TP0] Entering DeepGEMM JIT Pre-Compile\n"
            )
            return await engine.hang(seconds=200)

        engine = VirtualEngine()
        vars(engine).update(attributes)
        return engine.play(scenario)

    assert play() < 35 and play(stacks_readable=False) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "restarted"),
    [
        (titled(REDUCING, REDUCING), True),
        (STUCK_KERNEL, True),
        (titled(REDUCING, REDUCING | {"reads": 50_000}), False),
        (titled(REDUCING, rank("python", "idle")), False),
        (titled(REDUCING, REDUCING | {"host": "turning"}), False),
        (LONG_STEP, False),
    ],
)
@pytest.mark.parametrize("card", [H100, None])
def test_a_start_in_which_nobody_works_ends_early(ranks, restarted, card):
    engine = VirtualEngine()
    engine.card, engine.routes = card, {"/health": 503}
    seconds = engine.play(lambda engine: engine.hang(ranks, 400))
    # Without GPU readings, a rank that spins may be computing.
    if restarted and (card or ranks is not STUCK_KERNEL):
        found = engine.monitor.described()
        assert (
            120 < seconds < 180 and found.reason == "startup_stalled" and found.evidence["stacks"]
        )
    else:
        assert seconds is None


def test_gpu_faults_are_in_the_reason_and_the_evidence_unless_they_are_a_neighbours():
    ours = GpuFault("ecc", "GPU 1 has 2 uncorrected ECC errors", "GPU-1")
    theirs = GpuFault("throttling", "GPU 2 is slowed by heat", "GPU-2")
    _, engine = hang(STUCK_KERNEL, gpu_faults=[ours, theirs], other_gpus=["working"])
    page = next(change for change in engine.changes if change.state == "wedged")
    assert page.summary.endswith("GPU faults: GPU 1 has 2 uncorrected ECC errors.")
    assert [fault["text"] for fault in page.evidence["gpu_faults"]] == [ours.text]
    assert [(gpu["rank"], gpu["state"]) for gpu in page.evidence["gpus"]] == [
        ("scheduler_TP0", "spinning"),
        ("scheduler_TP1", "spinning"),
        (None, "working"),
    ]


@pytest.mark.parametrize("streams", [False, True])
def test_a_healthy_engine_is_asked_seldom_and_never_sampled(streams):
    engine = VirtualEngine()
    engine.play(lambda engine: engine.serve(300) if streams else engine.wait(300))
    assert engine.calls["py-spy"] == 0 and engine.calls["nvidia-smi"] <= 20
    assert 25 <= engine.calls["/v1/loads"] <= 35 and engine.calls[CANARY] <= (1 if streams else 30)


def test_a_stall_goes_on_when_the_stream_that_showed_it_has_left():
    """The stream moves to the fallback, or its client hangs up, before the canary is overdue."""

    async def scenario(engine):
        await engine.serve()
        await engine.hang(STUCK_KERNEL, 0)
        while engine.monitor.assessment.state is State.HEALTHY:
            await engine.wait(0.25)
        engine.requests.clear()
        engine.changes.clear()
        await engine.wait(20)
        stalled = engine.states
        engine.hung = False
        await engine.serve()
        return stalled, engine.monitor.assessment.state

    stalled, afterwards = VirtualEngine(STUCK_KERNEL, **arguments_of(STUCK_KERNEL)).play(scenario)
    assert "healthy" not in stalled and afterwards is State.HEALTHY
