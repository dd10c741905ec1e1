"""The conditions under which requests are sent, and how they are combined."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import product
from typing import Any

from ...common.errors import UserError

MAX_CONDITIONS = 512
MAX_CONCURRENCY = 1000


class Factor(StrEnum):
    """What can be varied. Each value names a field of `Condition`."""

    CONCURRENCY = "concurrency"
    CACHE = "cache"
    TEMPERATURE = "temperature"
    RANK = "rank"
    UPSTREAM = "upstream"

    @property
    def noun(self) -> str:
        other_words = {"concurrency": "load", "rank": "DP rank", "upstream": "engine"}
        return f"the {other_words.get(self, self)}"

    def label(self, level: Any) -> str:
        match self:
            case Factor.CACHE:
                return "on" if level else "bypassed"
            case Factor.TEMPERATURE:
                return "default" if level is None else f"{level:g}"
            case Factor.RANK if level is None:
                return "any"
        return str(level)


@dataclass(frozen=True, slots=True)
class Condition:
    upstream: str
    concurrency: int = 1
    cache: bool = True
    temperature: float | None = None
    """None keeps the request's own temperature, or the engine's default if it has none."""
    rank: int | None = None
    """None leaves the choice of a data-parallel rank to the engine."""

    def label(self, factor: Factor) -> str:
        return factor.label(getattr(self, factor))

    @property
    def levels(self) -> list[tuple[Factor, Any]]:
        return [(factor, getattr(self, factor)) for factor in Factor]

    @property
    def batch(self) -> tuple[str, int]:
        """Conditions that agree in this are sent together, with their requests shuffled."""
        return self.upstream, self.concurrency


def levels_of(conditions: Iterable[Condition], factor: Factor) -> list[Any]:
    return list(dict.fromkeys(getattr(condition, factor) for condition in conditions))


def varied_in(conditions: Collection[Condition]) -> list[Factor]:
    return [factor for factor in Factor if len(levels_of(conditions, factor)) > 1]


def every_combination(base: Condition, levels: Mapping[Factor, Sequence[Any]]) -> list[Condition]:
    """Vary `base` by each factor's levels. A factor without levels keeps its value in `base`."""
    varied = {factor.value: dict.fromkeys(values) for factor, values in levels.items() if values}
    rows = list(product(*varied.values()))
    if len(rows) > MAX_CONDITIONS:
        raise UserError(f"that makes {len(rows)} conditions; the most is {MAX_CONDITIONS}")
    return [replace(base, **dict(zip(varied, row, strict=True))) for row in rows]
