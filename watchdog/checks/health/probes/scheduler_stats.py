"""Keeps the schedulers' statistics, and records when each heartbeat and counter last moved."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ....common.traffic import RankCount
from ....engine.client import Answer
from ....engine.loads import Load, parse_loads, parse_metrics
from ..facts import NEVER, DecodeSteps, Facts, Rank

_ABSENT = (404, 405)
_ASK_AGAIN = 300.0
"""A route that is absent is tried again after this many seconds, as a gateway may restore it."""
_BEYOND_WARM_UP = 64
_CANARY_TOKENS = 256
"""The most that one canary adds to a counter, with a chat template and rounded up to a page."""


@dataclass(slots=True)
class _Source:
    last: dict[int, Load] = field(default_factory=dict)
    read_at: float = NEVER
    absent_at: float = NEVER


class SchedulerStats:
    """Only changes between two readings are used, so the engine's clock does not matter."""

    def __init__(self, facts: Facts, clock: Callable[[], float]) -> None:
        self._facts, self._now = facts, clock
        self._loads, self._metrics = _Source(), _Source()
        self._was_read = self._timed_out = self._was_replaced = False

    def offers(self, route: str) -> bool:
        source = self._metrics if route == "/metrics" else self._loads
        return self._now() - source.absent_at >= _ASK_AGAIN

    @property
    def loads(self) -> dict[int, Load]:
        return self._loads.last or self._metrics.last

    @property
    def loads_have_counters(self) -> bool:
        return any(load.prefilled is not None for load in self._loads.last.values())

    @property
    def show_service(self) -> bool:
        """Whether the engine has decoded more tokens than its warm-up does."""
        loads = (*self._loads.last.values(), *self._metrics.last.values())
        return any((load.decoded or 0) > _BEYOND_WARM_UP for load in loads)

    def note_loads(self, answer: Answer) -> bool:
        """Returns whether the answer held any statistics."""
        loads = parse_loads(answer.document)
        for load in loads.values():
            if load.heartbeat is None:  # In these releases the scheduler's answer is its heartbeat.
                load.heartbeat = self._now()
        return self._note(self._loads, answer, loads, primary=True)

    def note_metrics(self, answer: Answer, *, primary: bool) -> bool:
        loads = parse_metrics(answer.body.decode(errors="replace")) if answer.ok else {}
        return self._note(self._metrics, answer, loads, primary=primary and not self._timed_out)

    def skip_metrics(self) -> None:
        self._metrics.last.clear()  # A change since an old reading would not show work now.

    def finish_round(self) -> bool:
        """Returns whether the counters have gone back or ranks have gone, as in a new engine."""
        if not (self._was_read or self._timed_out):
            # The routes are refused or gone. What they last said must not age into a stall.
            for rank in self._facts.ranks.values():
                rank.heartbeat_at = rank.running = rank.waiting = rank.waiting_since = None
                rank.transferring, rank.transferring_since = 0, None
        was_replaced = self._was_replaced
        self._was_read = self._timed_out = self._was_replaced = False
        return was_replaced

    def _note(self, source: _Source, answer: Answer, loads: dict[int, Load], primary: bool) -> bool:
        """Only the `primary` source says which ranks there are, and gives their queues."""
        facts, now = self._facts, self._now()
        self._timed_out |= answer.failure is not None
        source.absent_at = now if answer.status in _ABSENT else NEVER
        if not loads:
            return False
        if primary:
            self._was_read = True
            self._was_replaced |= bool(source.last.keys() - loads.keys())
            facts.ranks = {number: facts.ranks.get(number) or Rank() for number in sorted(loads)}
        for number in loads.keys() & facts.ranks.keys():
            rank, load, before = facts.ranks[number], loads[number], source.last.get(number)
            if primary:
                _note_queues(rank, load, before, now)
            if before:
                went_back = load.decoded is not None and load.decoded < (before.decoded or 0)
                self._was_replaced |= went_back
                # Output that came since the last reading accounts for the counters' rise.
                delivered_at = max(facts.output_at_rank(number), rank.canary_ok_at)
                at = delivered_at if delivered_at > source.read_at else now
                _note_counters(rank, load, before, at, source.read_at)
                _note_steps(rank, load, before, now)
                if source is self._loads:  # The gauges in /metrics may be half a minute old.
                    _note_count(rank, load, before, source.read_at, now)
        source.last, source.read_at = loads, now
        return True


def _note_counters(rank: Rank, load: Load, before: Load, at: float, read_before: float) -> None:
    prefilled = (load.prefilled or 0) - (before.prefilled or 0)
    decoded = (load.decoded or 0) - (before.decoded or 0)
    # A canary that runs and is never answered moves the counters too, which is no progress.
    only_canary = rank.canary_sent_at > read_before and not (load.running or load.waiting)
    if only_canary and prefilled + decoded <= _CANARY_TOKENS:
        return
    if prefilled > 0:
        rank.prefill_at = max(rank.prefill_at, at)
    if decoded > 0 and at > rank.decode_at + 0.1:
        rank.decode_times = (*rank.decode_times[-2:], at)


def _note_steps(rank: Rank, load: Load, before: Load, now: float) -> None:
    if len(load.steps) == len(before.steps) == 4:
        changes = (a - b for a, b in zip(load.steps, before.steps, strict=True))
        steps, batches, micros, tokens = changes
        if steps >= 1 and min(micros, batches, tokens) > 0:
            # With speculative decoding, one step gives each request several tokens.
            seconds = micros / 1e6 / steps / (tokens / batches)
            context = max(load.used_tokens, before.used_tokens)
            rank.decode_steps = DecodeSteps(now, seconds, batches / steps, context)


def _note_count(rank: Rank, load: Load, before: Load, read_before: float, now: float) -> None:
    """Figures that have changed were taken since the last reading. Their age says when."""
    if load.heartbeat == before.heartbeat or load.running is None or load.waiting is None:
        return
    earliest, latest = read_before, now
    if load.age is not None and 0 <= load.age <= now - read_before:
        earliest = latest = now - load.age
    rank.count = RankCount(
        earliest, latest, load.running, load.waiting, load.has_queue, load.prefill_seconds
    )


def _note_queues(rank: Rank, load: Load, before: Load | None, now: float) -> None:
    is_new = before is None or rank.heartbeat_at is None or load.heartbeat != before.heartbeat
    beat = load.heartbeat is not None and is_new
    if beat:
        rank.heartbeat_at = now
    sent, rank.read_at = rank.canary_due_since, now
    rank.waiting_since = (rank.waiting_since or now) if load.waiting else None
    if before and (load.running or 0) > (before.running or 0):
        rank.batch_grew_at = now
    rank.running, rank.waiting = load.running, load.waiting
    if beat and load.waiting == 0 and sent is not None and now > sent + 0.25:
        rank.canary_admitted_at = rank.canary_admitted_at or now
    # A canary passes through the transfer queues too, and must not seem to be a transfer.
    if sent is None or now > sent + 1:
        _note_transfers(rank, load.transferring, now)


def _note_transfers(rank: Rank, count: int, now: float) -> None:
    if not count or count < rank.transferring or rank.decode_at > (rank.transferring_since or now):
        rank.transferring_since, rank.transfer_growths = None, 0
    if count and rank.transferring_since is None:
        rank.transferring_since = now
    elif count > rank.transferring:
        rank.transfer_growths += 1
    rank.transferring = count
