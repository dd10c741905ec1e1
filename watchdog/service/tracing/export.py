"""The SDK's pipeline: a bounded queue, and a thread that sends it. The SDK reads the variables."""

import logging
import threading

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from ..app import RELEASE

_NAME = "sglang-watchdog"
_LAST_EXPORT = 2.0
"""Seconds for which a shutdown waits for the collector."""


class SpanExport:
    def __init__(self, *, grpc: bool) -> None:
        # These would log a client's malformed header, once for each request.
        logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)
        own = Resource.create({"service.name": _NAME, "service.version": RELEASE})
        resource = own.merge(OTELResourceDetector().detect())
        # It is not made the global provider, or FastAPI would trace every probe and scrape.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(grpc=grpc)))
        self.tracer = self._provider.get_tracer(_NAME, RELEASE)

    def close(self) -> None:
        """By itself the SDK would wait for 30 s."""
        closing = threading.Thread(target=self._provider.shutdown, name="traces", daemon=True)
        closing.start()
        closing.join(_LAST_EXPORT)


def _exporter(*, grpc: bool) -> SpanExporter:
    if grpc:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as by_grpc

        return by_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as by_http

    return by_http.OTLPSpanExporter()
