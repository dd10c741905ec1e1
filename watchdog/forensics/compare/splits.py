"""Splits the bad rate of live traffic by concurrency, temperature and other dimensions."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ...common.rate import Rate
from ...store import clients
from ...store.records import CLEAN, ResponseRow
from ..rates import contrast, p_value, pooled

FALSE_CLAIM_RISK = 0.01
"""The significance level of one comparison. It is below 5% so that asking again stays safe."""
MAX_SEGMENTS = 64
MAX_DEPTH = 3

Rows = Sequence[ResponseRow]
_ByValue = dict[float | None, list[ResponseRow]]


class Dimension(StrEnum):
    CONCURRENCY = "concurrency"
    ROUNDS = "rounds"
    TOOLS = "tools"
    TEMPERATURE = "temperature"
    CACHED = "cached"
    RANK = "rank"
    CLIENT = "client"


ALL_DIMENSIONS = tuple(each for each in Dimension if each is not Dimension.CLIENT)
"""The client is left out: it correlates with the other dimensions, and would hide the cause."""


class _Axis(NamedTuple):
    title: str
    value: Callable[[ResponseRow], float | None]
    edges: tuple[float, ...] = ()
    """Where each band of values begins. Without edges, every value is a segment of its own."""
    unit: str = ""
    unknown: str = "unknown"
    spelled: Callable[[float], str] = "{:g}".format


def _cached_percent(row: ResponseRow) -> int | None:
    if row.cached_tokens is None or not row.prompt_tokens:
        return None
    return min(100, 100 * row.cached_tokens // row.prompt_tokens)


def _temperature(row: ResponseRow) -> float | None:
    return None if row.temperature is None else round(row.temperature, 1)


_AXES = {
    Dimension.CONCURRENCY: _Axis(
        "concurrency", lambda row: row.concurrency, (1, 2, 8, 16, 32, 48, 64, 96, 128, 256)
    ),
    Dimension.ROUNDS: _Axis("rounds", lambda row: row.rounds, (0, 1, 3, 6, 10, 15, 25, 50)),
    Dimension.TOOLS: _Axis("tools", lambda row: row.tools, (0, 1, 4, 8, 16, 32)),
    Dimension.TEMPERATURE: _Axis("temperature", _temperature, unknown="default"),
    Dimension.CACHED: _Axis("cached share", _cached_percent, (0, 1, 25, 50, 75, 90), "%"),
    Dimension.RANK: _Axis("rank", lambda row: row.dp_rank),
    Dimension.CLIENT: _Axis(
        "client",
        lambda row: row.client,
        unknown="unnamed",
        spelled=lambda value: clients.spelled(int(value)),
    ),
}

_SUSPECTS = {
    (Dimension.CONCURRENCY, True): "That points to a race in the engine under load.",
    (Dimension.CACHED, True): "That points to the KV cache.",
    (Dimension.ROUNDS, True): "That points to long histories, or to the cache that holds them.",
    (Dimension.TEMPERATURE, False): "That points to sampling, or to the client that sets it.",
    (Dimension.RANK, False): "That points to the GPU or the cache of that rank.",
    (Dimension.CLIENT, False): "That points to what that client sends.",
}


@dataclass(frozen=True, slots=True)
class Difference:
    """The responses that match `where` have a significantly higher bad rate than the rest."""

    dimension: Dimension
    where: str
    inside: Rate
    outside: Rate
    includes: Callable[[ResponseRow], bool]
    rises: bool = False
    """The worse side has the higher values."""

    @property
    def suspect(self) -> str:
        """What it points to, as a sentence. "" if it points nowhere in particular."""
        return _SUSPECTS.get((self.dimension, self.rises), "")


@dataclass(frozen=True, slots=True)
class Split:
    dimension: Dimension
    title: str
    segments: Sequence[tuple[str, Rate]]
    difference: Difference | None


def rate_of(rows: Iterable[ResponseRow]) -> Rate:
    """The bad rate, with each conversation as a cluster, since its turns may fail together."""
    clusters: defaultdict[int, list[int]] = defaultdict(lambda: [0, 0])
    for number, row in enumerate(rows, 1):
        cluster = clusters[-number if row.conversation is None else row.conversation]
        cluster[0] += row.verdict != CLEAN
        cluster[1] += 1
    return Rate.of_clusters([(bad, total) for bad, total in clusters.values()])


def split(rows: Rows, dimensions: Sequence[Dimension]) -> list[Split]:
    """Split by each dimension. `FALSE_CLAIM_RISK` is divided among all the tests (Bonferroni)."""
    risk = FALSE_CLAIM_RISK / len(dimensions)
    splits = []
    for dimension in dimensions:
        axis = _AXES[dimension]
        by_value: _ByValue = defaultdict(list)
        for row in rows:
            by_value[axis.value(row)].append(row)
        make_split = _split_by_band if axis.edges else _split_by_value
        splits.append(make_split(dimension, by_value, risk))
    return splits


def narrow_down(rows: Rows, splits: Sequence[Split]) -> list[Difference]:
    """Find the clearest difference, then the clearest within its worse side, and so on.

    Dimensions are correlated (long conversations are also well cached), so several show a
    difference when only one is the cause. Among the responses on the cause's worse side, the
    dimensions that merely correlate with it no longer show one.
    """
    path: list[Difference] = []
    while differences := [split.difference for split in splits if split.difference]:
        clearest = max(differences, key=lambda found: contrast(found.inside, found.outside))
        path.append(clearest)
        rest = [split.dimension for split in splits if split.dimension != clearest.dimension]
        if not rest or len(path) == MAX_DEPTH:
            break
        rows = [row for row in rows if clearest.includes(row)]
        splits = split(rows, rest)
    return path


def _split_by_value(dimension: Dimension, by_value: _ByValue, risk: float) -> Split:
    """Test each value against all the others."""
    axis = _AXES[dimension]
    values = sorted(by_value, key=lambda value: len(by_value[value]), reverse=True)[:MAX_SEGMENTS]
    values.sort(key=lambda value: (value is None, value))
    rates = {value: rate_of(by_value[value]) for value in values}
    labels = {value: axis.unknown if value is None else axis.spelled(value) for value in values}
    segments = [(labels[value], rates[value]) for value in values]
    # An unset temperature is a setting like any other; an unknown rank is a mixture of ranks.
    tested = [value for value in values if value is not None or axis.unknown != "unknown"]
    others = {value: pooled(rates[other] for other in tested if other != value) for value in tested}
    worse = [
        value
        for value in tested
        if rates[value].share > others[value].share
        and p_value(rates[value], others[value]) * len(tested) <= risk
    ]
    if not worse:
        return Split(dimension, axis.title, segments, None)
    difference = Difference(
        dimension,
        f"{axis.title} {' or '.join(labels[value] for value in worse)}",
        pooled(rates[value] for value in worse),
        pooled(rates[value] for value in tested if value not in worse),
        lambda row: axis.value(row) in worse,
    )
    return Split(dimension, axis.title, segments, difference)


def _split_by_band(dimension: Dimension, by_value: _ByValue, risk: float) -> Split:
    """Test below against above at each band edge. The edges are fixed, so the data picks none."""
    axis = _AXES[dimension]
    known = {value: rows for value, rows in by_value.items() if value is not None}
    bands: defaultdict[int, list[float]] = defaultdict(list)
    for value in sorted(known):
        bands[bisect_right(axis.edges, value)].append(value)
    segments = [
        (_span(values, axis.unit), rate_of(row for value in values for row in known[value]))
        for values in bands.values()
    ]
    rates = [rate for _, rate in segments]
    cuts = range(1, len(rates))
    differs = any(
        p_value(pooled(rates[:cut]), pooled(rates[cut:])) * len(cuts) <= risk for cut in cuts
    )
    if None in by_value:
        segments.append((axis.unknown, rate_of(by_value[None])))
    return Split(dimension, axis.title, segments, _threshold(dimension, known) if differs else None)


def _span(values: Sequence[float], unit: str) -> str:
    return f"{values[0]:g}{unit}" if len(values) == 1 else f"{values[0]:g}–{values[-1]:g}{unit}"


def _threshold(dimension: Dimension, known: dict[float, list[ResponseRow]]) -> Difference:
    """Estimate the value at which the rate changes most. A test has already shown that it does."""
    axis, values = _AXES[dimension], sorted(known)
    rates = [
        Rate(sum(row.verdict != CLEAN for row in known[value]), len(known[value]))
        for value in values
    ]
    whole, below, gains = pooled(rates), Rate(), []
    for rate in rates[:-1]:
        below += rate
        gains.append(contrast(below, Rate(whole.bad - below.bad, whole.total - below.total)))
    cut = 1 + gains.index(max(gains))
    low, high = (
        rate_of(row for value in side for row in known[value])
        for side in (values[:cut], values[cut:])
    )
    if rises := high.share > low.share:
        worse, where = set(values[cut:]), f"{values[cut]:g}{axis.unit} or more"
    else:
        worse, where = set(values[:cut]), f"{values[cut - 1]:g}{axis.unit} or less"
        low, high = high, low
    return Difference(
        dimension, f"{axis.title} {where}", high, low, lambda row: axis.value(row) in worse, rises
    )
