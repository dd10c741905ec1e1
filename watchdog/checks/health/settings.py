"""Settings for judging an engine's health."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from ...common.setting_types import Duration, PositiveDuration, Secret, Section, Url
from ...engine.roles import Role


def _as_url(address: object) -> object:
    return f"http://{address}" if isinstance(address, str) and "://" not in address else address


class BusyLimits(Section):
    """How long each known cause may explain an engine's silence."""

    long_prefill: Duration = 600.0
    """How long prefill may go on, or a GPU may compute, with no output."""
    queue_full: Duration = 1800.0
    """How long a working engine may leave all the requests that the watchdog can see queued."""
    tool_call: Duration = 600.0
    """How long a silent stream with tools is reported as a call that the parser is buffering."""
    compiling: Duration = 1800.0
    """How long the engine may compile kernels with no output."""
    weight_update: Duration = 1800.0
    """How long a weight update may take, or weights may be read."""
    paused: Duration = 3600.0
    """How long a pause explains silence; then it pages as a wedge, but is not restarted."""
    garbage_collection: Duration | None = None
    """How long a few ranks may hold the GIL while the rest wait; unset, it adds no time."""
    transfer: Duration | None = None
    """How long no KV transfer may end; unset, 3 times `wedged_after`, or 330s if none is added."""
    router_trust: Duration = 120.0
    """How long a router may take to notice that an engine behind it has come back, or has gone."""
    slots_held: Duration | None = None
    """How long cancelled requests may keep others queued; unset, 3 times `wedged_after`."""


class HealthSettings(Section):
    wedged_after: PositiveDuration = 20.0
    """How long progress may be overdue, with no known cause, before the engine is `wedged`."""
    suspect_after: PositiveDuration = 3.0
    """How long progress may be overdue before `suspect`; capped at half of `wedged_after`."""
    startup_limit: PositiveDuration = 1800.0
    """How long an engine may take from its launch to its first answer."""
    canary: bool = True
    """Whether to send a one-token request after silence."""
    canary_interval: PositiveDuration = 10.0
    """The time between probes while nothing is in doubt; capped at half of `wedged_after`."""
    stacks: bool = True
    """Whether to sample the ranks' stacks with py-spy when progress is overdue."""
    busy_limits: BusyLimits = BusyLimits()
    """How long each known cause may explain an engine's silence."""

    @property
    def suspect_time(self) -> float:
        return min(self.suspect_after, self.wedged_after / 2)

    @property
    def poll_interval(self) -> float:
        return self.suspect_time / 3

    @property
    def calm_interval(self) -> float:
        return min(self.canary_interval, self.wedged_after / 2)

    def limit(self, given: float | None) -> float:
        """A busy limit, or the default for one that is unset."""
        return 3 * self.wedged_after if given is None else given


class EngineHealthSettings(Section):
    """The health settings that each engine has for itself."""

    role: Role = Role.REGULAR
    """`regular`, `prefill`, `decode` or `router`. A server's own prefill or decode mode wins."""
    peers: tuple[str, ...] | None = None
    """The engines behind this router, or its prefill or decode peers; unset, all that fit."""
    canary_model: str | None = None
    """The model that canaries ask for; unset, the first that the engine lists."""
    log_file: Path | None = None
    """The engine's log file, which is followed through rotation."""
    log_unit: str | None = None
    """The systemd unit whose journal holds the engine's log."""
    workers: tuple[Annotated[Url, BeforeValidator(_as_url)], ...] = ()
    """`HOST:PORT` of `sglang-watchdog worker` on each other host. `--take-port` needs none."""
    worker_token: Secret | None = None
    """The token that an engine's hosts share."""

    @model_validator(mode="after")
    def _workers_need_a_token(self) -> Self:
        if self.workers and self.worker_token is None:
            raise ValueError("workers need a worker_token")
        return self
