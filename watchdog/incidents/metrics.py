"""Metrics of incidents, paging and the store."""

from prometheus_client import CollectorRegistry

from ..common.metrics import Families
from .records import Kind


class IncidentMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        make = Families(registry)
        self.open_incidents = make.gauge(
            "open_incidents", "Incidents that have not resolved yet.", "engine", "kind"
        )
        self.incidents = make.counter("incidents", "Incidents that were opened.", "engine", "kind")
        self.bad_share = make.gauge(
            "spike_window_bad_ratio",
            "The share of bad responses in the spike window, for all requests and for those with "
            "tools.",
            "engine",
            "requests",
        )
        self.deliveries = make.counter(
            "page_deliveries",
            "Attempts to deliver a page, by outcome: delivered, failed (it will be tried again) or "
            "dropped (it will not).",
            "receiver",
            "outcome",
        )
        self.outbox_pages = make.gauge(
            "outbox_pages", "Pages that wait to be delivered.", "receiver"
        )
        self.outbox_age = make.gauge(
            "outbox_oldest_age_seconds",
            "How long the oldest undelivered page has waited, or 0 when there is none.",
            "receiver",
        )
        self.heartbeats = make.counter(
            "paging_heartbeats", "Fetches of the heartbeat URL, delivered or failed.", "outcome"
        )
        self.store_healthy = make.gauge(
            "store_healthy", "1 while the state directory takes writes, and 0 while it does not."
        )
        self.store_errors = make.counter(
            "store_errors", "Writes to the state directory that failed."
        )
        self.dropped = make.counter(
            "store_dropped_records",
            "Response rows and captures that were not kept, because the disk failed or lagged.",
            "record",
        )
        self.captures = make.counter("captures", "Captures that were written.")
        for outcome in ("delivered", "failed"):
            self.heartbeats.labels(outcome)
        for record in ("response", "capture"):
            self.dropped.labels(record)

    def add_engine(self, engine: str) -> None:
        for kind in Kind:
            self.open_incidents.labels(engine, kind)
            self.incidents.labels(engine, kind)
        for requests in ("all", "tools"):
            self.bad_share.labels(engine, requests)

    def add_receiver(self, receiver: str) -> None:
        for outcome in ("delivered", "failed", "dropped"):
            self.deliveries.labels(receiver, outcome)
        self.outbox_pages.labels(receiver)
        self.outbox_age.labels(receiver)

    def remove_receiver(self, receiver: str) -> None:
        self.outbox_pages.remove(receiver)
        self.outbox_age.remove(receiver)
