"""Metrics of incidents, paging and the store."""

from prometheus_client import CollectorRegistry, Counter, Gauge

from .records import Kind

_PREFIX = "sglang_watchdog_"


class IncidentMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(_PREFIX + name, text, labels, registry=registry)

        self.open_incidents = gauge(
            "open_incidents", "Incidents that have not resolved yet.", "engine", "kind"
        )
        self.incidents = counter("incidents", "Incidents that were opened.", "engine", "kind")
        self.bad_share = gauge(
            "spike_window_bad_ratio",
            "The share of bad responses in the spike window, for all requests and for those with "
            "tools.",
            "engine",
            "requests",
        )
        self.deliveries = counter(
            "page_deliveries",
            "Attempts to deliver a page, by outcome: delivered, failed (it will be tried again) or "
            "dropped (it will not).",
            "receiver",
            "outcome",
        )
        self.outbox_pages = gauge("outbox_pages", "Pages that wait to be delivered.", "receiver")
        self.outbox_age = gauge(
            "outbox_oldest_age_seconds",
            "How long the oldest undelivered page has waited, or 0 when there is none.",
            "receiver",
        )
        self.heartbeats = counter(
            "paging_heartbeats", "Fetches of the heartbeat URL, delivered or failed.", "outcome"
        )
        self.store_healthy = gauge(
            "store_healthy", "1 while the state directory takes writes, and 0 while it does not."
        )
        self.store_errors = counter("store_errors", "Writes to the state directory that failed.")
        self.dropped = counter(
            "store_dropped_records",
            "Response rows and captures that were not kept, because the disk failed or lagged.",
            "record",
        )
        self.captures = counter("captures", "Captures that were written.")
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
