"""The whole configuration, assembled from each package's own settings."""

import socket
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from ...checks.cache.settings import IntegritySettings
from ...checks.health.settings import EngineHealthSettings, HealthSettings
from ...checks.pace.settings import DegradedSettings
from ...checks.rates.settings import SpikeSettings
from ...common.address import Address, ListenAddress, is_loopback
from ...common.setting_types import Secret, SecretUrl, Section, Url
from ...common.state_dir import default_state_dir
from ...common.tls import TlsSettings
from ...inspection.settings import InspectionSettings
from ...paging.links import status_url_of
from ...paging.settings import PagingSettings, ReceiverSettings
from ...recovery.settings import RecoverySettings, RestartSettings, names_a_pair
from ...relay.repair.settings import RepairSettings
from ...relay.settings import Mode, RelaySettings
from ...store.settings import CaptureSettings

DEFAULT_LISTEN = Address("127.0.0.1", 30080)
DEFAULT_ADMIN = Address("127.0.0.1", 30081)
MAX_ENGINES = 64
_THIS_HOST = ("127.0.0.1", "localhost", "0.0.0.0", "::1", "::")


def _check_origin(url: str) -> str:
    parts = urlsplit(url)
    if "@" in parts.netloc:
        raise ValueError("the URL must not hold a user or password; set api_key instead")
    origin = f"{parts.scheme}://{parts.netloc}"
    if parts.path.strip("/") or parts.query or parts.fragment:
        raise ValueError(f"clients' paths are passed on as they are, so give only {origin}")
    return origin


def _same_server(one: str | None, other: str | None) -> bool:
    if not (one and other):
        return False
    first, second = urlsplit(one), urlsplit(other)
    hosts = {first.hostname, second.hostname}
    return first.port == second.port and (len(hosts) == 1 or hosts <= set(_THIS_HOST))


class EngineConfig(EngineHealthSettings):
    name: str = Field("sglang", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,126}$")
    """Its name in metrics, pages and commands."""
    upstream: Annotated[Url, AfterValidator(_check_origin)] | None = None
    """The engine's URL; `run` reads it from the engine's command if it is unset."""
    listen: ListenAddress | None = None
    """Where its relay listens. The default is `127.0.0.1:30080`, or in `engines` no relay."""
    fallback: Annotated[Url, AfterValidator(_check_origin)] | None = None
    """Another engine with the same model, or its relay or router, for when this one is out."""
    api_key: Secret | None = None
    """The engine's API key, for the watchdog's own probes. Clients still send their own."""
    restart: RestartSettings = RestartSettings()
    """How to restart it."""

    @model_validator(mode="after")
    def _is_not_its_own_upstream(self) -> Self:
        listen = f"http://{self.listen}" if self.listen else None
        for key, url in ("upstream", self.upstream), ("fallback", self.fallback):
            if self.listen and _same_server(url, listen):
                raise ValueError(f"listen and {key} are both port {self.listen.port} of this host")
        if _same_server(self.fallback, self.upstream):
            raise ValueError("fallback must be another engine than upstream")
        if self.fallback and self.role.is_disaggregated:
            raise ValueError("half of a pair cannot have a fallback; give it to the pair's router")
        return self


class Config(Section):
    engines: tuple[EngineConfig, ...] = Field(min_length=1, max_length=MAX_ENGINES)
    """Several engines in one process, each with the engine keys."""
    admin: ListenAddress = DEFAULT_ADMIN
    """Where the metrics, the API and the status page are served."""
    admin_token: Secret | None = None
    """Needed for controls and text and, once `admin` is off loopback, for the whole API."""
    mode: Mode = Mode.OBSERVE
    """`observe` never changes a response; `repair` corrects those that are not clean."""
    webhook: SecretUrl | None = None
    """A URL that gets every page as JSON, beside `paging.receivers`."""
    state_dir: Path | None = None
    """Holds incidents, captures and restarts; by default `~/.local/state/sglang-watchdog/PORT`."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug`, `info`, `warning` or `error`."""
    tls: TlsSettings = TlsSettings()
    relay: RelaySettings = RelaySettings()
    inspection: InspectionSettings = InspectionSettings()
    repair: RepairSettings = RepairSettings()
    health: HealthSettings = HealthSettings()
    integrity: IntegritySettings = IntegritySettings()
    recovery: RecoverySettings = RecoverySettings()
    spikes: SpikeSettings = SpikeSettings()
    degraded: DegradedSettings = DegradedSettings()
    paging: PagingSettings = PagingSettings()
    captures: CaptureSettings = CaptureSettings()

    @model_validator(mode="after")
    def _engines_agree(self) -> Self:
        names = [engine.name for engine in self.engines]
        addresses = [self.admin, *(engine.listen for engine in self.engines if engine.listen)]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two engines are named {name}; give each its own name")
        for address in addresses:
            if address.port and addresses.count(address) > 1:
                raise ValueError(f"two listeners are given the address {address}")
        for engine in self.engines:
            for peer in set(engine.peers or ()) - set(names):
                raise ValueError(f"{engine.name} names the peer {peer}, which is no engine here")
        # A sole engine's partner has a watchdog of its own, and is named by its role.
        groups = (each for each in self.recovery.groups if len(names) > 1 or not names_a_pair(each))
        for name in chain.from_iterable(groups):
            if name not in names:
                known = ", ".join(names)
                raise ValueError(f"recovery.groups names {name}, but the engines are {known}")
        return self

    @property
    def own_state_dir(self) -> Path:
        """`state_dir`, or else the default one for the first port."""
        first = self.engines[0].listen or self.admin
        return (self.state_dir or default_state_dir(first.port)).expanduser().absolute()

    @property
    def admin_url(self) -> str:
        """Where this host reaches the admin listener."""
        return f"{self.tls.scheme}://{self.admin.local}"

    def access_warnings(self) -> list[str]:
        """Who cannot use the admin listener. It reads the TLS files."""
        warnings = [self.tls.own_certificate_warning(self.admin.local.host)]
        if self.admin_token is None and not is_loopback(self.admin.host):
            warnings.append("without admin_token, other hosts get only metrics and probes")
        return list(filter(None, warnings))

    @property
    def all_paging(self) -> PagingSettings:
        """`paging`, with a receiver added for `webhook`, and `status_url` taken from `admin`."""
        receivers = self.paging.receivers
        if self.webhook is not None:
            url = self.webhook.get_secret_value()
            receivers += (ReceiverSettings.model_validate({"url": url}),)
        status_url = self.paging.status_url or status_url_of(
            self.admin, socket.gethostname(), self.tls.scheme
        )
        return self.paging.model_copy(update={"receivers": receivers, "status_url": status_url})

    @property
    def audits_enabled(self) -> bool:
        return self.probes_enabled if self.integrity.audit is None else self.integrity.audit

    @property
    def probes_enabled(self) -> bool:
        """Cache probes are off by default if canaries are off, or if a restart deletes the pod.

        A deleted pod may lose the record that the probes crashed its engine.
        """
        if self.integrity.enabled is not None:
            return self.integrity.enabled
        ways = (engine.restart.kubernetes for engine in self.engines)
        return self.health.canary and not any(way and way.method == "delete_pod" for way in ways)

    @property
    def secrets(self) -> list[str]:
        """The keys that must be masked wherever text is kept."""
        keys = [key for engine in self.engines for key in (engine.api_key, engine.worker_token)]
        return [key.get_secret_value() for key in (self.admin_token, *keys) if key]
