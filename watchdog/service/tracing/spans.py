"""Makes a span from the record of a turn, in OpenTelemetry's conventions for generative AI."""

import time
from collections.abc import Callable, Collection
from functools import partial

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ...engine.command import address_of
from ...relay.http.messages import HttpRequest
from ...relay.record import EndTrace, TurnRecord
from ...store.references import for_row
from ...wire.routes import ApiFormat
from ..engine_runtime import EngineRuntime

_Attributes = dict[str, str | int | float | list[str]]

_PARENT, _STATE = b"traceparent", b"tracestate"
_MAX_HEADER = 512
"""W3C Trace Context requires no more of a `tracestate` to be kept."""
_MAX_REASONS, _MAX_WORD = 16, 32
_W3C, _NO_PARENT = TraceContextTextMapPropagator(), Context()


class TurnSpans:
    def __init__(
        self, tracer: Tracer, engine: EngineRuntime, secrets: Callable[[bytes], Collection[str]]
    ) -> None:
        """`secrets` takes a client's key, and gives all that must not leave the watchdog."""
        self._tracer, self._engine, self._secrets = tracer, engine, secrets
        host, port = address_of(engine.upstream)
        self._common: _Attributes = {
            "gen_ai.provider.name": "sglang",
            "server.address": host,
            "server.port": port,
            "sglang_watchdog.engine": engine.name,
        }

    def begin(self, request: HttpRequest, api: ApiFormat) -> EndTrace | None:
        # The served name is used, since the one in the request is whatever text a client likes.
        identity, operation = self._engine.identity, "text_completion" if api.raw else "chat"
        name, attributes = operation, self._common | {"gen_ai.operation.name": operation}
        if model := identity and identity.model:
            name, attributes["gen_ai.request.model"] = f"{operation} {model}", model
        parent, began = _parent_of(request), time.time_ns()
        span = self._tracer.start_span(name, parent, SpanKind.CLIENT, attributes, start_time=began)
        _pass_on(span, request, keep_state=bool(parent))
        if not span.is_recording():
            return None
        return partial(_end, span, began, self._secrets(request.client_key))


def _parent_of(request: HttpRequest) -> Context:
    if _PARENT not in request.fields:
        return _NO_PARENT
    state = b",".join([value for name, _, value in request.headers if name == _STATE])
    given = ("traceparent", request.fields[_PARENT]), ("tracestate", state)
    return _W3C.extract(
        {name: value.decode("latin-1") for name, value in given if 0 < len(value) <= _MAX_HEADER}
    )


def _pass_on(span: Span, request: HttpRequest, *, keep_state: bool) -> None:
    """Make the span the parent of whatever the request reaches next."""
    own = span.get_span_context()
    value = b"00-%032x-%016x-%02x" % (own.trace_id, own.span_id, own.trace_flags)
    dropped = (_PARENT,) if keep_state else (_PARENT, _STATE)
    request.headers = [header for header in request.headers if header[0] not in dropped]
    request.headers.append((_PARENT, _PARENT, value))
    request.fields[_PARENT] = value


def _end(span: Span, began: int, secrets: Collection[str], record: TurnRecord) -> None:
    def clock(at: float) -> int:
        return began + round((at - record.arrived_at) * 1e9)

    span.set_attributes(_attributes(record, secrets))
    for sent in record.attempts[1:]:
        details: _Attributes = {
            "sglang_watchdog.purpose": str(sent.purpose),
            "sglang_watchdog.fallback": sent.to_fallback,
        }
        span.add_event("sglang_watchdog.attempt", details, clock(sent.at))
    if record.error:
        span.set_status(StatusCode.ERROR)
    span.end(clock(record.ended_at))


def _attributes(record: TurnRecord, secrets: Collection[str]) -> _Attributes:
    usage, first, result = record.usage, record.first_output_at, record.result
    reasons = [reason[:_MAX_WORD] for reason in record.finish_reasons[:_MAX_REASONS]]
    repairs = [f"{action}:{outcome}" for action, outcome in record.repairs]
    moved = bool(record.attempts) and record.attempts[-1].to_fallback
    known: dict[str, str | int | float | list[str] | None] = {
        "error.type": record.error,
        "gen_ai.request.stream": record.streamed or None,
        "gen_ai.response.id": for_row(record.response_id, secrets),
        "gen_ai.response.finish_reasons": reasons or None,
        "gen_ai.response.time_to_first_chunk": first and first - record.arrived_at,
        "gen_ai.usage.input_tokens": _count(usage.prompt_tokens),
        "gen_ai.usage.output_tokens": _count(usage.completion_tokens),
        "gen_ai.usage.cache_read.input_tokens": _count(usage.cached_tokens),
        "gen_ai.usage.reasoning.output_tokens": _count(usage.reasoning_tokens),
        "sglang_watchdog.api": str(record.api),
        "sglang_watchdog.request_id": for_row(record.request_id, secrets),
        "sglang_watchdog.outcome": str(record.outcome),
        "sglang_watchdog.result": result and str(result),
        "sglang_watchdog.attempts": len(record.attempts),
        "sglang_watchdog.held_seconds": round(record.held, 3),
        "sglang_watchdog.fallback": moved or None,
        "sglang_watchdog.verdict": record.verdict and str(record.verdict),
        "sglang_watchdog.cause": record.cause and str(record.cause),
        "sglang_watchdog.repairs": repairs or None,
    }
    return {name: value for name, value in known.items() if value is not None}


def _count(tokens: int | None) -> int | None:
    """One number that OTLP cannot hold could cost a whole batch."""
    return tokens if tokens is not None and 0 <= tokens < 1 << 63 else None
