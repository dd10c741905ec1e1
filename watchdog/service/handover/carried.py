"""What carries over to the next serving process: it is read from one `App` and put into another."""

import contextlib
import os
import time
from pathlib import Path

import msgspec

from ...recovery.remedies.applied import LASTING
from ...recovery.settings import Remedy
from ...relay.overlap import RelayReport
from ..app import App
from ..config.model import Config
from ..worker.app import WorkerApp
from .messages import EngineState, Handover, LastKnown, RemedyInForce

_MAX_KNOWN = 16_384
"""A checkpoint is one packet, so what an engine says must not be able to fill it."""


def fixed_settings(config: Config, state_dir: Path) -> dict[str, str]:
    """Any other setting may change with an upgrade."""
    fixed = {"admin": str(config.admin), "state_dir": str(state_dir)}
    fixed["engines"] = ", ".join(sorted(engine.name for engine in config.engines))
    for engine in config.engines:
        fixed[f"{engine.name}'s listen"] = str(engine.listen or "")
        fixed[f"{engine.name}'s upstream"] = engine.upstream or ""
    return fixed


def state_of(app: App, *, with_requests: bool = False) -> Handover:
    engines = {
        name: EngineState(child=child.state(), as_worker=app.worker.state)
        for name, child in app.children.items()
        if isinstance(app, WorkerApp)
    }
    for name, runtime in app.engines.items():
        target, overlap = app.recovery.engines[name], runtime.overlap
        remedies = app.recovery.remedies[name].in_force()
        engines[name] = EngineState(
            ready=runtime.monitor.assessment.ready,
            has_served=target.has_served,
            launch_has_served=runtime.monitor.has_served,
            drained=target.drained,
            relay=overlap.report() if with_requests else RelayReport(fallback=overlap.fallback_url),
            remedies=tuple(
                RemedyInForce(e.remedy, e.until or 0.0, e.limit, e.by_hand) for e in remedies
            ),
            child=runtime.child.state() if runtime.child else None,
            fallback_usable=overlap.fallback_usable,
            workers=runtime.monitor.workers.state(),
            last_known=_encoded(LastKnown(runtime.identity, runtime.monitor.last_tree)),
            members=runtime.fleet.discovery.state(),
        )
    healthy = app.incidents.status()["store"]["healthy"]
    return Handover(engines, healthy, (os.getpid(),), app.reloaded)


def _encoded(known: LastKnown) -> bytes:
    with contextlib.suppress(UnicodeError):  # A command line may hold any bytes.
        if len(data := msgspec.json.encode(known)) <= _MAX_KNOWN:
            return data
    return b""


def restore(app: App, state: Handover) -> None:
    """Call it once no other process reads the engine's output."""
    now = time.monotonic()
    app.recovery.history.reload()
    for name, child in app.children.items():
        if files := state.engines[name].child:
            child.adopt(files)
        if isinstance(app, WorkerApp):
            app.worker.state = state.engines[name].as_worker
    for name, runtime in app.engines.items():
        carried, target = state.engines[name], app.recovery.engines[name]
        target.has_served, target.drained = carried.has_served, carried.drained
        with contextlib.suppress(msgspec.MsgspecError):
            known = msgspec.json.decode(carried.last_known, type=LastKnown)
            runtime.identity = known.identity
            runtime.monitor.recall_processes(known.processes)
        runtime.overlap.outputs_count_from = 0.0 if carried.ready else now
        runtime.overlap.take_report(carried.relay)
        if carried.fallback_usable and runtime.overlap.shared_fallback:
            runtime.trust_fallback()
        runtime.monitor.workers.resume(carried.workers)
        runtime.fleet.discovery.resume(carried.members)
        runtime.take_over(ready=carried.ready, has_served=carried.launch_has_served)
    for name, remedies in app.recovery.remedies.items():
        app.engines[name].director.drain(state.engines[name].drained)
        for each in state.engines[name].remedies:
            if each.remedy in LASTING:
                left = each.until - now
                remedies.take_over(Remedy(each.remedy), left, each.limit, by_hand=each.by_hand)
