"""Tells Prometheus what each engine serves, so that a rule can compare like with like."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ..common.metrics import NAMESPACE
from .engine_runtime import EngineRuntime

MAX_LABEL = 200


class EngineInfo(Collector):
    def __init__(self, engines: Mapping[str, EngineRuntime]) -> None:
        self._engines = engines

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily(
            f"{NAMESPACE}_engine_info",
            "Always 1. `model` and `weights` are the last parts of the served name and of the "
            "model's path. They and `role` are empty until the engine has answered.",
            labels=["engine", "model", "weights", "role"],
        )
        for name, engine in self._engines.items():
            # A router serves the model of the engines behind it.
            known = [e.identity for e in engine.behind or [engine] if e.identity]
            model = _last_parts([identity.model or "" for identity in known])
            weights = _last_parts([identity.model_path for identity in known])
            role = engine.identity.role.value if engine.identity else ""
            family.add_metric([name, model, weights, role], 1)
        yield family


def _last_parts(paths: list[str]) -> str:
    """Hosts keep a model in different directories, and its path is its name by default."""
    return " ".join(sorted({PurePosixPath(path).name for path in paths if path}))[:MAX_LABEL]
