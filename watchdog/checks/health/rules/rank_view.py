"""The facts that concern one data-parallel rank, at one moment."""

from ....common.traffic import OpenRequest
from ....engine.processes import ProcessStatus
from ..facts import NEVER, Facts
from ..settings import HealthSettings
from .group import Group
from .maintenance import is_paused, may_hold_back_requests


class RankView:
    def __init__(self, facts: Facts, number: int, settings: HealthSettings, now: float) -> None:
        self.facts, self.number, self.settings, self.now = facts, number, settings, now
        self.rank = rank = facts.ranks[number]
        self.output_at = facts.output_at_rank(number)
        watched_from = max(facts.launched_at, facts.starting_until)
        self.delivered_at = max(self.output_at, rank.canary_ok_at, watched_from)
        self.all_requests = [r for r in facts.traffic.requests if not r.client_blocked]
        alone = len(facts.ranks) == 1
        self.requests = [r for r in self.all_requests if alone or r.dp_rank == number]
        self.streams = [r for r in self.requests if r.streamed and r.last_output is not None]
        # A stream with tools may be silent while the engine buffers a call. Any other may not.
        self.has_plain_stream = any(not stream.has_tools for stream in self.streams)
        self.heartbeat_is_fresh = not self.is_overdue(rank.heartbeat_at or NEVER)
        self.canary_usable = facts.canary_usable and rank.canary_status is None

    def age(self, since: float) -> float:
        return self.facts.age(since, self.now)

    def is_overdue(self, since: float) -> bool:
        return self.age(since) >= self.settings.suspect_time

    def processes_that_are(self, *statuses: ProcessStatus) -> list[str]:
        names = (name for name, status in self.facts.processes.items() if status in statuses)
        return list(filter(Group(self.facts, self.number, self.now).holds, names))

    @property
    def has_faulty_process(self) -> bool:
        return bool(self.processes_that_are(ProcessStatus.DEAD, ProcessStatus.STOPPED))

    @property
    def frozen_for(self) -> float:
        """How long the heartbeat was seen to stand still. A missing reading adds nothing."""
        beat = self.rank.heartbeat_at
        return 0.0 if beat is None else self.facts.age(beat, self.rank.read_at)

    @property
    def has_counters(self) -> bool:
        return self.rank.heartbeat_at is not None or self.rank.running is not None

    @property
    def is_blind(self) -> bool:
        """Whether neither a canary nor a counter can say that the rank works."""
        return not (self.canary_usable or self.has_counters)

    def stalled_before(self, at: float) -> bool:
        """Whether the present stall had been noticed by then, and the rank has not worked since."""
        noticed = self.rank.suspect_since
        if self.number in self.facts.earlier_failures:
            noticed = self.facts.launched_at - self.facts.earlier_failures[self.number].stalled_for
        return noticed is not None and noticed < at and self.rank.worked_at < at

    def has_worked_since(self, at: float, *, by_canary: bool = True) -> bool:
        """Whether the rank has worked since `at`. A client's pin to this rank is no evidence."""
        facts, rank = self.facts, self.rank
        is_alone, signs = len(facts.ranks) == 1, [NEVER]
        if is_alone or not by_canary:
            signs.append(facts.output_at)
        if by_canary and rank.answered_at > NEVER:
            signs.append(rank.canary_ok_at)
        if by_canary and is_alone and not self.canary_usable:
            signs.append(facts.health_passed_at)
        if rank.canary_due_since is None and rank.worked_at > at:
            # Computed tokens may get lost, so if traffic passes the relay they must have arrived.
            is_relayed = facts.output_at > NEVER or self.all_requests
            signs.append(facts.output_at if is_relayed else rank.worked_at)
        return max(signs) > at

    def waiting_since(self) -> float | None:
        """Since when a client's request has seen no progress here, or None if none is open."""
        facts, marks = self.facts, []
        if self.requests:
            marks.append(max(min(r.sent_at for r in self.requests), self.rank.worked_at))
        # A request of no known rank may be at any of them, unless one of them makes progress.
        if unpinned := [r.sent_at for r in self.all_requests if r.dp_rank is None]:
            worked_at = max(rank.worked_at for rank in facts.ranks.values())
            marks.append(max(min(unpinned), facts.output_at, worked_at))
        if (stalled := facts.router_stalled_for or 0) >= self.settings.poll_interval:
            marks.append(max(self.now - stalled, self.rank.worked_at))
        return min(marks, default=None)

    def output_is_stuck(self, due: float) -> bool:
        """Whether tokens are decoded, yet nothing arrives, not even a canary that left the queue.

        One move of the counter may be a late update. A silent stream alone shows nothing, since
        its client may have asked for its tokens in large pieces.
        """
        facts, rank, ranks = self.facts, self.rank, self.facts.ranks.values()
        decoding = len(rank.decode_times) == 3 and rank.decode_times[0] > due
        if not (decoding and self.is_overdue(facts.output_at)) or rank.canary_due_since is None:
            return False
        # An earlier finding holds even if its requests have since moved to the fallback. The
        # exception is a queue that has not advanced since then: the canary may be waiting in it.
        stands = rank.waiting and rank.admitted_at <= rank.output_stuck_at
        may_be_queued = stands and self.has_plain_stream
        if rank.output_stuck_at > max(self.delivered_at, facts.output_at) and not may_be_queued:
            return True
        if any(each.waiting is None or each.waiting or each.running is None for each in ranks):
            return False
        # The canary may be in a queue that the engine does not count, as when a weight update
        # waits for the running requests. It is not if others still get through.
        emptied_at = rank.canary_admitted_at or due
        gets_through = rank.admitted_at > emptied_at + self.settings.suspect_time
        silent = [r for r in self.all_requests if self.is_overdue(r.sent_at)]
        admitted = sum(gets_through or r.last_output is not None for r in silent)
        lost = admitted > sum(each.running or 0 for each in ranks)
        return lost or (any(map(_owes_tokens, silent)) and not may_hold_back_requests(facts))

    def due_since(self) -> float | None:
        """Since when an accepted request has made no progress, or None if no request waits."""
        rank, waiting_since = self.rank, self.waiting_since()
        marks = [rank.canary_due_since]
        # A long unstreamed answer or a long queue is silent too. So a client's wait counts only
        # beside an unanswered canary, or where none can be sent and something else has stopped.
        if rank.canary_due_since is not None and waiting_since is not None:
            marks.append(max(waiting_since, rank.canary_refused_at))
        if rank.canary_due_since is not None:
            marks.append(rank.stalled_since)
        if self.has_plain_stream and rank.canary_due_since is not None:
            marks.append(NEVER)
        elif self.has_plain_stream and not self.canary_usable:
            # The stream may be at any rank, and is rightly silent for as long as one decodes.
            decoded_at = (each.decode_at for each in self.facts.ranks.values())
            marks.append(max(self.facts.output_at, *decoded_at))
        if is_paused(self.facts):  # No canary is sent then.
            marks.append(waiting_since)
        if not self.canary_usable:
            marks += self._stopped_since(waiting_since)
        owed = [mark for mark in marks if mark is not None]
        return max(min(owed), self.delivered_at) if owed else None

    def _stopped_since(self, waiting_since: float | None) -> list[float]:
        """What shows a stall without the help of a canary."""
        rank, marks = self.rank, []
        if rank.waiting_since is not None and not rank.running:
            marks.append(max(rank.waiting_since, rank.worked_at))
        if self.frozen_for >= self.settings.suspect_time:
            stopped_at = max(rank.heartbeat_at or NEVER, rank.worked_at)
            if rank.running or self.has_faulty_process:
                marks.append(stopped_at)
            elif waiting_since is not None:
                marks.append(max(stopped_at, waiting_since))
        if self.facts.is_silent and waiting_since is not None:
            marks.append(max(self.facts.failing_since, waiting_since))
        if rank.canary_errs and self.has_faulty_process:
            marks.append(rank.canary_refused_since)
        return marks


def _owes_tokens(request: OpenRequest) -> bool:
    return request.streamed and request.last_output is not None and not request.has_tools
