"""Polls the engine's HTTP server for its identity, its scheduler statistics and any pause."""

from dataclasses import replace

from ....common.http import ConnectionFailure
from ....engine.client import Answer
from ....engine.roles import Role
from ..assessment import HealthReason, State
from ..rules.schedule import canary_is_safe, poll_is_due
from .launch import EngineReplaced, Launch


async def poll(launch: Launch) -> float:
    facts = launch.facts
    if poll_is_due(launch.views(), launch.assessment, launch.polled_at):
        launch.polled_at = launch.context.now()
        await (_read_stats(launch) if launch.identity else _identify(launch))
        if not facts.connection_failure:
            await _check_health(launch)
            await _check_pause(launch)
    return launch.context.settings().poll_interval / 4


async def ask_own_check(launch: Launch) -> float:
    """Without counters, only the engine can say whether silent requests are being decoded."""
    facts, settings = launch.facts, launch.context.settings()
    if facts.role is not Role.ROUTER and any(
        not view.has_counters
        and view.due_since() is not None
        and canary_is_safe(view, after_restart=False)
        for view in launch.views()
        if view.age(view.delivered_at) >= settings.poll_interval
    ):
        answer = await launch.context.client.call("/health_generate", timeout=settings.wedged_after)
        if answer.ok:
            facts.health_passed_at = launch.context.now()
        elif answer.status == 503 or answer.failure is ConnectionFailure.SILENT:
            facts.health_failed_at = launch.context.now()
    return settings.poll_interval / 2


async def _call(launch: Launch, path: str) -> Answer:
    return await launch.context.client.call(path, timeout=launch.context.settings().suspect_time)


def _note_connection(launch: Launch, answer: Answer, began: float) -> None:
    """`answer` must be to a request that the HTTP server answers by itself."""
    facts, context = launch.facts, launch.context
    # A router gives such a status for its workers, which says nothing about itself.
    by_proxy = answer.from_proxy and facts.role is not Role.ROUTER
    failure = ConnectionFailure.DROPPED if by_proxy else answer.failure
    is_over = facts.is_child and facts.launch_failed
    if failure is ConnectionFailure.OWN:
        interval = context.settings().poll_interval
        facts.exclude_interval(began - interval, context.now() + interval)
    elif not failure and launch.assessment.state is State.DOWN and not is_over:
        # It answers again. If only the network or a proxy was down, the engine may have run on.
        ran_on = launch.assessment.reason in (HealthReason.UNREACHABLE, HealthReason.PROXY_ANSWERS)
        raise EngineReplaced(Launch(context, found_running=ran_on))
    elif failure is not facts.connection_failure:
        facts.connection_failure, facts.failing_since = failure, began
        context.wake.set()
    if failure is ConnectionFailure.REFUSED and launch.recalled:
        launch.forget_before(began)
    if not failure:
        launch.canaries.note_server_answered(began)


async def _identify(launch: Launch) -> None:
    began, facts, context = launch.context.now(), launch.facts, launch.context
    found = await context.client.identify(context.own.role)
    _note_connection(launch, found if isinstance(found, Answer) else Answer(200), began)
    if not isinstance(found, Answer):
        facts.is_follower = not found.model_path and await context.client.only_answers_probes()
        facts.role = context.last_role = found.role
        await _read_stats(launch)  # This comes first, so that the first canaries know the ranks.
        launch.identity = replace(found, model=context.own.canary_model or found.model)
        facts.key_refused, facts.canary_usable = False, True
        context.wake.set()
    elif 400 <= found.status < 500:
        # No canary is safe until the engine's role is known, so a later round asks again.
        await _read_stats(launch)  # Its metrics need no key.
        facts.key_refused, facts.canary_usable = found.key_refused, False


async def _read_stats(launch: Launch) -> None:
    began, facts, stats = launch.context.now(), launch.facts, launch.stats
    if facts.role is Role.ROUTER:
        # Its other routes wait for its workers, so a hung worker would seem to be the router.
        return _note_connection(launch, await _call(launch, "/health"), began)
    has_loads = stats.offers("/v1/loads") and stats.note_loads(await _call(launch, "/v1/loads"))
    # In some releases the scheduler itself must answer /v1/loads, so silence there is no sign
    # of the HTTP server. /metrics is, but a gateway may refuse that one route.
    reached = has_loads
    if not has_loads and (stats.offers("/v1/loads") or not stats.offers("/metrics")):
        _note_connection(launch, await _call(launch, "/v1/models"), began)
        if facts.connection_failure:
            return None
    # The counters in /metrics move with every step, and those of /v1/loads only with every 15th.
    overdue = launch.assessment.stalled_for > launch.context.settings().poll_interval
    if stats.offers("/metrics") and (overdue or not (has_loads and stats.loads_have_counters)):
        answer = await _call(launch, "/metrics")
        reached |= stats.note_metrics(answer, primary=not has_loads)
        if not (reached or stats.offers("/v1/loads")):
            _note_connection(launch, await _call(launch, "/v1/models"), began)
    else:
        stats.skip_metrics()
    if reached:
        _note_connection(launch, Answer(200), began)
    if stats.finish_round():
        launch.arguments_read = False
        launch.forget_before(began)
    launch.check_memory()
    facts.has_served |= launch.found_running and stats.show_service
    return None


async def _check_health(launch: Launch) -> None:
    """Where no canary gets through, `/health` is all that can show that the engine has come up."""
    facts = launch.facts
    refusals = [rank.canary_status for rank in facts.ranks.values() if rank.canary_status]
    if facts.has_served or (facts.canary_usable and not refusals):
        return
    answer = await _call(launch, "/health")
    # If a gateway refuses this too, waiting would hold the clients' requests for ever.
    all_refused = 400 <= answer.status < 500 and all(status < 500 for status in refusals)
    facts.has_served = answer.ok or all_refused
    if answer.ok and not launch.found_running:
        facts.health_passed_at = launch.context.now()


async def _check_pause(launch: Launch) -> None:
    facts, state = launch.facts, launch.assessment.state
    if launch.identity is None or not (state is State.SUSPECT or facts.says_paused):
        return
    if not launch.identity.native:
        facts.says_paused = await launch.canaries.says_asleep()
    elif (await _call(launch, "/ready")).status != 503:
        facts.says_paused = False
    elif not facts.says_paused:
        # A failed /health turns both to 503, so only /ready can show that a pause has ended.
        facts.says_paused = (await _call(launch, "/ping")).ok
