"""How often `replay` concludes wrongly: its plan and conclusion, with seeded coins for responses.

Run `cd tests && python -m bench.replay [TRIALS]`.
"""

import sys
from collections import Counter
from random import Random
from statistics import median

from sglang_watchdog.common.rate import Rate
from sglang_watchdog.forensics.replay.conclusion import conclude, totals
from sglang_watchdog.forensics.replay.plan import ReplayPlan, next_round
from sglang_watchdog.forensics.trials.conditions import Condition, Factor, every_combination

LEVELS = {
    Factor.CONCURRENCY: [1, 80],
    Factor.CACHE: [True, False],
    Factor.TEMPERATURE: [None, 0.0],
    Factor.RANK: range(4),
}
DEFAULT_PLAN = ReplayPlan(every_combination(Condition("http://engine"), LEVELS))
CAUSES = {
    "none": {},
    "load": {Factor.CONCURRENCY: (80,)},
    "cache": {Factor.CACHE: (True,)},
    "temperature": {Factor.TEMPERATURE: (None,)},
    "one rank": {Factor.RANK: (2,)},
    "two ranks": {Factor.RANK: (1, 2)},
    "load and cache": {Factor.CONCURRENCY: (80,), Factor.CACHE: (True,)},
}


def simulate(cause, share, random, plan=DEFAULT_PLAN):
    """Responses are bad at `share` where all of `cause` holds. Gives the conclusion and rounds."""
    rounds = []

    def draw(condition, count):
        exposed = all(getattr(condition, factor) in worse for factor, worse in cause.items())
        return Rate(sum(exposed and random.random() < share for _ in range(count)), count)

    while counts := next_round(plan, rounds, found := conclude(rounds)):
        rounds.append({condition: draw(condition, count) for condition, count in counts.items()})
    return found, rounds


def grade(cause, found):
    """`wrong` if it blames an innocent level or clears a cause, and `open` if it names too few."""
    named = {effect.factor: effect.worse for effect in found.effects}
    blamed = any(set(worse) - set(cause.get(factor, ())) for factor, worse in named.items())
    if blamed or cause.keys() & set(found.cleared):
        return "wrong"
    return "right" if named == cause and (cause or not found.undecided) else "open"


def measure(cause, share, trials):
    random, grades, requests = Random(1), Counter(), []
    for _ in range(trials):
        found, rounds = simulate(cause, share, random)
        grades[grade(cause, found)] += 1
        requests.append(sum(rate.total for rate in totals(rounds).values()))
    return grades, requests


if __name__ == "__main__":
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    for name, cause in CAUSES.items():
        for share in (0.03, 0.15, 1.0):
            grades, requests = measure(cause, share, trials)
            counts = ", ".join(f"{grades[word]} {word}" for word in ("right", "open", "wrong"))
            print(f"{name}, {share:.0%}: {counts}; median {median(requests):,.0f} requests")
