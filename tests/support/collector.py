"""Receivers of OTLP on loopback, which decode what they get with OpenTelemetry's own messages."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from .receiver import Receiver, Reply
from .waiting import wait_for


def _plain(value):
    found = getattr(value, value.WhichOneof("value"))
    return [_plain(each) for each in found.values] if value.HasField("array_value") else found


def _attributes(owner):
    return {each.key: _plain(each.value) for each in owner.attributes}


class Collector:
    def __init__(self, url, protocol, received):
        """`received` gives the headers and the body of each export so far."""
        self.received = received
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }

    def spans(self):
        return [
            SimpleNamespace(
                name=span.name,
                kind=span.kind,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                state=span.trace_state,
                failed=span.status.code == span.status.STATUS_CODE_ERROR,
                seconds=(span.end_time_unix_nano - span.start_time_unix_nano) / 1e9,
                attributes=_attributes(span),
                events=[_attributes(event) for event in span.events],
                resource=_attributes(group.resource),
            )
            for _, body in self.received()
            for group in messages.ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]

    def wait_for_trace(self, trace, count=1):
        def found():
            return [span for span in self.spans() if span.trace == trace]

        wait_for(lambda: len(found()) >= count, what=f"the spans of {trace}")
        return found()


@contextlib.contextmanager
def http_collector():
    with Receiver(default=Reply(body=b"")) as receiver:

        def received():
            return [(s.headers, s.body) for s in receiver.requests if s.path == "/v1/traces"]

        yield Collector(receiver.url, "http/protobuf", received)


@contextlib.contextmanager
def grpc_collector():
    received = []

    class Service(services.TraceServiceServicer):
        def Export(self, request, context):
            received.append((dict(context.invocation_metadata()), request.SerializeToString()))
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield Collector(f"http://127.0.0.1:{port}", "grpc", received.copy)
    finally:
        server.stop(None).wait()
