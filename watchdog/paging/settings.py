"""The `paging` section: who is paged, and how."""

import base64
import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from ..common.setting_types import Duration, PositiveDuration, Secret, SecretUrl, Section, Url
from ..store.records import IncidentKind, Severity

MAX_RECEIVERS = 32
_PAGERDUTY_URL = "https://events.pagerduty.com/v2/enqueue"
_SEVERITIES = {
    IncidentKind.WEDGE: Severity.CRITICAL,
    IncidentKind.DOWN: Severity.CRITICAL,
    IncidentKind.LEAK_SPIKE: Severity.WARNING,
    IncidentKind.CORRUPTION: Severity.ERROR,
    IncidentKind.DEGRADED: Severity.ERROR,
    IncidentKind.PAUSED: Severity.ERROR,
    IncidentKind.GAVE_UP: Severity.CRITICAL,
}


class ReceiverSettings(Section):
    type: Literal["webhook", "alertmanager", "pagerduty", "slack"] = "webhook"
    """The service that takes the pages."""
    name: str | None = Field(None, pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")
    """Its name in metrics and timelines; by default its type, numbered from the second on."""
    url: SecretUrl | None = None
    """Where to post. Alertmanager takes its base URL; PagerDuty needs one only in other regions."""
    routing_key: Secret | None = None
    """PagerDuty's integration key."""
    signing_secret: Secret | None = None
    """A webhook is signed with this, by the Standard Webhooks scheme: `whsec_` and base64."""
    headers: dict[str, Secret] = Field(default_factory=dict)
    """More request headers, such as `Authorization`; each value is a secret."""
    kinds: tuple[IncidentKind, ...] = Field(tuple(IncidentKind), min_length=1)
    """The kinds of incident that it gets."""
    min_severity: Severity = Severity.INFO
    """The lowest severity that it gets."""
    updates: bool = True
    """Whether it is told what is learnt and done between a page and its resolve."""

    @model_validator(mode="after")
    def _suits_its_type(self) -> Self:
        needed = "routing_key" if self.type == "pagerduty" else "url"
        if getattr(self, needed) is None:
            raise ValueError(f"a receiver of type {self.type} needs a {needed}")
        if self.routing_key and self.type != "pagerduty":
            raise ValueError("routing_key is only for type: pagerduty")
        if self.signing_secret and self.type != "webhook":
            raise ValueError("signing_secret is only for type: webhook")
        if not all(re.fullmatch(r"[A-Za-z0-9_-]+", name) for name in self.headers):
            raise ValueError("a header's name may hold only letters, digits, - and _")
        try:
            key = self.signing_key()
        except ValueError:
            raise ValueError("what follows whsec_ in signing_secret is not base64") from None
        if key == b"":
            raise ValueError("nothing follows whsec_ in signing_secret")
        return self

    def endpoint(self) -> str:
        return self.url.get_secret_value() if self.url else _PAGERDUTY_URL

    @property
    def has_plain_secret(self) -> bool:
        """Whether the secret's own characters are the key. Libraries would decode it as base64."""
        secret = self.signing_secret
        return secret is not None and not secret.get_secret_value().startswith("whsec_")

    def signing_key(self) -> bytes | None:
        if self.signing_secret is None:
            return None
        secret = self.signing_secret.get_secret_value()
        if self.has_plain_secret:
            return secret.encode()
        encoded = secret.removeprefix("whsec_").rstrip("=")
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)

    def wants(self, kind: IncidentKind, severity: Severity) -> bool:
        order = list(Severity)
        return kind in self.kinds and order.index(severity) >= order.index(self.min_severity)


class PagingSettings(Section):
    receivers: tuple[ReceiverSettings, ...] = Field((), max_length=MAX_RECEIVERS)
    """Who is paged."""
    severities: dict[IncidentKind, Severity] = Field(default_factory=_SEVERITIES.copy)
    """The severity of each kind of incident: info, warning, error or critical."""
    labels: dict[str, Annotated[str, Field(max_length=200, coerce_numbers_to_str=True)]] = Field(
        default_factory=dict, max_length=20
    )
    """Added to every page, such as a cluster or a team; Alertmanager can route on them."""
    runbook_url: str | None = Field(None, min_length=1, max_length=1000)
    """A runbook to link to, with `#` and the kind added; by default the one that is served here."""
    status_url: Annotated[Url, Field(max_length=1000)] | None = None
    """Where on-call can open this watchdog's status page; by default the `admin` address."""
    timeout: PositiveDuration = 10.0
    """The time limit of one attempt to deliver."""
    retry_for: Duration = 6 * 3600.0
    """How long after an incident has resolved its undelivered pages are still tried."""
    resend_interval: PositiveDuration = 60.0
    """How often Alertmanager is told that an alert still fires."""
    heartbeat_url: SecretUrl | None = None
    """Fetched regularly, so that a service at that URL notices when this watchdog dies."""
    heartbeat_interval: PositiveDuration = 60.0
    """How often the heartbeat URL is fetched."""

    @field_validator("severities")
    @classmethod
    def _fill_in(cls, given: dict[IncidentKind, Severity]) -> dict[IncidentKind, Severity]:
        return _SEVERITIES | given

    @field_validator("labels")
    @classmethod
    def _are_label_names(cls, labels: dict[str, str]) -> dict[str, str]:
        for name in labels:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,62}", name):
                raise ValueError(f"{name!r} is not a label's name; use letters, digits and _")
            if name in ("alertname", "engine", "incident", "kind", "severity"):
                raise ValueError(f"the label {name} is set by the watchdog")
        return labels

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [receiver.name for receiver in self.receivers if receiver.name]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two receivers are named {name}")
        return self

    def named_receivers(self) -> dict[str, ReceiverSettings]:
        taken = {receiver.name for receiver in self.receivers}
        named: dict[str, ReceiverSettings] = {}
        for receiver in self.receivers:
            name, number = receiver.name or receiver.type, 1
            while not receiver.name and (name in taken or name in named):
                number += 1
                name = f"{receiver.type}-{number}"
            named[name] = receiver
        return named
