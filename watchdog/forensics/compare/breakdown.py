"""Splits the responses of some epochs by dimension, and says what the bad ones have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...common.rate import Rate
from ...store import clients
from ...store.records import ResponseRow
from .change import load_differs, usual_load
from .periods import MAX_RESPONSES, Period, clearest_gap, label, rates_by_epoch
from .splits import MAX_SEGMENTS, Difference, Dimension, Rows, Split, narrow_down, rate_of, split


@dataclass(frozen=True, slots=True)
class Breakdown:
    engine: str
    period: Period
    """The epochs whose responses were split."""
    overall: Rate
    splits: tuple[Split, ...]
    path: tuple[Difference, ...]
    """The likely causes, each found among the responses on the worse side of the one before."""
    warnings: tuple[str, ...] = ()
    client: tuple[str, Rate] | None = None
    """The label and the rate of the client that was asked about."""
    preface: str = ""

    @property
    def sentence(self) -> str:
        return self.preface + self._finding

    @property
    def _finding(self) -> str:
        if not self.overall.total:
            return "Not enough data: there is no response to split."
        if not self.overall.bad:
            return f"No bad response among {self.overall.total:,}."
        if self.path:
            where = " and ".join(difference.where for difference in self.path)
            inside = self.path[-1].inside
            rest = Rate(self.overall.bad - inside.bad, self.overall.total - inside.total)
            return f"Worse with {where}: {inside}, against {rest} otherwise."
        varied = [split.title for split in self.splits if len(split.segments) > 1]
        if not varied:
            return f"Nothing to compare: all {self.overall.total:,} responses are in one group."
        if more := self.more_needed:
            return (
                f"Not enough data: {self.overall.bad} bad responses show no pattern. "
                f"About {more:,} more responses would show a strong one."
            )
        return f"No difference beyond chance by {', '.join(varied)}: {self.overall} overall."

    @property
    def suspect(self) -> str:
        """The likely cause, from the clearest difference that suggests one."""
        return next((each.suspect for each in self.path if each.suspect), "")

    @property
    def more_needed(self) -> int | None:
        """How many more responses it takes to reach 20 bad ones.

        That many would show a strong pattern, such as all of them coming from 50% of the traffic.
        """
        bad, total = self.overall.bad, self.overall.total
        return total * (20 - bad) // bad if 0 < bad < 20 and not self.path else None

    def to_json(self) -> dict[str, Any]:
        return {
            "engine": self.engine,
            "by": [split.dimension for split in self.splits],
            "label": label(self.period),
            "epoch_ids": [epoch.id for epoch in self.period],
            "sentence": self.sentence,
            "suspect": self.suspect,
            "warnings": self.warnings,
            "more_needed": self.more_needed,
            "overall": self.overall.to_json(),
            "client": self.client and {"label": self.client[0], **self.client[1].to_json()},
            "causes": [_difference_json(difference) for difference in self.path],
            "splits": [
                {
                    "by": split.dimension,
                    "title": split.title,
                    "difference": split.difference and _difference_json(split.difference),
                    "groups": [
                        {"label": label, **rate.to_json()} for label, rate in split.segments
                    ],
                }
                for split in self.splits
            ],
        }


def _difference_json(difference: Difference) -> dict[str, Any]:
    return {
        "by": difference.dimension,
        "where": difference.where,
        "inside": difference.inside.to_json(),
        "outside": difference.outside.to_json(),
    }


def break_down(
    period: Period, rows: Rows, dimensions: Sequence[Dimension], client: int | None = None
) -> Breakdown:
    splits = split(rows, dimensions)
    warnings = []
    if gap := clearest_gap(rates_by_epoch(rows)):
        warnings.append(
            "These responses span epochs with different rates, which can hide or fake a pattern. "
            f"Epoch {gap[1]} is worse than epoch {gap[0]}: look at it alone."
        )
    if len(rows) == MAX_RESPONSES:
        warnings.append(f"Only the newest {MAX_RESPONSES:,} responses were read.")
    if Dimension.CLIENT in dimensions:
        warnings.extend(_client_warnings(rows))
    path = narrow_down(rows, splits)
    if len(dimensions) == 1 and path:
        warnings.extend(_load_warnings(rows, path[0]))
    engine, overall, asked = period[0].engine, rate_of(rows), None
    if client is not None:
        asked = clients.spelled(client), rate_of(row for row in rows if row.client == client)
    return Breakdown(engine, period, overall, tuple(splits), tuple(path), tuple(warnings), asked)


def _client_warnings(rows: Rows) -> list[str]:
    found = {row.client for row in rows}
    if found == {None}:
        return ["No request named its client. Set captures.client_header, or send a `user` field."]
    if len(found) > MAX_SEGMENTS:
        return [f"Only the {MAX_SEGMENTS} busiest of {len(found):,} clients are compared."]
    return []


def _load_warnings(rows: Sequence[ResponseRow], difference: Difference) -> list[str]:
    """Warn if the worse side also ran at a different load, which may be the real cause."""
    if difference.dimension is Dimension.CONCURRENCY:
        return []
    inside = [row for row in rows if difference.includes(row)]
    outside = [row for row in rows if not difference.includes(row)]
    if not load_differs(inside, outside):
        return []
    return [
        f"The load differs: concurrency was {usual_load(inside)} with {difference.where}, "
        f"{usual_load(outside)} otherwise. A split by all dimensions separates the two."
    ]
