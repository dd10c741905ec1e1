"""What the probes of one engine keep from one launch to the next."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ....engine.client import CanaryForm, EngineClient, Identity
from ....engine.layout import Layout
from ....engine.processes import ProcessTree
from ....engine.roles import Role
from ..facts import NEVER
from ..metrics import HealthMetrics
from ..settings import EngineHealthSettings, HealthSettings
from .gpu_watch import GpuWatch
from .log_follower import LogFollower
from .workers import Workers


@dataclass(slots=True)
class ProbeContext:
    name: str
    client: EngineClient
    settings: Callable[[], HealthSettings]
    """A function, because a reload replaces the settings."""
    own: EngineHealthSettings
    metrics: HealthMetrics
    on_start: Callable[[Identity, str | None, dict[str, Any]], None]
    now: Callable[[], float]
    """The clock, on the scale of `time.monotonic`."""
    gpus: GpuWatch
    log: LogFollower
    workers: Workers
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    """A probe sets this to have the engine assessed at once."""

    # Written by `Launch`.
    calls_count_from: float = NEVER
    # Written by the HTTP probe.
    last_role: Role | None = None
    """An engine that is loading cannot say its role, and keeps the one that it had."""
    # Written by the process probe.
    last_tree: ProcessTree = field(default_factory=ProcessTree)
    layout: Layout = field(default_factory=Layout)
    # Written by `Canaries`.
    canary_form: CanaryForm | None = None
    # Written by `StackSampler`.
    stacks_forbidden: bool = False
