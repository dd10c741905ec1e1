"""Decides whether a change helped, from the responses before it and after it."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean

from ...common.rate import Rate, percent
from ...store.records import ResponseRow
from ..rates import p_value, ratio_floor
from .splits import FALSE_CLAIM_RISK, Rows, rate_of

LOAD_TOLERANCE = 1.1
"""Concurrency within this factor counts as the same load."""
CLEAN_BELOW = 0.05
"""Two sides with no bad response are called equal once both 95% intervals lie below this."""
_MOST_RESPONSES = 10_000_000


class ChangeOutcome(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    NO_BETTER = "no_better"
    NOT_ENOUGH_DATA = "not_enough_data"


@dataclass(frozen=True, slots=True)
class ChangeResult:
    outcome: ChangeOutcome
    sentence: str
    before: Rate
    after: Rate
    """If the load differs, `before` and `after` count only the responses at matching load."""
    load_differs: bool
    warnings: tuple[str, ...]
    more_needed: int | None
    """How many more responses would settle the outcome, if the rates stay as they are."""


def decide(before: Rate, after: Rate) -> ChangeOutcome:
    if not (before.total and after.total):
        return ChangeOutcome.NOT_ENOUGH_DATA
    if p_value(before, after) <= FALSE_CLAIM_RISK:
        return ChangeOutcome.BETTER if after.share < before.share else ChangeOutcome.WORSE
    if not (before.bad or after.bad):
        settled = max(before.interval[1], after.interval[1]) < CLEAN_BELOW
    else:
        # The rate has clearly not halved. If it seems to have doubled, it may well be worse.
        settled = ratio_floor(before, after) > 0.5 and after.share < 2 * before.share
    return ChangeOutcome.NO_BETTER if settled else ChangeOutcome.NOT_ENOUGH_DATA


def judge_change(before: Rows, after: Rows) -> ChangeResult:
    warnings = _mix_warnings(before, after)
    other_load = load_differs(before, after)
    wanted_load = ""
    if other_load:
        wanted_load, load_now = usual_load(before), usual_load(after)
        before, after = _match_by_load(before, after)
        warnings.insert(
            0,
            f"The load differs: concurrency was {wanted_load} before, {load_now} after. "
            f"Only responses at like load count, {len(after):,} a side.",
        )
    first, second = rate_of(before), rate_of(after)
    outcome = decide(first, second)
    more = None
    if outcome is not ChangeOutcome.NOT_ENOUGH_DATA:
        sentence = _conclusive_sentence(outcome, first, second)
    elif other_load:
        more = _more_on_both(first, second) if first.bad else None
        amount = f"about {more:,} more responses are" if more else "more traffic is"
        sentence = f"Not enough data: {amount} needed at a concurrency of {wanted_load}."
    else:
        more = _more(second.total, lambda total: decide(first, second.scaled_to(total)))
        sentence = f"Not enough data: {_what_is_missing(first, second, more)}."
    return ChangeResult(outcome, sentence, first, second, other_load, tuple(warnings), more)


def _conclusive_sentence(outcome: ChangeOutcome, before: Rate, after: Rate) -> str:
    rates = f"from {percent(before.share)} to {percent(after.share)}"
    if outcome is ChangeOutcome.BETTER:
        return f"Better: the bad rate fell {rates}."
    if outcome is ChangeOutcome.WORSE:
        return f"Worse: the bad rate rose {rates}."
    if not (before.bad or after.bad):
        return "No better and no worse: neither side has a bad response."
    return f"No better: the bad rate went {rates}, which is within chance. It has not halved."


def _what_is_missing(before: Rate, after: Rate, more: int | None) -> str:
    if not before.total:
        return "there is no response from before the change"
    if more is None:
        both = _more_on_both(before, after if after.total else before.scaled_to(1))
        need = f"; it takes about {both + max(before.total, after.total):,} a side" if both else ""
        return f"the {before.total:,} responses from before the change are too few{need}"
    if not after.total:
        return f"no response has come since the change, and it takes at least {more:,}"
    return f"about {more:,} more responses would settle it, if the rate stays as it is"


def _more_on_both(before: Rate, after: Rate) -> int | None:
    start = max(before.total, after.total)
    return _more(start, lambda total: decide(before.scaled_to(total), after.scaled_to(total)))


def _more(start: int, outcome_at: Callable[[int], ChangeOutcome]) -> int | None:
    """How many responses beyond `start` settle the outcome, found in steps of about 10%."""
    total = start
    while total < _MOST_RESPONSES:
        total += max(10, total // 100 * 10)
        if outcome_at(total) is not ChangeOutcome.NOT_ENOUGH_DATA:
            return total - start
    return None


def _percentile(rows: Rows, share: float) -> int:
    return sorted(row.concurrency for row in rows)[int(share * len(rows))]


def usual_load(rows: Rows) -> str:
    low, high = _percentile(rows, 0.1), _percentile(rows, 0.9)
    return str(low) if low == high else f"{low} to {high}"


def load_differs(before: Rows, after: Rows) -> bool:
    """Compare the mean concurrency and its 90th percentile, since faults often need peak load."""
    if not (before and after):
        return False
    means = [fmean(row.concurrency for row in rows) for rows in (before, after)]
    peaks = [float(_percentile(rows, 0.9)) for rows in (before, after)]
    return any(
        max(pair) > LOAD_TOLERANCE * min(pair) and max(pair) - min(pair) >= 2
        for pair in (means, peaks)
    )


def _match_by_load(before: Rows, after: Rows) -> tuple[Rows, Rows]:
    """From each band of concurrency, keep equally many responses of each side, evenly spaced."""
    bands: defaultdict[tuple[int, int], list[ResponseRow]] = defaultdict(list)
    for side, rows in enumerate((before, after)):
        for row in rows:
            bands[int(math.log(max(row.concurrency, 1), LOAD_TOLERANCE)), side].append(row)
    matched: tuple[list[ResponseRow], list[ResponseRow]] = ([], [])
    for (band, side), rows in bands.items():
        count = min(len(rows), len(bands.get((band, 1 - side), ())))
        matched[side].extend(rows[index * len(rows) // count] for index in range(count))
    return matched


def _mix_warnings(before: Rows, after: Rows) -> list[str]:
    """Warn if the requests themselves changed, since that can move the rate as much as a fix."""
    if not (before and after):
        return []
    warnings = []
    first, second = (fmean(row.tools > 0 for row in rows) for rows in (before, after))
    if abs(first - second) >= 0.2:
        warnings.append(
            f"The traffic differs: {first:.0%} of requests had tools before, {second:.0%} after."
        )
    first, second = (fmean(row.rounds or 0 for row in rows) for rows in (before, after))
    if max(first, second) > 1.5 * min(first, second) + 1:
        warnings.append(
            f"The traffic differs: requests had {first:.0f} rounds on average before, "
            f"{second:.0f} after."
        )
    return warnings
