"""The simulated schedulers: queues, counters, the prefix cache, and the ways they get stuck."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import msgspec

from .faults import Faults
from .options import Options
from .prompt import ParsedPrompt, RequestError
from .reply import count_tokens

_SHORTEST_STEP = 0.001
_CACHED_PREFIXES = 100_000
_PREFILL_TOKENS_PER_SECOND = 8192


@dataclass
class RankLoad:
    """What one DP rank reports about itself."""

    timestamp: float = 0.0
    running: int = 0
    waiting: int = 0
    waiting_tokens: int = 0
    used_tokens: int = 0
    prefill_tokens: int = 0
    cached_tokens: int = 0
    decode_tokens: int = 0
    decode_steps: float = 0.0
    decode_seconds: float = 0.0


class Scheduler:
    def __init__(self, options: Options) -> None:
        self.faults = Faults()
        self.started = time.time()
        self.ready = False
        self.paused = False
        self.released: frozenset[str] = frozenset()
        """The kinds of memory that are released."""
        self._occupied = 0
        self._capacity = options.max_running_requests
        self._loads = [RankLoad() for _ in range(options.dp_size)]
        self._frozen: dict[int, RankLoad] = {}
        self._prefill_counted = self.started
        self._round_robin = itertools.cycle(range(options.dp_size))
        self._prefix_used_at: dict[int, float] = {}
        self.spoilt: set[int] = set()
        """The cached prefixes that were computed after a stale read."""
        self._caches = not options.server_info.get("disable_radix_cache")
        self._cancels = 0
        self._changed = asyncio.Event()
        self.set_faults(options.faults)

    def set_faults(self, faults: Faults) -> None:
        self._count_long_prefill()
        self.faults, self._cancels = faults, 0
        self.notify()

    def count_cancel(self) -> None:
        self._cancels += 1
        if self._cancels == self.faults.wedge_after_cancels:
            self.set_faults(msgspec.structs.replace(self.faults, wedge="engine"))

    def notify(self) -> None:
        """Call after a change: freezes the load reports of blocked ranks, and wakes all waiters."""
        loads = enumerate(self._visible_loads())
        self._frozen = {rank: load for rank, load in loads if self._blocked(rank) or self.paused}
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def loads(self) -> list[RankLoad]:
        self._count_long_prefill()
        return self._visible_loads()

    def _visible_loads(self) -> list[RankLoad]:
        return [
            self._frozen.get(rank) or replace(load, timestamp=time.time())
            for rank, load in enumerate(self._loads)
        ]

    @property
    def open_requests(self) -> int:
        return sum(load.running + load.waiting for load in self._loads)

    @property
    def running_requests(self) -> int:
        return sum(load.running for load in self._loads)

    @property
    def any_rank_runs(self) -> bool:
        return len(self._frozen) < len(self._loads)

    @property
    def delivering(self) -> bool:
        return self.faults.wedge != "output"

    async def ask_every_rank(self) -> None:
        """Control messages go through each scheduler's loop, so they hang when one does."""
        await self.until(lambda: not any(map(self._blocked, range(len(self._loads)))))

    async def occupy(self, seconds: float) -> None:
        """Block every scheduler's loop for this long, once it has got the message."""
        await self.ask_every_rank()
        self._occupied += 1
        self.notify()
        await asyncio.sleep(seconds)
        self._occupied -= 1
        self.notify()

    def route(self, prompt: ParsedPrompt) -> int:
        if prompt.rank is None:
            return next(self._round_robin)
        size = len(self._loads)
        if not 0 <= prompt.rank < size:
            raise RequestError(400, f"routed_dp_rank={prompt.rank} out of range [0, {size})")
        return prompt.rank

    def match_prefix_cache(self, prompt: ParsedPrompt) -> int:
        """How many of the prompt's tokens were cached. Afterwards all of them are."""
        cached = 0
        for key, part in zip(prompt.cache_keys, prompt.parts, strict=True):
            if self.use_prefix(key) is not None:
                cached += count_tokens(len(part))
        return cached

    def use_prefix(self, key: int, *, insert: bool = True) -> float | None:
        """Cache the prefix with this hash. Returns how long it lay unused; None if it is new."""
        if (
            len(self._prefix_used_at) > _CACHED_PREFIXES
            or not self._caches
            or self.faults.loses_cache
        ):
            self.flush_cache()
        now, before = time.monotonic(), self._prefix_used_at.get(key)
        if insert or before is not None:
            self._prefix_used_at[key] = now
        return None if before is None else now - before

    def flush_cache(self) -> None:
        self._prefix_used_at.clear()
        self.spoilt.clear()

    @asynccontextmanager
    async def admitted(self, rank: int, tokens: int, cached: int) -> AsyncIterator[None]:
        """Wait in a rank's queue, then count as running there."""
        load = self._loads[rank]
        load.waiting += 1
        load.waiting_tokens += tokens - cached
        try:
            await self.until(lambda: self._admits(rank))
        finally:
            load.waiting -= 1
            load.waiting_tokens -= tokens - cached
        load.running += 1
        load.used_tokens += tokens
        load.prefill_tokens += tokens - cached
        load.cached_tokens += cached
        try:
            await asyncio.sleep(self.faults.first_token_delay)
            yield
        finally:
            load.running -= 1
            load.used_tokens -= tokens
            if load.waiting:
                self.notify()

    async def step(self, rank: int, delay: float | None) -> None:
        """Decode one token."""
        faults, load = self.faults, self._loads[rank]
        delay = faults.token_delay if delay is None else delay
        delay *= faults.slowdown if faults.slow_rank in (None, rank) else 1
        await asyncio.sleep(delay)
        await self.until(lambda: self._decodes(rank))
        load.decode_tokens += 1
        load.decode_steps += 1 / load.running  # The running requests share each step.
        load.decode_seconds += max(delay, _SHORTEST_STEP) / load.running

    def _blocked(self, rank: int) -> bool:
        wedge = self.faults.wedge
        whole = wedge == "engine" or self._occupied > 0
        return whole or (wedge == "rank" and rank == self.faults.wedged_rank)

    def _decodes(self, rank: int) -> bool:
        return rank not in self._frozen and self.faults.wedge != "prefill"

    def _admits(self, rank: int) -> bool:
        room = self._loads[rank].running < self._capacity and not self.released
        return self.ready and room and self._decodes(rank) and self.faults.wedge != "queue"

    def _count_long_prefill(self) -> None:
        now = time.time()
        if self.faults.wedge == "prefill":
            tokens = round((now - self._prefill_counted) * _PREFILL_TOKENS_PER_SECOND)
            for load in self._loads:
                load.prefill_tokens += tokens
        self._prefill_counted = now
