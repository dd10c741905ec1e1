"""The facts that concern one data-parallel rank, at one moment."""

from ...common.traffic import OpenRequest
from ...engine.processes import ProcessStatus
from ..facts import NEVER, Facts
from ..settings import HealthSettings
from .group import Group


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
        """Whether tokens are decoded, and clients' requests that must have some get none.

        One move of the counter may be a late update. A request that the engine has queued or
        retracted is rightly silent, so more of them must be silent than its queues can hold.
        """
        ranks, decoded = self.facts.ranks.values(), self.rank.decode_times
        decoding = len(decoded) == 3 and decoded[0] > due
        if not (decoding and self.is_overdue(self.facts.output_at)):
            return False
        # The requests that showed it may have been moved since, which cures nothing.
        if self.rank.output_stuck_at > max(self.delivered_at, self.facts.output_at):
            return True
        if any(rank.waiting is None or rank.running is None for rank in ranks):
            return False
        waiting = sum(rank.waiting or 0 for rank in ranks)
        running = sum(rank.running or 0 for rank in ranks)
        silent = [r for r in self.all_requests if self.is_overdue(r.sent_at)]
        # A request that has not begun may be in a queue that the engine does not count, as when a
        # weight update waits for the running ones. It counts only if others still get through.
        emptied_at = self.rank.canary_admitted_at or due
        gets_through = self.rank.admitted_at > emptied_at + self.settings.suspect_time
        admitted = sum(gets_through or r.last_output is not None for r in silent)
        lost = not waiting and admitted > running
        return lost or sum(map(_owes_tokens, silent)) > waiting

    def due_since(self) -> float | None:
        """Since when a request that the engine has accepted is owed progress, or None."""
        rank, waiting_since = self.rank, self.waiting_since()
        marks = [rank.canary_due_since]
        # A long unstreamed answer or a long queue is silent too. So a client's wait counts only
        # beside an unanswered canary, or where none can be had and something else has stopped.
        if rank.canary_due_since is not None and waiting_since is not None:
            marks.append(max(waiting_since, rank.canary_refused_at))
        if rank.canary_due_since is not None:
            marks.append(rank.stalled_since)
        if self.has_plain_stream and (rank.canary_due_since is not None or not self.canary_usable):
            marks.append(NEVER)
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
