"""Sends a span for each generation request over OTLP. It needs the extra `otel`."""
