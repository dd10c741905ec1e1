"""An engine that answers integrity probes in this process, on a clock of its own.

Its noise falls on the logits. It has heavy tails, its size changes from one batch to the next, and
a cached prefix keeps half of it. The model recalls as poorly as the small one of the real engine.
"""

import functools
import math
from collections import OrderedDict, deque
from random import Random
from statistics import fmean

from sglang_watchdog.checks.cache.prober import BURST_ROUNDS, MAX_READS
from sglang_watchdog.checks.cache.prompts import ENDING_TOKENS
from sglang_watchdog.checks.cache.reads import Source
from sglang_watchdog.checks.cache.request import NoAnswer
from sglang_watchdog.checks.cache.scores import Scores
from sglang_watchdog.checks.cache.target import CacheLayout
from sglang_watchdog.checks.cache.tester import CacheTester
from sglang_watchdog.checks.cache.verdict import Circumstances, judge

_SCORED = 66
_BATCH_SPREAD = 0.25


def _logits(random):
    """A sentence's first word cannot be predicted."""
    return [-8.0 if n % 8 == 0 else random.gauss(2, 2) for n in range(_SCORED + ENDING_TOKENS)]


def _logprob(logit):
    return -math.log1p(math.exp(-max(logit, -100)))


@functools.cache
def _noise_table(divergence):
    """Student's t with 3 degrees of freedom, scaled so that two runs differ by this divergence."""
    random = Random(0)
    draws = [random.gauss(0, 1) / math.sqrt(random.gammavariate(1.5, 2)) for _ in range(100_000)]
    variance = fmean(draw * draw for draw in draws) * math.exp(2 * _BATCH_SPREAD**2)
    # A logprob moves with its logit by one minus its probability.
    passed_on = fmean(math.expm1(_logprob(z)) ** 2 for _ in range(200) for z in _logits(random))
    scale = math.sqrt(divergence / passed_on / variance)
    return [draw * scale for draw in draws]


class ScoringEngine:
    def __init__(self, seed=0, divergence=0.0):
        self.random, self.now, self.requests = Random(seed), 0.0, deque(maxlen=10_000)
        self.stale = lambda source, rank: False
        self.torn = lambda: False
        self.host_after = self.evicted_after = math.inf
        self.keeps_salt = True
        self.every_logprob = None
        self.weights, self.weight_version = 0, None
        self._noise = _noise_table(divergence) if divergence else [0.0]
        self._cache = OrderedDict()

    async def ask(self, request):
        self.requests.append(request)
        random, prefix = self.random, request.text[:500]
        key = prefix, request.salt if self.keeps_salt else None, request.dp_rank
        used_at, kept = self._cache.pop(key, (None, None))
        hit = used_at is not None and self.now - used_at < self.evicted_after
        if not hit:
            kept = random.choices(self._noise, k=_SCORED + ENDING_TOKENS)
        self._cache[key] = self.now, kept
        if len(self._cache) > 5000:
            self._cache.popitem(last=False)
        tier = Source.HOST if hit and self.now - used_at > self.host_after else Source.DEVICE
        stale = self.stale(tier if hit else Source.UNCACHED, request.dp_rank)
        truth = _logits(Random(f"{prefix[:60]} {self.weights}"))
        batch = random.lognormvariate(0, _BATCH_SPREAD) / math.sqrt(2)
        fresh = random.choices(self._noise, k=len(kept))
        shifts = [batch * (old + new) for old, new in zip(kept, fresh, strict=True)]
        if stale:
            shifts = [shift - 5 * (random.random() < 0.3) for shift in shifts]
        scored = [(n, _logprob(truth[n] + shift)) for n, shift in enumerate(shifts)]
        if self.every_logprob:
            scored = [(n, self.every_logprob) for n, _ in scored]
        generated = []
        if request.decodes:
            torn, scored = self.torn(), scored[:_SCORED]
            for n in range(_SCORED, len(kept)):
                lost = truth[n] + shifts[n] < 0 or (torn and n > _SCORED)
                generated.append(-1 if lost else n)
        cached = request.scored_from * hit
        computed = request.scored_from + len(kept) - cached
        return Scores(
            tuple(scored), tuple(generated), cached, tier, computed, None, self.weight_version
        )


class Rig:
    """Runs rounds as the prober does, with a burst after a wrong read, and counts the pages."""

    def __init__(self, engine, ranks=(None,), layout=None, paired=False):
        layout = layout or CacheLayout()
        self.engine, self._ranks = engine, ranks
        self.tester = CacheTester(engine.ask, layout, ranks, lambda: engine.now, engine.random)
        self.setting = Circumstances(layout.tiers, paired)
        self.reads = deque(maxlen=MAX_READS)
        self.corruption = None
        self.pages = self.wrong = self.total = 0

    def run(self, seconds, until=lambda rig: False):
        end, burst = self.engine.now + seconds, 0
        while self.engine.now < end and not until(self):
            self.engine.now += 0.1 if burst else 10 / len(self._ranks)
            try:
                self.tester.run_round(10, in_burst=bool(burst)).send(None)
            except StopIteration as done:
                reads = done.value
            except NoAnswer:
                reads = []
            wrong, before = sum(read.wrong for read in reads), self.corruption
            self.reads += reads
            self.total, self.wrong = self.total + len(reads), self.wrong + wrong
            if wrong or before:
                self.corruption = judge(self.reads, before, self.setting, self.engine.now)
                self.pages += bool(self.corruption and not before)
                if before and not self.corruption:
                    self.reads.clear()
            burst = burst - 1 if burst else BURST_ROUNDS * bool(wrong and not self.corruption)
        return self.corruption

    def until_paged(self, seconds):
        return self.run(seconds, lambda rig: rig.corruption)
