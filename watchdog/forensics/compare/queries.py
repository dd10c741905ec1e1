"""Answers `compare` from the store: one epoch against another, or the bad rate by dimension."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...common.errors import UserError
from ...common.rate import Rate
from ...store.reader import Selection, Store
from ...store.records import Epoch
from . import periods
from .breakdown import Breakdown, break_down
from .change import ChangeOutcome, ChangeResult, judge_change
from .corruption import BY_TEXT_ALONE, corruption_during
from .folding import fold
from .periods import MAX_EPOCHS_SHOWN, MAX_RESPONSES, Period, Rates, describe, label, name_of
from .splits import ALL_DIMENSIONS, Dimension

BY_CHOICES = ("epoch", "all", *Dimension)
_NOTHING_EARLIER = (
    "no earlier epoch has responses. Change one thing, record it with "
    '`sglang-watchdog mark "what changed"`, and compare again'
)

EpochTable = tuple[tuple[Epoch, Rate], ...]
"""The latest epochs and those that the answer is about, each with its bad rate."""


@dataclass(frozen=True, slots=True)
class EpochComparison:
    engine: str
    epochs: EpochTable
    before: Period
    after: Period
    change: ChangeResult
    corruption: str | None = None

    def to_json(self) -> dict[str, Any]:
        change = self.change
        return {
            "corruption": self.corruption,
            "engine": self.engine,
            "by": "epoch",
            "outcome": change.outcome,
            "sentence": change.sentence,
            "warnings": change.warnings,
            "load_differs": change.load_differs,
            "more_needed": change.more_needed,
            "before": _side_json(self.before, change.before) if self.before else None,
            "after": _side_json(self.after, change.after),
            "epochs": _table_json(self.epochs),
        }


@dataclass(frozen=True, slots=True)
class Breakdowns:
    """The split of one period, or the splits of two."""

    epochs: EpochTable
    sides: tuple[Breakdown, ...]
    warnings: tuple[str, ...]
    """Each side has its own warnings too."""
    corruption: str | None = None

    def to_json(self) -> dict[str, Any]:
        """The last side's fields are repeated at the top, where a single split is read from."""
        sides = [side.to_json() for side in self.sides]
        warnings = (*self.sides[-1].warnings, *self.warnings)
        return sides[-1] | {
            "corruption": self.corruption,
            "warnings": warnings,
            "sides": sides,
            "epochs": _table_json(self.epochs),
        }


def _side_json(period: Period, rate: Rate) -> dict[str, Any]:
    ids = [epoch.id for epoch in period]
    return {"epoch": ids[0], "epoch_ids": ids, "label": label(period), **rate.to_json()}


def _table_json(table: EpochTable) -> list[dict[str, Any]]:
    return [
        {"id": epoch.id, "began_at": epoch.began_at, "change": describe(epoch)} | rate.to_json()
        for epoch, rate in table
    ]


def choose_engine(store: Store, name: str | None) -> str:
    """The named engine, or the only one whose responses were inspected.

    The responses of an engine that has none of its own are those of the router before it.
    """
    engines = store.engines()
    serving = [e for e in engines if next(store.responses(Selection(e)), None)]
    if name is None:
        engines = serving or engines
    elif name not in serving:
        routers = [router for router in store.routers_before(name) if router in serving]
        name = routers[0] if len(routers) == 1 else name
    if not engines:
        raise UserError("the watchdog has recorded no engine yet; send traffic through it first")
    if name in engines or (name is None and len(engines) == 1):
        return name or engines[0]
    problem = "there are several engines" if name is None else f"no engine is called {name!r}"
    raise UserError(f"{problem}; give --engine with one of: {', '.join(engines)}")


def check_question(by: str, before: int | None, after: int | None, epoch: int | None) -> None:
    if by not in BY_CHOICES:
        raise UserError(f"--by is one of {', '.join(BY_CHOICES)}")
    if epoch is not None and (by == "epoch" or (before, after) != (None, None)):
        raise UserError(
            "--epoch goes with a split such as --by all, and without --before or --after"
        )


