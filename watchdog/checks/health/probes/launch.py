"""One launch of an engine: what the probes have found out about it, and their tasks."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from ....common.http import ConnectionFailure
from ....common.traffic import Traffic
from ....engine.client import Identity
from ....engine.deaths import Deaths
from ....engine.layout import ranks_among
from ....engine.logs import LogEvent
from ....engine.processes import ProcessStatus, ProcessTree
from ..assessment import Assessment, HealthReason, RankAssessment, State
from ..facts import NEVER, Facts, StalledRank
from ..memory import Memory, memory_of
from ..rules.engine import assess, is_under_maintenance
from ..rules.maintenance import lasting_maintenance, may_have_released
from ..rules.rank_view import RankView
from ..rules.router import can_serve
from ..rules.schedule import call_needs_canary, canary_is_safe
from ..rules.transfer import is_occupied
from .canary import Canaries
from .context import ProbeContext
from .gpu_watch import LOCAL
from .scheduler_stats import SchedulerStats
from .stacks import StackSampler
from .workers import SeenProcess

_TOGETHER = 0.02
"""Deaths on different hosts that are closer than this cannot be put in order."""


class Launch:
    """A new engine gets a new `Launch`, so a late answer from the old one changes nothing.

    `pid` is given when the watchdog started the engine. `found_running` says that the engine may
    have been up before the watchdog could see it, so its counters may show that it has served.
    """

    def __init__(
        self, context: ProbeContext, pid: int | None = None, *, found_running: bool = False
    ) -> None:
        self.context, self.pid, self.found_running = context, pid, found_running
        role = context.last_role or context.own.role
        now = context.now()
        self.facts = Facts(now, role, log_events=context.log.log_events, is_child=bool(pid))
        self.facts.calls_count_from = context.calls_count_from if found_running else now
        self.recalled: Memory | None = None
        """What the last watchdog process knew, until it is clear that this is the same engine."""
        self.assessment = assess(self.facts, context.settings(), now)
        self.identity: Identity | None = None
        self.tree = ProcessTree()
        self.searched = False
        """Whether its processes have been looked for, so that an empty `tree` means something."""
        self.versions: dict[str, str] = {}
        """Those of torch, the driver and the OS, as far as they can be read."""
        self.arguments_read = False
        self.polled_at = self.searched_at = self.gpus_read_at = self.faults_read_at = NEVER
        self.gpu_readings = 0
        self.stats = SchedulerStats(self.facts, context.now)
        self.sampler = StackSampler(context, self.facts)
        self.canaries = Canaries(context, self.facts, self._on_good_canary)
        self._deaths = Deaths(context.now)
        self._probed_since = now
        self._identity_unanswered = False
        self._recalled_at = NEVER
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self, probes: Iterable[Coroutine[None, None, None]]) -> None:
        """Run the probes until `end` is called."""
        async with asyncio.TaskGroup() as group:
            self._tasks = [group.create_task(probe) for probe in probes]

    def end(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.canaries.cancel_all()
        self._deaths.watch(())

    @property
    def served(self) -> bool:
        """Whether every rank has answered since the launch, or since `reprobe`."""
        facts = self.facts
        answered = [
            max(
                rank.canary_ok_at,
                rank.canary_refused_at if rank.canary_due_since is None else NEVER,
            )
            > self._probed_since
            for rank in facts.ranks.values()
        ]
        by_tokens = len(answered) == 1 and facts.output_at > self._probed_since
        return facts.has_served and (all(answered) or by_tokens or not facts.canary_usable)

    def reprobe(self) -> None:
        self._probed_since = self.context.now()
        self.canaries.cancel_all()

    def recall(self, memory: Memory, now: float) -> bool:
        """Go on from what the last watchdog process knew. False if that was of another engine."""
        facts, server = self.facts, memory.server
        with contextlib.suppress(OSError):
            if server and server.status() is ProcessStatus.DEAD:
                return False
        if not self.found_running:
            return False
        facts.failures, facts.step_limit = memory.failures_at(now), memory.step_limit
        stalls = facts.failures.items()
        facts.earlier_failures = {number: each for number, each in stalls if each.stalled_for}
        if memory.pause_logged_ago is not None:
            facts.log_events.setdefault(LogEvent.PAUSED, now - memory.pause_logged_ago)
        facts.has_served |= bool(server and memory.stalls)
        self.recalled, self._recalled_at = None if server else memory, now
        return True

    def check_memory(self) -> None:
        """Call it after each reading of the statistics."""
        same = self.recalled.is_same_engine(self.stats.loads) if self.recalled else None
        if same is False:
            self.forget_before(self._recalled_at)
        elif same and self.recalled:
            self.facts.has_served |= bool(self.recalled.stalls)
            self.recalled = None

    def forget_before(self, at: float) -> None:
        """Another engine has taken the place of the one that was there until this time."""
        facts = self.facts
        facts.calls_count_from = max(facts.calls_count_from, at)
        facts.failures, facts.earlier_failures, self.recalled = {}, {}, None

    def memory(self, traffic: Traffic, now: float) -> Memory:
        server = next(iter(self.tree.confirmed_processes), None)
        return memory_of(replace(self.facts, traffic=traffic), server, self.stats.loads, now)

    def holds_up_calls(self) -> bool:
        """Whether a canary is still to go before the maintenance calls that wait."""
        return self.identity is not None and any(
            call_needs_canary(view) and canary_is_safe(view, after_restart=False)
            for view in self.views()
        )

    def views(self) -> list[RankView]:
        settings, now = self.context.settings(), self.context.now()
        return [RankView(self.facts, number, settings, now) for number in self.facts.ranks]

    def rank_pids(self) -> dict[str, dict[str, int]]:
        """The process id of each rank, by host and by name."""
        hosts = {host: {s.name: s.pid for s in found} for host, found in self.sampler.hosts.items()}
        hosts[LOCAL] = {process.name: process.pid for process in self.tree.processes}
        return {host: {n: pids[n] for n in ranks_among(pids)} for host, pids in hosts.items()}

    def reassess(
        self,
        traffic: Traffic,
        peers: Mapping[str, Assessment],
        routers: Sequence[Assessment],
        now: float,
    ) -> None:
        facts, sampler = self.facts, self.sampler
        facts.traffic, facts.peers, layout = traffic, peers, self.context.layout
        facts.router_stalled_for = max((each.stalled_for for each in routers), default=None)
        facts.releases_memory, facts.on_cpu = layout.releases_memory, layout.on_cpu
        facts.step_limit = layout.step_limit or facts.step_limit
        facts.ranks_known = self.identity is not None or not facts.canary_usable
        facts.dp_ranks_tied = layout.ties_dp_ranks(sampler.names(self.tree))
        if any(map(is_occupied, peers.values())):
            facts.peer_occupied_at = now
        if any(peer.state is State.SUSPECT for peer in peers.values()):
            facts.peer_suspect_at = now
        if not can_serve(peers):
            facts.peers_out_at = now
        with contextlib.suppress(OSError):
            self._note_processes(now)
        if self.identity and not self.identity.model_path:
            facts.is_follower |= layout.node.rank > 0
        settings = self.context.settings()
        self._note_work(now)
        # An engine that has accepted a pause is past its start, and cannot show that by serving.
        in_maintenance = lasting_maintenance(facts) is not None
        in_maintenance |= self.found_running and may_have_released(facts)
        facts.has_served |= facts.output_at > facts.launched_at or (
            facts.ranks_known and in_maintenance
        )
        facts.starting_until = facts.starting_until if facts.has_served else now
        self.assessment = assess(facts, settings, now)
        if not is_under_maintenance(facts, self.assessment):
            facts.clients_kept = None
        elif any(not request.client_blocked for request in traffic.requests):
            facts.clients_kept = (facts.clients_kept or (now,))[0], now
        for rank in self.assessment.ranks:
            known = facts.ranks[rank.dp_rank]
            if rank.state is State.BUSY:
                known.busy_at = now
                facts.earlier_failures.pop(rank.dp_rank, None)
                self._note_explained(rank, now)
            if rank.state in (State.SUSPECT, State.WEDGED):
                view = RankView(facts, rank.dp_rank, settings, now)
                known.stalled_since = due = view.due_since()
                known.suspect_since = known.suspect_since or now
                if due is not None and view.output_is_stuck(due) and not known.waiting:
                    known.output_stuck_at = now
                if rank.stalled_for:
                    failure = StalledRank(now, rank.reason, rank.stalled_for, rank.still_for)
                    facts.failures[rank.dp_rank] = failure
            else:
                known.stalled_since = known.suspect_since = None

    def _note_processes(self, now: float) -> None:
        facts, workers = self.facts, self.context.workers
        facts.hosts = workers.hosts(now)
        if not facts.has_served and any(host.blocks for host in facts.hosts):
            facts.blocked_at = now
        seen = workers.processes()
        is_stopped = any(each.status is ProcessStatus.STOPPED for each in seen.values())
        facts.stopped_since = (facts.stopped_since or now) if is_stopped else None
        self._deaths.watch(self.tree.processes if facts.hosts else ())
        for process in self.tree.processes:
            status = process.status()
            ended_at = self._deaths.time_of(process, status) if facts.hosts else None
            seen[process.name] = SeenProcess(workers.own_host, process.pid, status, ended_at)
        facts.processes = {name: each.status for name, each in seen.items()}
        facts.host_of = {name: each.host for name, each in seen.items() if facts.hosts}
        dead = {n: e.ended_at or now for n, e in seen.items() if e.status is ProcessStatus.DEAD}
        first = min(dead.values(), default=now)
        # A worker may report a death only after the ranks here have followed it.
        if bool(dead) != bool(facts.died_first) or first < facts.died_at - _TOGETHER:
            facts.died_first = tuple(name for name in dead if dead[name] <= first + _TOGETHER)
            facts.died_at = first

    def _note_explained(self, rank: RankAssessment, now: float) -> None:
        """Reset a busy rank's stall time. It stays among the failures until it is seen to work."""
        failures = self.facts.failures
        if self.assessment.keeps_clients_waiting:
            failures[rank.dp_rank] = StalledRank(now, rank.reason, 0.0, 0.0)
        elif known := failures.get(rank.dp_rank):
            failures[rank.dp_rank] = known._replace(stalled_for=0.0, still_for=0.0)

    def _note_work(self, now: float) -> None:
        """Work ends a rank's failure, and shows that any earlier pause or update is over."""
        facts, settings = self.facts, self.context.settings()
        # The last rise of a decode counter may be a late update, so the one before it is used.
        # `suspect_time` is subtracted because tokens in flight still arrive after a pause.
        decoded = (rank.decode_times[-2:-1] for rank in facts.ranks.values())
        served_at = max(facts.output_at, facts.answered_at, *chain(*decoded))
        facts.calls_count_from = max(
            facts.calls_count_from, served_at - settings.suspect_time, facts.traffic.served_sent_at
        )
        self.context.calls_count_from = facts.calls_count_from
        for number, failure in list(facts.failures.items()):
            if number in facts.ranks:
                # A canary skips the KV transfer.
                by_canary = failure.reason is not HealthReason.TRANSFER_STALLED
                view = RankView(facts, number, settings, now)
                is_over = view.has_worked_since(failure.at, by_canary=by_canary)
            else:
                is_over = bool(self.stats.loads)  # The engine no longer has such a rank.
            if is_over:
                del facts.failures[number]
                facts.earlier_failures.pop(number, None)

    def send_canaries(self) -> None:
        facts = self.facts
        # No canary can be sent before the engine is identified. If it has served and now does not
        # answer, count the unanswered /model_info call as an open canary.
        unanswered = self.identity is None and facts.has_served and facts.is_silent
        if unanswered != self._identity_unanswered:
            self._identity_unanswered = unanswered
            for rank in facts.ranks.values():
                rank.canary_due_since = self.context.now() if unanswered else None
        if self.identity is None:
            return
        facts.canary_usable = self.context.settings().canary and self.identity.generates
        if facts.canary_usable and facts.connection_failure is not ConnectionFailure.REFUSED:
            after_restart = self._probed_since > facts.launched_at and not self.served
            for view in self.views():
                if canary_is_safe(view, after_restart=after_restart):
                    self.canaries.send_if_due(view, self.identity, self.assessment.state)

    def _on_good_canary(self) -> None:
        self.facts.has_served = True
        if self.assessment.state is not State.HEALTHY:
            self.context.wake.set()


class EngineReplaced(Exception):
    """Raised by a probe that finds another engine in the place of the one that it was watching."""

    def __init__(self, successor: Launch) -> None:
        self.successor = successor
