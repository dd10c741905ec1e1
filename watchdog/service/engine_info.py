"""Tells Prometheus what each engine serves, and which engines stand behind a router."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import PurePosixPath

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ..checks.health.assessment import State
from ..common.metrics import NAMESPACE
from ..engine.roles import SERVER_ROLES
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
            known = [each.identity for each in engine.servers() if each.identity]
            model = _last_parts([identity.model or "" for identity in known])
            weights = _last_parts([identity.model_path for identity in known])
            role = engine.identity.role.value if engine.identity else ""
            family.add_metric([name, model, weights, role], 1)
        yield family
        yield from self._members()

    def _members(self) -> Iterator[GaugeMetricFamily]:
        members = GaugeMetricFamily(
            f"{NAMESPACE}_members",
            "The engines that were learned from a router, by what their own watchdogs report.",
            labels=["engine", "role", "state"],
        )
        unwatched = GaugeMetricFamily(
            f"{NAMESPACE}_members_unwatched",
            "A router's engines whose watchdog is absent, has another token or cannot be reached. "
            "It is 0 if none of them has one.",
            labels=["engine"],
        )
        for name, engine in self._engines.items():
            if engine.fleet.discovers:
                discovery = engine.fleet.discovery
                counts = Counter((each["role"], each["state"]) for each in discovery.status())
                for role, state in product(SERVER_ROLES, State):
                    members.add_metric([name, role, state], counts[role, state])
                unwatched.add_metric([name], discovery.unwatched)
        yield from (members, unwatched)


def _last_parts(paths: list[str]) -> str:
    """Hosts keep a model in different directories, and its path is its name by default."""
    return " ".join(sorted({PurePosixPath(path).name for path in paths if path}))[:MAX_LABEL]