def compare_by(
    store: Store,
    engine: str | None,
    by: str,
    *,
    before: int | None = None,
    after: int | None = None,
    epoch: int | None = None,
    since: float | None = None,
    client: int | None = None,
) -> EpochComparison | Breakdowns:
    """`by` is `epoch`, `all` or one dimension.

    A split is of `epoch`, or of `before` and of `after`, or of everything `since` a time. By
    default it is of the last period that has responses. It also gives the rate of `client`.
    """
    check_question(by, before, after, epoch)
    name = choose_engine(store, engine)
    warnings: tuple[str, ...] = ()
    if engine not in (None, name):
        warnings = (f"{engine} has no responses of its own, so its router, {name}, is shown.",)
    window = Selection(name, since)
    rates = store.counts(window)
    epochs = fold(store.epochs(name), {*rates, before, after, epoch})
    if by == "epoch":
        found = _compare_epochs(store, window, epochs, rates, before, after, warnings)
        if corrupt := corruption_during(
            store, name, max((found.before or found.after)[0].began_at, since or 0)
        ):
            change = replace(found.change, sentence=BY_TEXT_ALONE + found.change.sentence)
            return replace(found, change=change, corruption=corrupt)
        return found
    chosen: Sequence[Period]
    if epoch is not None:
        chosen = [(periods.find(epochs, epoch),)]
    elif (before, after) != (None, None):
        chosen = periods.sides(epochs, rates, before, after)
        if not chosen[0]:
            raise UserError(_NOTHING_EARLIER)
    elif since is not None and (served := tuple(each for each in epochs if each.id in rates)):
        chosen = [served]
    else:
        chosen = [periods.latest_served(epochs, rates)]
    dimensions = ALL_DIMENSIONS if by == "all" else [Dimension(by)]
    sides = (
        break_down(p, periods.newest(store, window, epochs, p), dimensions, client) for p in chosen
    )
    corrupt = corruption_during(store, name, max(chosen[0][0].began_at, since or 0))
    if corrupt:
        sides = (replace(side, preface=BY_TEXT_ALONE) for side in sides)
    return Breakdowns(_table(epochs, rates, chosen), tuple(sides), warnings, corrupt)


def break_down_epoch(store: Store, epoch: Epoch) -> Breakdown:
    """Split one epoch's responses by every dimension."""
    rows = periods.newest(store, Selection(epoch.engine), store.epochs(epoch.engine), (epoch,))
    return break_down((epoch,), rows, ALL_DIMENSIONS)


def _table(epochs: Sequence[Epoch], rates: Rates, chosen: Sequence[Period]) -> EpochTable:
    wanted = {epoch.id for period in chosen for epoch in (*period[:1], *period[-1:])}
    wanted |= {epoch.id for epoch in epochs[-MAX_EPOCHS_SHOWN:]}
    return tuple((epoch, rates.get(epoch.id, Rate())) for epoch in epochs if epoch.id in wanted)


def _compare_epochs(
    store: Store,
    window: Selection,
    epochs: Sequence[Epoch],
    rates: dict[int, Rate],
    before: int | None,
    after: int | None,
    general_warnings: Sequence[str],
) -> EpochComparison:
    first, second = periods.sides(epochs, rates, before, after)
    warnings = []
    if not first:
        sentence, rate = f"Not enough data: {_NOTHING_EARLIER}.", rates.get(second[0].id, Rate())
        change = ChangeResult(
            ChangeOutcome.NOT_ENOUGH_DATA, sentence, Rate(), rate, False, (), None
        )
    else:
        sides = [periods.newest(store, window, epochs, period) for period in (first, second)]
        change = judge_change(*sides)
        between = [number for number in rates if first[-1].id < number < second[0].id]
        if before is None and between:
            passed_over = f"Epoch {between[-1]} has too few responses"
            warnings.append(f"{passed_over}; it is {name_of(first)} that counts.")
        for rows in sides:
            exact = periods.rates_by_epoch(rows)
            if len(rows) < MAX_RESPONSES:
                rates = rates | exact
            if gap := periods.clearest_gap(exact):
                warnings.append(
                    f"Epochs {min(gap)} and {max(gap)} have the same flags and count together, "
                    f"but {gap[1]} is worse. Compare those two to see what the restart did."
                )
    change = replace(change, warnings=(*change.warnings, *warnings, *general_warnings))
    table = _table(epochs, rates, (first, second))
    return EpochComparison(epochs[0].engine, table, first, second, change)
