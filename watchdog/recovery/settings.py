"""How an engine is restarted (`restart`), and when (`recovery`)."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..common.setting_types import (
    Duration,
    PositiveDuration,
    Secret,
    SecretUrl,
    Section,
    Url,
    check_url,
)
from ..engine.roles import Role


def _split_command(value: object) -> object:
    if isinstance(value, str):
        try:
            value = shlex.split(value)
        except ValueError as error:
            raise ValueError(f"cannot split the command: {str(error).lower()}") from None
    if isinstance(value, list | tuple):
        value = [str(word) if type(word) is int else word for word in value]
        if not value or not value[0]:
            raise ValueError("the command is empty")
        if any("\0" in word for word in value if isinstance(word, str)):
            raise ValueError("the command holds a NUL character")
    return value


def _check_docker_host(host: str) -> str:
    if host.startswith("unix:///"):
        return host
    try:
        return check_url(host.replace("tcp://", "http://", 1))
    except ValueError:
        raise ValueError("write it like unix:///run/docker.sock or tcp://127.0.0.1:2375") from None


Command = Annotated[tuple[str, ...], BeforeValidator(_split_command)]
"""A list of words, or one string that is split as a shell would split it."""
_KubernetesName = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class SystemdSettings(Section):
    # Globs and a leading dash are refused, so that systemctl acts on this one unit alone.
    unit: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9:_.@\\-]*$")]
    """The engine's unit, such as `sglang.service`."""
    user: bool = False
    """Whether the unit belongs to this user's own manager (`systemctl --user`)."""


class DockerSettings(Section):
    container: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
    """The name or id of the engine's container."""
    host: Annotated[str, AfterValidator(_check_docker_host)] = "unix:///var/run/docker.sock"
    """Where the Docker Engine API listens: `unix://PATH`, `tcp://HOST:PORT` or an https URL."""


class KubernetesSettings(Section):
    method: Literal["liveness", "delete_pod"] = "liveness"
    """`liveness` fails the engine container's probe; `delete_pod` calls the API and needs RBAC."""
    pod: _KubernetesName | None = None
    """The pod to delete; by default `$POD_NAME`, or else this host's name."""
    namespace: _KubernetesName | None = None
    """The pod's namespace; by default the service account's own."""
    api_server: Url | None = None
    """The API server; by default the one that the pod's environment names."""
    service_account_dir: Path = _SERVICE_ACCOUNT
    """The directory that holds `token`, `ca.crt` and `namespace`."""


class RestartWebhookSettings(Section):
    url: SecretUrl
    """Gets one JSON POST for each restart, and answers 2xx once the restart is under way."""
    token: Secret | None = None
    """Sent as `Authorization: Bearer`."""


class RestartSettings(Section):
    """How to restart one engine. Give at most one way; with none, the watchdog only reports."""

    command: Command | None = None
    """A command that replaces the engine; it runs without a shell."""
    systemd: SystemdSettings | None = None
    """Kill and start a systemd unit."""
    docker: DockerSettings | None = None
    """Kill and start a Docker container."""
    kubernetes: KubernetesSettings | None = None
    """Have Kubernetes replace the engine's container or its pod."""
    webhook: RestartWebhookSettings | None = None
    """Ask another service to replace the engine."""
    timeout: PositiveDuration = 60.0
    """How long the action may take; the time that the new engine needs to load is not counted."""
    kill_first: bool = False
    """Kill the engine's processes before the command, webhook or liveness failure."""
    stop_timeout: Duration = 10.0
    """How long `run`, when it is told to stop, waits for the engine before it kills it."""

    @model_validator(mode="after")
    def _one_restarter(self) -> Self:
        restarters = ("command", "systemd", "docker", "kubernetes", "webhook")
        given = [restarter for restarter in restarters if getattr(self, restarter) is not None]
        if len(given) > 1:
            raise ValueError(f"give one way to restart, not {' and '.join(given)}")
        return self


class Remedy(StrEnum):
    FLUSH_CACHE = "flush_cache"
    BYPASS_CACHE = "bypass_cache"
    CAP_CONCURRENCY = "cap_concurrency"
    RESTART = "restart"


def names_a_pair(group: tuple[str, ...]) -> bool:
    """Whether a group is that of the two roles, which holds across watchdogs too."""
    return set(group) == {Role.PREFILL, Role.DECODE}


class RecoverySettings(Section):
    """When to restart, and how often."""

    restart_after: Duration | None = None
    """How long an unproven wedge may last; a quarter of it if every rank is seen to do no work.
    Unset, 120s, or the engine's own limit for a step where GPUs that cannot be read may compute."""
    down_grace: Duration = 10.0
    """How long an engine that is down is left to its own supervisor (at most `restart_after`)."""
    min_interval: Duration = 60.0
    """The least time between two restarts; it doubles with each further one in the window."""
    max_restarts: int = Field(default=3, ge=1, le=100)
    """Give up after this many automatic restarts in the window, or in a row without recovery."""
    window: PositiveDuration = 3600.0
    """The period over which restarts are counted."""
    evidence_timeout: Duration = 10.0
    """How long a restart waits for the evidence to be saved."""
    drain_timeout: Duration = 30.0
    """How long ranks that still work get to finish their requests before a restart or a flush."""
    dry_run: bool = False
    """Report what would have been done, but take no automatic action."""
    require_history: bool = False
    """Refuse automatic restarts while the history cannot be written, as on a full disk."""
    groups: tuple[Annotated[tuple[str, ...], Field(min_length=2)], ...] = ()
    """Lists of engines that restart together; `[[prefill, decode]]` also works across pods."""
    spike_remedies: tuple[Remedy, ...] = ()
    """On a spike or corruption: `bypass_cache`, `flush_cache`, `cap_concurrency`, `restart`."""
    restart_on_corruption: bool = False
    """Let the remedy `restart` run for a corruption that only the probes have shown."""
    remedy_interval: Duration = 300.0
    """How long a remedy gets to show that it helps before the next is tried."""
    concurrency_cap: int = Field(default=32, ge=1)
    """The most requests open at the engine while `cap_concurrency` is in force."""
    cap_for: Duration = 1800.0
    """How long the cap stays after the spike or corruption has ended."""
    bypass_for: PositiveDuration = 3600.0
    """The longest that `bypass_cache` stays in force, even if the fault lasts."""

    @model_validator(mode="after")
    def _one_group_each(self) -> Self:
        names = [name for group in self.groups for name in group]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"groups names the engine {name} twice")
        return self
