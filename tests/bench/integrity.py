"""False pages of the known-answer probes under noise, and the time to a true one, in simulation."""

import argparse
from statistics import quantiles

from sglang_watchdog.checks.cache.reads import Source
from support.scoring_engine import Rig, ScoringEngine

_DAY = 86_400


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=365)
    parser.add_argument("--divergence", type=float, nargs="+", default=[0.003, 0.02])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for divergence in options.divergence:
        rig = Rig(engine := ScoringEngine(options.seed, divergence))
        rig.run(options.days * _DAY)
        print(
            f"Divergence {divergence} (learned: {rig.tester.noise.level:.4f}): {rig.pages} false "
            f"pages in {options.days:g} days; {rig.wrong} of {rig.total} reads looked wrong",
            flush=True,
        )
        for share in 0.15, 0.03:
            times = []
            for _ in range(200):
                rig, engine.stale = Rig(engine), lambda *_: False
                rig.run(300)
                engine.stale = lambda source, _, share=share, engine=engine: (
                    source is not Source.UNCACHED and engine.random.random() < share
                )
                began = engine.now
                rig.until_paged(_DAY)
                times.append(engine.now - began)
            cuts = quantiles(times, n=100)
            print(f"  {share:.0%} stale: paged after {cuts[49]:.0f} s, or {cuts[98]:.0f} s at p99")


if __name__ == "__main__":
    main()
