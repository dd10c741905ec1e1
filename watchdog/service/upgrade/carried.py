"""What carries over in an upgrade: it is read from the old `App`, and put into the new one."""

import os
import time
from pathlib import Path

from ...recovery.child.process import ChildState
from ...recovery.remedies.applied import LASTING
from ...recovery.settings import Remedy
from ..app import App
from ..config.model import Config
from .messages import EngineState, Handover, RemedyInForce


def fixed_settings(config: Config, state_dir: Path) -> dict[str, str]:
    """Any other setting may change with an upgrade."""
    fixed = {"admin": str(config.admin), "state_dir": str(state_dir)}
    fixed["engines"] = ", ".join(sorted(engine.name for engine in config.engines))
    for engine in config.engines:
        fixed[f"{engine.name}'s listen"] = str(engine.listen or "")
        fixed[f"{engine.name}'s upstream"] = engine.upstream or ""
    return fixed


def children_of(app: App) -> dict[str, ChildState]:
    return {name: each.child.state() for name, each in app.engines.items() if each.child}


def state_of(app: App) -> Handover:
    engines, children = {}, children_of(app)
    for name, runtime in app.engines.items():
        target = app.recovery.engines[name]
        remedies = app.recovery.remedies[name].in_force()
        engines[name] = EngineState(
            ready=runtime.monitor.assessment.ready,
            has_served=target.has_served,
            launch_has_served=runtime.monitor.has_served,
            drained=target.drained,
            relay=runtime.overlap.report(),
            remedies=tuple(
                RemedyInForce(e.remedy, e.until or 0.0, e.limit, e.by_hand) for e in remedies
            ),
            child=children.get(name),
            fallback_usable=runtime.overlap.fallback_usable,
        )
    return Handover(engines, app.incidents.status()["store"]["healthy"], (os.getpid(),))


def restore(app: App, state: Handover) -> None:
    """Everything but the engine's processes, which a failure of this one must not end."""
    now = time.monotonic()
    app.recovery.history.reload()
    for name, carried in state.engines.items():
        runtime, target = app.engines[name], app.recovery.engines[name]
        target.has_served = carried.has_served
        target.drained = carried.drained
        runtime.overlap.outputs_count_from = 0.0 if carried.ready else now
        runtime.overlap.take_report(carried.relay)
        if carried.fallback_usable and runtime.overlap.shared_fallback:
            runtime.trust_fallback()
        pid = carried.child.pid if carried.child else None
        runtime.take_over(pid, ready=carried.ready, has_served=carried.launch_has_served)
    for name, carried in state.engines.items():
        app.recovery.engines[name].engine.relay.drain(carried.drained)
        for each in carried.remedies:
            if each.remedy in LASTING:
                remedies = app.recovery.remedies[name]
                remedies.take_over(
                    Remedy(each.remedy), each.until - now, each.limit, by_hand=each.by_hand
                )
