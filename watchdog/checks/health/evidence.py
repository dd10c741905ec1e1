"""The evidence behind an assessment, as JSON values, and notes on what cannot be seen."""

import math
from typing import Any

import msgspec

from ...common.http import ConnectionFailure
from ...engine.layout import ranks_among
from ...engine.roles import Role
from ...engine.stacks import GRANT
from .assessment import State
from .probes.launch import Launch
from .rules.group import name_ranks


def evidence_of(launch: Launch, now: float) -> dict[str, Any]:
    def age(at: float | None) -> float | None:
        return round(now - at, 1) if at is not None and math.isfinite(at) else None

    facts, sampler, log = launch.facts, launch.sampler, launch.context.log
    pids = {name: each.pid for name, each in launch.context.workers.processes().items()}
    pids |= {process.name: process.pid for process in launch.tree.processes}
    return {
        "open_requests": len(facts.traffic.requests),
        "seconds_since_token": age(facts.traffic.last_output),
        "cancels_last_minute": sum(at > now - 60 for at in facts.traffic.cancels),
        "ranks": [
            {
                "dp_rank": number,
                "heartbeat_age": age(rank.heartbeat_at),
                "prefill_age": age(rank.prefill_at),
                "decode_age": age(rank.decode_at),
                "canary_waiting": age(rank.canary_due_since),
                "good_canary_age": age(rank.canary_ok_at),
                "running": rank.running,
                "waiting": rank.waiting,
                "transferring": rank.transferring or None,
            }
            for number, rank in sorted(facts.ranks.items())
        ],
        "processes": [
            {"name": name, "pid": pids.get(name), "status": status.value}
            | ({"host": facts.host_of[name]} if name in facts.host_of else {})
            for name, status in facts.processes.items()
        ],
        "stacks": sampler.groups(),
        "unseen_ranks": _unseen(launch),
        "gpus": launch.context.gpus.described(launch.rank_pids()),
        "gpu_faults": msgspec.to_builtins(list(facts.gpu_faults)),
        "versions": launch.versions,
        "log_signs": {event.value: age(at) for event, at in log.log_events.items()},
        "log": list(log.lines),
    }


def _unseen(launch: Launch) -> str:
    if not (count := launch.sampler.unseen(launch.tree)):
        return ""
    here = name_ranks(ranks_among(launch.sampler.names(launch.tree)))
    return f"{count} of {launch.context.layout.ranks}" + (f": all but {here}" if here else "")


def _probe_problem(launch: Launch) -> str | None:
    facts = launch.facts
    if facts.key_refused:
        return "The engine refuses the watchdog's probes: set api_key to the engine's key."
    if facts.connection_failure is ConnectionFailure.DROPPED and not facts.has_served:
        return (
            "Its port answers with errors, or drops every connection: a proxy waits for it, or it "
            "runs in gRPC mode, which is not supported."
        )
    for rank in facts.ranks.values() if facts.has_served else ():
        if rank.canary_status is not None:
            answer = f"HTTP {rank.canary_status}" if rank.canary_status else "no reply"
            return (
                f"Canaries get {answer}, so few hangs can be seen: check canary_model, role, and "
                "any gateway before the engine."
            )
    return None


def notes_on(launch: Launch) -> tuple[str, ...]:
    facts, context = launch.facts, launch.context
    notes = [problem for problem in (_probe_problem(launch), context.log.problem) if problem]
    notes += facts.missing_workers if facts.has_served else []
    if (
        facts.is_follower
        or not launch.searched
        or not facts.has_served
        or facts.role is Role.ROUTER
        or launch.assessment.state is State.DOWN
    ):
        return tuple(notes)
    no_counters = all(r.heartbeat_at is None and r.running is None for r in facts.ranks.values())
    if no_counters and not facts.key_refused:
        notes.append(
            "The engine offers no counters, so a full queue can look like a hang: start it with "
            "--enable-metrics."
        )
    if context.stacks_forbidden:
        notes.append(GRANT)
    elif not launch.tree.confirmed:
        notes.append(
            "The engine's processes cannot be seen, so no wedge can be proven: run the watchdog "
            "on its host, in its PID namespace, as its user or with CAP_SYS_PTRACE."
        )
    elif unseen := _unseen(launch):
        notes.append(f"Some ranks cannot be seen ({unseen}): their hosts need workers.")
    if launch.tree.ranks and context.gpus.is_blind and not context.layout.on_cpu:
        notes.append(
            "The GPUs cannot be read, so a hang on a GPU looks like a long step, and is restarted "
            "late: give the watchdog nvidia-smi or amd-smi."
        )
    return tuple(notes)
