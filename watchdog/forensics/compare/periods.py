"""Chooses the epochs that a question is about, and reads their responses.

A period is a run of epochs with one configuration: a change, and the restarts with the same flags
that followed it.
"""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from ...common.errors import UserError
from ...common.rate import Rate
from ...store.reader import Selection, Store
from ...store.records import Epoch, ResponseRow
from ..phrases import shortened
from ..rates import p_value
from .splits import FALSE_CLAIM_RISK, Rows, rate_of

MAX_RESPONSES = 50_000
"""The most that are read for one side. They take 25 MB, and can distinguish 0.2% from 0.1%."""
MAX_EPOCHS_SHOWN = 12
MIN_BASELINE = 30
"""Fewer responses than this may have slipped through a router between two restarts."""

Period = tuple[Epoch, ...]
Rates = Mapping[int, Rate]
"""By the id of each epoch that has responses."""


def periods(epochs: Sequence[Epoch]) -> list[Period]:
    found: list[Period] = []
    for epoch in epochs:
        if epoch.changes or epoch.note or not found:
            found.append((epoch,))
        else:
            found[-1] += (epoch,)
    return found


def responses_in(period: Period, rates: Rates) -> int:
    return sum(rates[epoch.id].total for epoch in period if epoch.id in rates)


def sides(
    epochs: Sequence[Epoch], rates: Rates, before: int | None, after: int | None
) -> tuple[Period, Period]:
    """The two sides of a comparison. The first is empty if nothing earlier has responses.

    An epoch that is named stands alone. By default the sides are those of the last change, or of
    the last restart if nothing was ever changed.
    """
    if before is None and after is None:
        *earlier, latest = periods(epochs)
        if first := _baseline(earlier, rates):
            return first, latest
    second = epochs[-1] if after is None else find(epochs, after)
    if before is None:
        return _baseline([(each,) for each in epochs if each.id < second.id], rates), (second,)
    if before == second.id:
        raise UserError(f"both sides are epoch {second.id}; give two different epochs")
    return (find(epochs, before),), (second,)


def _baseline(earlier: Sequence[Period], rates: Rates) -> Period:
    """The last period with responses. A router's needs `MIN_BASELINE`, if any has that many."""
    served = [period for period in earlier if responses_in(period, rates)]
    lasting = [p for p in served if not p[0].behind or responses_in(p, rates) >= MIN_BASELINE]
    return (lasting or served)[-1] if served else ()


def latest_served(epochs: Sequence[Epoch], rates: Rates) -> Period:
    """The last period that has responses, or else the last."""
    found = periods(epochs)
    return next((period for period in reversed(found) if responses_in(period, rates)), found[-1])


def find(epochs: Sequence[Epoch], number: int) -> Epoch:
    for epoch in epochs:
        if epoch.id == number:
            return epoch
    latest = ", ".join(str(epoch.id) for epoch in epochs[-MAX_EPOCHS_SHOWN:])
    raise UserError(f"{epochs[0].engine} has no epoch {number}; its latest are {latest}")


def name_of(period: Period) -> str:
    first, last = period[0].id, period[-1].id
    return f"epoch {first}" if first == last else f"epochs {first} to {last}"


def label(period: Period) -> str:
    """Name these epochs, and say what sets them apart."""
    if len(periods(period)) > 1:
        return f"{name_of(period)}, pooled across changes".capitalize()
    restarts = len(period) - 1
    since = f"; then {restarts} restart{'s' * (restarts > 1)} with the same flags" * bool(restarts)
    return f"{name_of(period).capitalize()} ({describe(period[0])}{since})"


def describe(epoch: Epoch) -> str:
    """Say what began an epoch: the operator's note and the arguments that changed."""
    changes = [
        f"{change.name}: {_shown(change.before)} → {_shown(change.after)}"
        for change in epoch.changes
    ]
    if len(changes) > 4:
        changes[3:] = [f"and {len(changes) - 3} more"]
    return "; ".join([epoch.note, *changes] if epoch.note else changes) or "start"


def _shown(value: object) -> str:
    return shortened(value if isinstance(value, str) else json.dumps(value), 60)


def rates_by_epoch(rows: Rows) -> dict[int, Rate]:
    grouped: dict[int, list[ResponseRow]] = {}
    for row in rows:
        grouped.setdefault(row.epoch, []).append(row)
    return {number: rate_of(grouped[number]) for number in sorted(grouped)}


def clearest_gap(rates: Rates) -> tuple[int, int] | None:
    """The better and the worse of the two epochs whose rates differ most surely, if any do.

    Every pair is tested, since the lowest or the highest rate may be that of a few responses.
    """
    largest = sorted(rates, key=lambda number: rates[number].total)[-MAX_EPOCHS_SHOWN:]
    pairs = combinations(sorted(largest, key=lambda number: rates[number].share), 2)
    tests = [(p_value(rates[better], rates[worse]), better, worse) for better, worse in pairs]
    if not tests or min(tests)[0] * len(tests) > FALSE_CLAIM_RISK:
        return None
    return min(tests)[1:]


def newest(
    store: Store, window: Selection, epochs: Sequence[Epoch], period: Period
) -> list[ResponseRow]:
    """The newest `MAX_RESPONSES`. SQLite finds their first minute, so older rows are not loaded."""
    first, last = period[0], period[-1]
    ends = [epoch.began_at for epoch in epochs if epoch.id > last.id]
    since = window.since if first.id == epochs[0].id else max(window.since or 0, first.began_at)
    window = replace(window, since=since, until=min(ends, default=None))
    seen = 0
    for minute in reversed(store.series(60, window)):
        if (seen := seen + minute.total) >= MAX_RESPONSES:
            window = replace(window, since=max(window.since or 0, minute.key))
            break
    rows = (row for row in store.responses(window) if first.id <= row.epoch <= last.id)
    return list(deque(rows, maxlen=MAX_RESPONSES))
