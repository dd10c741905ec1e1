"""The parts of a report that describe an engine that stopped serving."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...engine import stacks
from ...store.records import Epoch, Evidence, Incident, IncidentKind
from ..doctor.flag_checks import hang_risks
from ..phrases import shortened
from .advice import ReportAdvice
from .flags import flag_advice
from .markdown import bullets, code, fence, plain, section, table

MAX_STACKS = 8
MAX_FRAMES = 25
MAX_LOG_LINES = 60
MAX_LINE = 300
MAX_FAULTS = 32
MAX_FAULTS_IN_CAUSE = 3

_WORKAROUND = (
    "Restart the engine by killing all its processes: a wedged server may never act on SIGTERM. "
    "The watchdog does that by itself once its `restart` settings are filled in."
)

_CAUSES = {
    "ranks_out_of_step": "The ranks took different branches and wait in different collectives, so "
    "none can go on. Look for a decision that each rank makes alone, such as an abort or a "
    "time-out.",
    "process_dead": "An engine process died and the rest wait for it. Look in the kernel's log for "
    "the OOM killer or a GPU error (Xid).",
    "process_stopped": "An engine process was stopped from outside, by a signal or a debugger.",
    "scheduler_stalled": "The scheduler's loop is blocked. If every rank waits at one site, a GPU "
    "kernel or a collective never returned.",
    "output_stuck": "The scheduler works, but its output does not arrive: suspect the detokenizer.",
    "front_end_stuck": "The HTTP process does not answer: suspect its event loop or the tokenizer.",
    "queue_stalled": "The scheduler runs but admits nothing: a request that can never fit may "
    "block the queue.",
    "slots_held": "Requests whose clients have gone still hold the running slots.",
    "decode_stalled": "Prefill goes on, but no token is decoded.",
    "transfer_stalled": "KV transfer between prefill and decode has stalled. Either side may be at "
    "fault.",
    "peer_stuck": "This engine waits for its prefill or decode peer, which is stuck.",
    "startup_timeout": "The engine never served after its launch. A restart may only repeat that.",
    "startup_stalled": "No rank worked during start-up or warm-up. They may wait for a rank or a "
    "node that never joined, or for a lock that an earlier launch left behind.",
    "proxy_answers": "Something in front of the engine answers for it with 502, 503 or 504, or "
    "drops its connections. The engine may be down or still loading, or the proxy cannot reach it.",
    "process_gone": "The server exited. Its last log lines, or the kernel's, should say why.",
}
_TITLES = {
    IncidentKind.WEDGE: "The engine hangs",
    IncidentKind.DOWN: "The engine went down",
    IncidentKind.PAUSED: "Clients wait for a paused engine",
}


def title(incident: Incident, evidence: Sequence[Evidence]) -> str:
    """Identifiers stay as they are, since people search for them."""
    what = _TITLES.get(incident.kind, "Restarts do not bring the engine back")
    if incident.kind is IncidentKind.WEDGE and (groups := _latest(evidence, "stacks")):
        what += f" in {groups[0]['site'].partition(' ')[0]}"
    return f"{what} ({incident.reason_code})"


def _latest(evidence: Sequence[Evidence], key: str) -> Any:
    """The newest non-empty value of `key`. Stacks may be sampled only just before the restart."""
    values = (item.details.get("evidence", {}).get(key) for item in reversed(evidence))
    return next(filter(None, values), None)


def findings(evidence: Sequence[Evidence]) -> list[str]:
    if not evidence:
        return [section("Evidence", "None was saved with this incident.")]
    lines = next((item.log for item in reversed(evidence) if item.log), [])
    log = [shortened(line, MAX_LINE) for line in lines[-MAX_LOG_LINES:]]
    return [
        section("Stacks by rank", *_stacks(evidence)),
        section("Progress by DP rank", _records(_latest(evidence, "ranks"))),
        section("Processes", _records(_latest(evidence, "processes"))),
        section("GPUs", _records(_latest(evidence, "gpus"))),
        section("Environment", _environment(evidence)),
        section("GPU faults", bullets(_gpu_faults(evidence)[:MAX_FAULTS])),
        section("Cancellations before it", _cancellations(evidence[0].details)),
        section("Last log lines", fence("\n".join(log)) if log else "None were kept."),
    ]


def _stacks(evidence: Sequence[Evidence]) -> list[str]:
    groups = _latest(evidence, "stacks")
    if not groups:
        notes = map(plain, evidence[-1].details.get("notes", ()))
        return [" ".join(["No stack could be sampled.", *notes])]
    blocks = ["Ranks with the same stack are shown once. The innermost frame comes first."]
    for group in groups[:MAX_STACKS]:
        heading = f"**{plain(', '.join(group['ranks']))}** in {code(group['site'])}"
        if hosts := group.get("hosts"):
            heading += f" on {plain(', '.join(hosts))}"
        activity = group.get("activity")
        blocks.append(f"{heading}, {plain(activity)}" if activity else heading)
        blocks.append(fence("\n".join(_frames(group["frames"]))))
    if len(groups) > MAX_STACKS:
        blocks.append(f"{len(groups) - MAX_STACKS} more stacks are left out.")
    if unseen := _latest(evidence, "unseen_ranks"):
        blocks.append(f"Ranks that could not be sampled: {code(unseen)}.")
    return blocks


def _frames(frames: Sequence[str]) -> list[str]:
    lines = [shortened(frame, MAX_LINE) for frame in frames[:MAX_FRAMES]]
    if (more := len(frames) - MAX_FRAMES) > 0:
        count = f"{more} or more" if len(frames) >= stacks.MAX_FRAMES else str(more)
        lines.append(f"… cut here; outer frames left out: {count}")
    return lines


def _environment(evidence: Sequence[Evidence]) -> str:
    if not (versions := _latest(evidence, "versions")):
        return "The versions of torch, the driver and the OS could not be read."
    shown = {"torch": "unknown"} | versions
    return table(("Part", "Version"), [(plain(part), code(shown[part])) for part in shown])


def _gpu_faults(evidence: Sequence[Evidence]) -> list[str]:
    """Each fault once, as it was first saved. A restart can clear a fault, or cause another."""
    phrases: dict[str, str] = {}
    for item in evidence:
        for fault in item.details.get("evidence", {}).get("gpu_faults") or ():
            phrase = plain(fault["text"])
            if fault.get("age"):
                phrase += f", {_before_or_after(fault['age'] - (item.at - evidence[0].at))}"
            phrases.setdefault(fault["text"], phrase)
    return list(phrases.values())


def _before_or_after(lead: float) -> str:
    span = f"{abs(lead):.0f} s" if abs(lead) < 120 else f"{abs(lead) / 60:.0f} min"
    return f"logged {span} {'before' if lead >= 0 else 'after'} the outage was found"


def _records(records: Sequence[Mapping[str, Any]] | None) -> str:
    if not records:
        return ""
    columns = [key for key in records[0] if any(row.get(key) is not None for row in records)]
    rows = [[_cell(row.get(key)) for key in columns] for row in records]
    return table([plain(key.replace("_", " ")) for key in columns], rows)


def _cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:,.1f}" if isinstance(value, float) else plain(str(value))


def _cancellations(details: Mapping[str, Any]) -> str:
    seen = details.get("evidence", {})
    if (cancelled := seen.get("cancels_last_minute")) is None:
        return ""
    return (
        f"Clients cancelled {cancelled or 'no'} request{'' if cancelled == 1 else 's'} in the "
        f"minute before it was found, and {seen.get('open_requests', 0)} were open."
    )


def likely_cause(incident: Incident, evidence: Sequence[Evidence]) -> str:
    last = evidence[-1].details if evidence else {}
    reason = last.get("reason_code") if last.get("proven") else incident.reason_code
    cause = _CAUSES.get(str(reason), "The evidence does not single one out.")
    if faults := _gpu_faults(evidence)[:MAX_FAULTS_IN_CAUSE]:
        cause += f" A GPU fault may be behind it: {'; '.join(faults)}."
    trigger = next(filter(None, (item.details.get("trigger") for item in evidence)), None)
    return f"{cause} Likely trigger: {plain(trigger)}." if trigger else cause


def advice(incident: Incident, evidence: Sequence[Evidence], epoch: Epoch | None) -> ReportAdvice:
    steps = ["Read the engine's log from its last start, and the kernel's."]
    if incident.kind is IncidentKind.WEDGE:
        steps = [
            "On an engine without traffic, `sglang-watchdog replay --upstream URL --mass-cancel` "
            "shows whether many cancellations at once bring it back.",
            *flag_advice(epoch, hang_risks),
        ]
    cause = likely_cause(incident, evidence)
    return ReportAdvice(title(incident, evidence), cause, steps, _WORKAROUND)
