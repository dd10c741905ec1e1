"""What `replay` prints: its plan, its table and its conclusion."""

from collections import Counter

import typer

from ..forensics.rates import pooled
from ..forensics.replay.conclusion import Conclusion, nouns
from ..forensics.replay.evidence import CLEARED_RATIO
from ..forensics.replay.plan import ReplayPlan
from ..forensics.replay.result import SweepResult
from ..forensics.trials.conditions import Condition, Factor, levels_of, varied_in
from ..forensics.trials.workload import Workload
from .output import RATE_HEAD, print_table, rate_cells, say

_DOUBTED = {"contradicted": "not bypassed", "unknown": "unconfirmed"}
_MAX_ROWS = 16
"""With more conditions than this, the table has a row for each level instead."""


def announce(plan: ReplayPlan, workload: Workload, *, mass_cancel: bool) -> None:
    urls = ", ".join(levels_of(plan.conditions, Factor.UPSTREAM))
    text = (
        f"This sends {'' if plan.times else 'at most '}{plan.bound:,} requests to {urls}, "
        f"up to {plan.peak} at once: {workload.description}."
    )
    if varied := varied_in(plan.conditions):
        text += f" It varies {nouns(varied, 'and')}."
    text += " Each answer that looks clean is audited, which computes its prompt once more."
    if mass_cancel:
        text += f" Then {plan.peak} streams are dropped at once, which can wedge an engine."
    typer.echo(text, err=True)


def _show_table(result: SweepResult, conclusion: Conclusion) -> None:
    rates = result.rates

    def label(factor: Factor, conditions: list[Condition]) -> str:
        doubted = [_DOUBTED[b] for c in conditions if (b := result.bypass(c)) in _DOUBTED]
        return doubted[0] if factor is Factor.CACHE and doubted else conditions[0].label(factor)

    def figures(conditions: list[Condition]) -> list[str]:
        seen = sum((result.causes[c] + result.errors[c] for c in conditions), Counter[str]())
        rate = pooled(rates[condition] for condition in conditions)
        return [*rate_cells(rate), ", ".join(f"{n} {what}" for what, n in seen.most_common(3))]

    head = (*RATE_HEAD, "causes and errors")
    varied = varied_in(rates) or [Factor.CONCURRENCY]
    if len(rates) <= _MAX_ROWS:
        rows = [(*(label(f, [c]) for f in varied), *figures([c])) for c in rates]
        print_table((*varied, *head), rows)
        return
    rows = []
    for factor in varied:
        among = [c for c in rates if conclusion.points_to(c, but_for=factor)]
        for level in levels_of(among, factor):
            chosen = [c for c in among if getattr(c, factor) == level]
            rows.append((factor, label(factor, chosen), *figures(chosen)))
    print_table(("factor", "setting", *head), rows)
    if conclusion.effects:
        found = nouns((effect.factor for effect in conclusion.effects), "and")
        say(f"Other factors' rows count only the worse side of {found}.")


def show(result: SweepResult) -> None:
    conclusion = result.conclusion
    _show_table(result, conclusion)
    say("")
    for warning in result.warnings:
        say(f"Warning: {warning}")
    if failed := result.problems:
        common = failed.most_common(1)[0][0]
        share = f"{failed.total():,} of {result.requests:,}"
        say(f"Warning: {share} requests failed, most often with: {common}.")
    say(conclusion.sentence)
    if result.audits:
        say(result.audits)
    if conclusion.cleared:
        cleared = nouns(conclusion.cleared, "or")
        say(f"No {CLEARED_RATIO}-fold difference comes from {cleared}.")
    if conclusion.undecided:
        flag = "--times" if result.plan.times else "--max-requests"
        undecided = nouns(conclusion.undecided, "and")
        say(f"Undecided after {result.requests:,} requests: {undecided}. A higher {flag} may tell.")
    for factor, why in conclusion.untested.items():
        say(f"Not tested: {factor.noun}, since {why}.")
    for url, why in result.not_cancelled.items():
        say(f"The mass cancel was not tested at {url}, because {why}.")
    for url, problem in result.after_mass_cancel.items():
        say(f"After the mass cancel, {url} {f'fails: {problem}' if problem else 'still answers'}.")
