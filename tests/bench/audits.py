"""False pages of the audits under a GPU's noise, in simulation."""

import argparse
from collections import deque

from sglang_watchdog.checks.cache.verdict import MAX_READS, Circumstances, judge
from support.turn_engine import TurnEngine, turn_of


def pages_of(engine, audits):
    """One audit a minute, of greedy and sampled turns. Returns the pages and the wrong reads."""
    turns = [turn_of(" ".join(["word"] * 8), temperature=0), turn_of(temperature=0), turn_of()]
    reads, pages, wrong = deque(maxlen=MAX_READS), 0, 0
    for number in range(audits):
        engine.now += 60
        found = engine.audit(turns[number % len(turns)], learns=True).reads
        reads += found
        if any(read.wrong for read in found):
            wrong += 1
            if judge(reads, None, Circumstances(), engine.now):
                pages += 1
                reads.clear()
    return pages, wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=365)
    parser.add_argument("--divergence", type=float, nargs="+", default=[0.001, 0.013])
    options = parser.parse_args()
    for divergence in options.divergence:
        engine, audits = TurnEngine(1, divergence), round(options.days * 1440)
        pages, wrong = pages_of(engine, audits)
        print(
            f"Divergence {divergence} (tolerance: {engine.noise.turn_tolerance:.3f}): {pages} "
            f"false pages in {options.days:g} days; {wrong} of {audits} audits looked wrong",
            flush=True,
        )


if __name__ == "__main__":
    main()
