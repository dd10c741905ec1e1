"""Alertmanager's API v2. It forgets an alert that is not sent again, so the outbox repeats them."""

from urllib.parse import urlsplit

import msgspec

from ...store.records import IncidentKind, timestamp
from ..page import TEST, Page, Post
from ..settings import PagingSettings, ReceiverSettings

REPEAT_RESOLVED_FOR = 300.0
"""Seconds to repeat a resolve. Alertmanager's docs ask for it, as a restart loses its alerts."""

# An alert outlives this many missed repeats, so that restarting the watchdog resolves nothing.
_LIFETIME_IN_REPEATS = 15
_PATH = "/api/v2/alerts"

# These match the shipped Prometheus rules, so Alertmanager can group a page with the rule's alert.
_ALERT_NAMES = {
    IncidentKind.WEDGE: "SGLangEngineWedged",
    IncidentKind.DOWN: "SGLangEngineDown",
    IncidentKind.LEAK_SPIKE: "SGLangLeakSpike",
    IncidentKind.CORRUPTION: "SGLangCorruption",
    IncidentKind.DEGRADED: "SGLangDegraded",
    IncidentKind.PAUSED: "SGLangEnginePaused",
    IncidentKind.GAVE_UP: "SGLangRecoveryGaveUp",
    TEST: "SGLangWatchdogTest",
}


def post(page: Page, receiver: ReceiverSettings, settings: PagingSettings, now: float) -> Post:
    ends_at = page.resolved_at or now + _LIFETIME_IN_REPEATS * settings.resend_interval
    alert = {
        # Other labels would make another alert, so an update changes only the annotations.
        "labels": {
            "instance": page.host,
            **page.labels,
            "alertname": _ALERT_NAMES[page.kind],
            "engine": page.engine,
            "kind": page.kind,
            "severity": page.severity,
            # Without it, a repeat of the last incident's resolve would end the next incident.
            "incident": page.incident,
        },
        "annotations": {
            **{name: str(value) for name, value in page.figures.items()},
            "summary": page.summary,
            "description": f"{page.action} {page.resolution or page.next_step}",
            "reason_code": page.reason_code,
            "runbook_url": page.runbook,
        },
        "startsAt": timestamp(page.opened_at),
        # Alertmanager refuses an end before the start, which a step of the clock could produce.
        "endsAt": timestamp(max(ends_at, page.opened_at)),
    }
    if source := page.incident_url or page.status_url:
        alert["generatorURL"] = source
    base = urlsplit(receiver.endpoint())
    url = base._replace(path=base.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()
    return Post(url, msgspec.json.encode([alert]))
