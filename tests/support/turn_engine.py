"""An engine that tokenizes and scores real turns in this process, for the auditor.

Each word is a token. The noise has heavy tails, its size differs from turn to turn and from batch
to batch, and a turn's cache keeps half of it. One delivered token in twenty loses to another.
"""

import json
import math
import zlib
from collections import deque
from random import Random

from sglang_watchdog.checks.cache.auditor import Auditor
from sglang_watchdog.checks.cache.scores import Noise, Scores
from sglang_watchdog.checks.cache.scoring_server import ScoringServer
from sglang_watchdog.checks.cache.turns import RealTurn
from sglang_watchdog.engine.client import Identity
from sglang_watchdog.engine.roles import Role
from sglang_watchdog.inspection.judge.observer import Judge
from sglang_watchdog.inspection.judge.saved import as_chat
from sglang_watchdog.inspection.settings import InspectionSettings
from sglang_watchdog.wire.routes import ApiFormat

QUESTION = {"role": "user", "content": " ".join(f"fact{n}" for n in range(200))}
ANSWER = " ".join(f"word{n}" for n in range(40))
TURN_SPREAD, BATCH_SPREAD = 0.35, 0.25
"""Of the logarithm of the noise's size. The divergence spreads twice as widely."""
_random = Random(0)
_T3 = [_random.gauss(0, 1) / math.sqrt(_random.gammavariate(1.5, 2)) for _ in range(100_000)]


async def _in_turn(*work):
    return [await each for each in work]


def turn_of(answer=ANSWER, api=ApiFormat.CHAT, request=None, **fields):
    body = json.dumps((request or {"messages": [QUESTION]}) | fields).encode()
    observer = Judge(InspectionSettings()).observer(ApiFormat.CHAT, body, "application/json")
    observer.feed(as_chat(answer if isinstance(answer, dict) else {"content": answer}))
    return RealTurn(api, body, observer.finish(complete=True))


class TurnEngine:
    def __init__(self, seed=0, divergence=0.0, *, role=Role.REGULAR, ranks=(None,)):
        self.random, self.now, self.requests = Random(seed), 0.0, deque(maxlen=32)
        self.spoilt = self.evicted = False
        self.stale_reads = iter(())
        """Says for each read of the cache whether it is stale."""
        self.lost_share, self.rank = 0.05, ranks[-1]
        self.noise = Noise()
        variance = math.exp(2 * TURN_SPREAD**2 + 2 * BATCH_SPREAD**2)
        self._scale = math.sqrt(divergence / variance)
        server = ScoringServer(None, Identity(role, native=True), ranks)
        self.auditor = Auditor(
            self._score, self._tokenize, server, self.noise, lambda: self.now, self.random, _in_turn
        )

    def audit(self, turn, **options):
        random = self.random
        self._size = self._scale * random.lognormvariate(0, TURN_SPREAD)
        self._kept = random.choices(_T3, k=200)
        self._losses = [random.random() < self.lost_share for _ in range(200)]
        try:
            self.auditor.audit(turn, **options).send(None)
        except StopIteration as done:
            return done.value

    async def _tokenize(self, request):
        text = request.get("prompt") or " ".join(str(m["content"]) for m in request["messages"])
        return [zlib.crc32(word.encode()) for word in text.split()]

    async def _score(self, request):
        is_repeat = any(each is request for each in self.requests)
        self.requests.append(request)
        tokens, random = request.text[request.scored_from + 1 :], self.random
        is_own = not isinstance(request.salt, str)
        hit = not self.evicted and request.dp_rank == self.rank if is_own else is_repeat
        shift = 0.8 * (self.spoilt and is_own) + 2 * next(self.stale_reads, False) if hit else 0
        size = self._size * random.lognormvariate(0, BATCH_SPREAD) / math.sqrt(2)
        kept = self._kept if hit else random.choices(_T3, k=len(tokens))
        scored, best = [], []
        for place, (token, fresh) in enumerate(
            zip(tokens, random.choices(_T3, k=len(tokens)), strict=True)
        ):
            logprob = -0.05 + size * (kept[place] + fresh) - shift * (place % 2)
            best.append(logprob)
            scored.append((token, logprob - 14 * (self._losses[place] and place > 0)))
        cached = request.scored_from * hit
        return Scores(
            tuple(scored), (), cached, computed_tokens=len(request.text) - cached, best=tuple(best)
        )
