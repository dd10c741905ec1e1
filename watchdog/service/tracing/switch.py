"""Turns tracing on if the standard `OTEL_*` variables ask for it. Only then is the SDK loaded."""

import os
from collections.abc import Callable

import structlog

from ...common.logs import describe_fault
from ..app import App

log = structlog.get_logger()

_PROTOCOLS = ("http/protobuf", "grpc")


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _exporter_option(name: str) -> str:
    return _variable(f"EXPORTER_OTLP_TRACES_{name}") or _variable(f"EXPORTER_OTLP_{name}")


def start_tracing(app: App) -> Callable[[], None] | None:
    """Returns what sends the last spans. It starts a thread, so call it after the fork.

    The variables may be meant for the engine, so nothing in them keeps the watchdog from starting.
    """
    named = _variable("TRACES_EXPORTER") or ("otlp" if _exporter_option("ENDPOINT") else "none")
    if named == "none" or _variable("SDK_DISABLED") == "true" or not app.engines:
        return None
    protocol = _exporter_option("PROTOCOL") or _PROTOCOLS[0]
    if "otlp" not in named.replace(",", " ").split() or protocol not in _PROTOCOLS:
        log.warning("the watchdog sends no traces, since it has only otlp by http/protobuf or grpc")
        return None
    try:
        from .export import SpanExport
        from .spans import TurnSpans

        export = SpanExport(grpc=protocol == "grpc")
    except ImportError:
        log.warning(
            "OTEL_* variables are set, but the watchdog sends no traces without its extra: "
            "pip install 'sglang-watchdog[otel]'"
        )
        return None
    except Exception as error:
        log.warning(
            "the watchdog sends no traces; check the OTEL_* variables", fault=describe_fault(error)
        )
        return None
    for engine in app.engines.values():
        spans = TurnSpans(export.tracer, engine, app.incidents.secrets_with)
        engine.relay.begin_trace = spans.begin
    log.info("sending traces", protocol=protocol)
    return export.close
