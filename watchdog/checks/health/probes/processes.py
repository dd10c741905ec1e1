"""Keeps track of the engine's processes, and samples their stacks while progress is overdue."""

from asyncio import to_thread

from ....engine import processes
from ....engine.client import Identity
from ....engine.command import address_of
from ....engine.layout import Layout
from ....engine.processes import SERVER, ProcessStatus, ProcessTree
from ..assessment import HealthReason, State
from .launch import EngineReplaced, Launch
from .worker_messages import NodeOrder

_SHOWN_BY_SAMPLES = (
    HealthReason.COMPILING,
    HealthReason.LONG_PREFILL,
    HealthReason.WEIGHT_UPDATE,
    HealthReason.GARBAGE_COLLECTION,
    HealthReason.PAUSED,
)


async def poll(launch: Launch) -> float:
    state, sampler = launch.assessment.state, launch.sampler
    interval = launch.context.settings().poll_interval
    if launch.context.now() - launch.searched_at >= interval * (3 if state is State.DOWN else 1):
        launch.searched_at = launch.context.now()
        await _keep_track(launch)
    if not _needs_samples(launch):
        if state in (State.HEALTHY, State.BUSY) and sampler.since is not None:
            sampler.clear()
    elif sampler.is_due:
        await sampler.take(launch.tree)
        launch.context.wake.set()
    return (
        interval / 2
        if state is State.HEALTHY and not launch.assessment.stalled_for
        else interval / 8
    )


async def ask_workers(launch: Launch) -> float:
    context, state = launch.context, launch.assessment.state
    order = NodeOrder(
        starting=state is State.STARTING,
        has_served=launch.served,
        serving=state is State.HEALTHY,
        has_requests=bool(launch.facts.traffic.requests),
    )
    await context.workers.poll(context.layout, order)
    return context.settings().poll_interval


def _needs_samples(launch: Launch) -> bool:
    """An engine that makes progress is never sampled."""
    assessment, facts = launch.assessment, launch.facts
    if assessment.proven or assessment.state is State.DOWN:
        return False
    if not facts.has_served:
        slow = launch.context.now() - facts.launched_at >= launch.context.settings().wedged_after
        return slow and bool(launch.tree.ranks)
    explained = any(rank.reason in _SHOWN_BY_SAMPLES for rank in assessment.ranks)
    # Work that only the log has shown is checked too. A pause that was ordered needs no check.
    unchecked = launch.sampler.since is not None or assessment.reason is HealthReason.COMPILING
    return assessment.state in (State.SUSPECT, State.WEDGED) or (explained and unchecked)


async def _keep_track(launch: Launch) -> None:
    facts, identity, state = launch.facts, launch.identity, launch.assessment.state
    context = launch.context
    if identity and facts.has_served and not launch.arguments_read and state is not State.DOWN:
        await _read_arguments(launch, identity)
    elif state is State.HEALTHY and facts.served_after_death(context.settings().wedged_after):
        # The process that died was not needed, or has been replaced, so search afresh.
        launch.tree, launch.arguments_read = ProcessTree(), False
    elif state is State.DOWN or facts.processes.get(SERVER) is ProcessStatus.DEAD:
        await _look_for_successor(launch)
    elif not facts.has_served and (launch.pid or identity):
        await _find(launch)
    elif facts.has_served and not launch.searched:
        await _find(launch)  # An engine that refuses to identify itself still has its port.
    elif not facts.has_served:
        # An engine that is loading has no port yet, so it is found by its command line.
        if launch.tree.confirmed:
            tree = await to_thread(processes.process_tree, launch.tree.processes[0].pid)
        else:
            tree = await to_thread(processes.find_successor, context.last_tree, context.client.url)
        if tree.confirmed:
            _adopt(launch, tree)


async def _find(launch: Launch) -> None:
    if launch.pid:
        tree = await to_thread(processes.process_tree, launch.pid, is_child=True)
        given, asked = tree.port, address_of(launch.context.client.url)[1]
        launch.facts.misplaced = (given, asked) if given and given != asked else None
    else:
        tree = await to_thread(processes.find_engine, launch.context.client.url)
    launch.searched = True
    if tree.processes:
        _adopt(launch, tree)


def _adopt(launch: Launch, tree: ProcessTree) -> None:
    context = launch.context
    if tree.confirmed and tree.launcher != context.last_tree.launcher:
        context.layout = Layout.from_command(tree.launcher)
    if tree.confirmed:
        launch.facts.calls_count_from = max(
            launch.facts.calls_count_from, launch.context.now() - tree.processes[0].age()
        )
    launch.tree = context.last_tree = tree.keeping_vanished(launch.tree)


async def _look_for_successor(launch: Launch) -> None:
    """Look for an engine that something other than the watchdog has started in this one's place."""
    if launch.pid:
        return
    context = launch.context
    old = launch.tree if launch.tree.processes else context.last_tree
    tree = await to_thread(processes.find_successor, old, context.client.url)
    if tree.confirmed and launch.assessment.state is not State.HEALTHY:
        successor = Launch(context)
        _adopt(successor, tree)
        raise EngineReplaced(successor)
    if not launch.facts.has_served and launch.tree.confirmed:
        launch.facts.launch_failed = True
        launch.context.wake.set()


async def _read_arguments(launch: Launch, identity: Identity) -> None:
    if not launch.tree.processes or launch.assessment.state is State.HEALTHY:
        await _find(launch)
    # The schedulers answer this request themselves, so a stalled engine never would.
    answers = launch.assessment.state in (State.HEALTHY, State.BUSY)
    if answers and (found := await launch.context.client.settings()):
        version, arguments = found
        launch.arguments_read = True
        if "tp_size" in arguments:
            launch.context.layout = Layout.from_arguments(arguments)
        await ask_workers(launch)
        launch.context.on_start(identity, version, arguments)
