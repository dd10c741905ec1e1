"""Import this before FastAPI, which fails to load if `OTEL_PROPAGATORS` names a missing package.

The variable may be meant for the engine, so it is put back. The watchdog reads only W3C headers.
"""

import contextlib
import importlib
import os

if (_wanted := os.environ.pop("OTEL_PROPAGATORS", None)) is not None:
    with contextlib.suppress(ImportError):
        importlib.import_module("opentelemetry.propagate")
    os.environ["OTEL_PROPAGATORS"] = _wanted
