"""Prints the status of one watchdog, or of a fleet with the trouble first."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ..common.durations import describe_duration
from .output import say, word

_MAX_MEMBERS = 20
_NO_READS = "no probe has been read yet."


@dataclass(frozen=True, slots=True)
class StatusReply:
    """One watchdog's status, or the problem in asking for it."""

    admin: str
    status: dict[str, Any] | None = None
    problem: str | None = None


class Urgency(IntEnum):
    OUT = 0
    UNREACHABLE = 1
    TROUBLED = 2
    OK = 3


def serves(status: dict[str, Any]) -> bool:
    if worker := status.get("worker"):
        return bool(worker["ready"])
    return all(engine["ready"] or engine["covered"] for engine in status["engines"])


def is_usable(status: dict[str, Any]) -> bool:
    """Whether it serves, and is not known to give wrong answers."""
    return serves(status) and not any(map(_corruption, status["engines"]))


def _corruption(engine: dict[str, Any]) -> str | None:
    return engine["integrity"]["corruption"] if engine["integrity"] else None


def urgency(answer: StatusReply) -> Urgency:
    status = answer.status
    if status is None:
        return Urgency.UNREACHABLE
    if not serves(status):
        return Urgency.OUT
    is_troubled = (
        status["open_incidents"]
        or status["store"]["problem"]
        or any(receiver["problem"] for receiver in status["receivers"])
        or not all(map(_is_well, status["engines"]))
    )
    return Urgency.TROUBLED if is_troubled else Urgency.OK


def _is_well(engine: dict[str, Any]) -> bool:
    has_fault = engine["degradation"] or engine["quality"]["spiking"] or _corruption(engine)
    members = engine.get("members", ())
    is_short = any(each["state"] in ("wedged", "down") or each["incidents"] for each in members)
    return bool(engine["ready"]) and engine["state"] != "suspect" and not (has_fault or is_short)


def show_fleet(fleet: Sequence[StatusReply]) -> None:
    """A watchdog without trouble gets one line for each engine."""
    levels = [urgency(answer) for answer in fleet]
    counts = (f"{levels.count(level)} {level.name.lower()}" for level in Urgency if level in levels)
    say(f"Watchdogs: {', '.join(counts)}.")
    for answer, level in zip(fleet, levels, strict=True):
        say()
        say(f"{answer.admin}: ", word(level.name.lower()), f". {answer.problem or ''}".rstrip())
        if answer.status and level is Urgency.OK and not answer.status.get("worker"):
            for engine in answer.status["engines"]:
                _show_state(engine)
        elif answer.status:
            engines = sorted(answer.status["engines"], key=lambda e: (e["ready"], _is_well(e)))
            url = answer.admin if "://" in answer.admin else f"http://{answer.admin}"
            show_status(answer.status | {"engines": engines}, f"{url}/")


def show_status(status: dict[str, Any], lister: str = "`sglang-watchdog incidents`") -> None:
    """`lister` is where the incidents can be seen. The command reads only this host's."""
    if worker := status.get("worker"):
        say(f"Worker: {worker['summary']}")
    for engine in sorted(status["engines"], key=lambda engine: not _corruption(engine)):
        _show_engine(engine)
    for receiver in status["receivers"]:
        if receiver["problem"]:
            say(f"Paging {receiver['name']} fails: {receiver['problem']}.")
    if problem := status["store"]["problem"]:
        say(f"The store cannot be written: {problem}.")
    if count := status["open_incidents"]:
        say(f"Open incidents: {count}. {lister} lists them.")


def _show_state(engine: dict[str, Any]) -> None:
    say(f"{engine['name']}: ", word(engine["state"]), f". {engine['reason']}")


def _show_engine(engine: dict[str, Any]) -> None:
    relay, quality, recovery = engine["relay"], engine["quality"], engine["recovery"]
    if corruption := _corruption(engine):
        say(
            f"{engine['name']}: ",
            word("corrupt"),
            f". Clients may be getting wrong answers. {corruption}",
        )
    if engine["state"] != "healthy" or not corruption:
        _show_state(engine)
    if degradation := engine["degradation"]:
        say(f"  Degraded: {degradation['summary']}")
    _show_fleet_of(engine)
    for rank in engine["ranks"] if len(engine["ranks"]) > 1 else ():
        say(f"  DP rank {rank['dp_rank']}: ", word(rank["state"]), f". {rank['reason']}")
    window = describe_duration(quality["window"])
    say(
        f"  Traffic: {relay['in_flight']} open, {relay['held']} held; {quality['bad']} bad of "
        f"{quality['responses']} in {window}, in {relay['mode']} mode."
    )
    if fallback := relay["fallback"]:
        usable = f"It is usable, and has {fallback['in_flight']} of this engine's requests."
        say(f"  Fallback: {fallback['url']}. {fallback['problem'] or usable}")
    if (integrity := engine["integrity"]) and not corruption:
        say(f"  Integrity: {_integrity(integrity)}")
    for remedy in recovery["remedies"]:
        say(f"  Remedy: {remedy['summary']}")
    # A remedy that holds has just been shown.
    code = recovery["decision_code"]
    is_silent = code == "remedy_holds" or (corruption and code == "nothing_wrong")
    decision = "" if is_silent else f" {recovery['decision']}"
    restarter = recovery["restarter"]
    how = f"by {restarter.replace('_', ' ')}" if restarter else "none configured"
    say(f"  Restart: {how}; {recovery['restarts_in_window']} lately.{decision}")
    if recovery["paused"]:
        say(
            f"  Recovery is paused for another {describe_duration(recovery['paused_for'])}. "
            f"{recovery['pause_reason']}"
        )
    if engine["covered"]:
        say("  Another engine behind its router serves meanwhile.")
    if recovery["drained"]:
        say("  It is drained; `sglang-watchdog drain --undo` ends that.")
    for note in engine["notes"]:
        say(f"  Note: {note}")


def _show_fleet_of(engine: dict[str, Any]) -> None:
    """A router's engines are counted, and those in trouble are listed."""
    members = engine.get("members", [])
    if counts := Counter(f"{e['state'] or 'unwatched'} {e['role']}" for e in members):
        say(f"  Engines: {', '.join(f'{count} {kind}' for kind, count in counts.items())}.")
    troubled = [e for e in members if e["state"] and (e["state"] != "healthy" or e["incidents"])]
    for each in troubled[:_MAX_MEMBERS]:
        incidents = f" Open there: {', '.join(each['incidents'])}." if each["incidents"] else ""
        say(f"    {each['name']}: ", word(each["state"]), f". {each['reason']}{incidents}")
    if routers := engine.get("routers"):
        say(f"  Behind: {', '.join(routers)}.")


def _integrity(found: dict[str, Any]) -> str:
    parts = [f"not probed. {found['unavailable']}"] if found["unavailable"] else []
    if warning := found.get("warning"):
        parts.append(f"not checked. {warning}")
    if found["cached"] + found["uncached"] + found["inconclusive"]:
        parts.append(_reads(found))
    if (why := found.get("audits_unavailable")) and not found["unavailable"]:
        return " ".join([*(parts or [_NO_READS]), f"Real turns are not audited. {why}"])
    return " ".join(parts or [_NO_READS])


def _reads(found: dict[str, Any]) -> str:
    audits = f"; audits of real turns made {found['audits']} of them" if found.get("audits") else ""
    inconclusive = f"; {found['inconclusive']} proved nothing" if found["inconclusive"] else ""
    return (
        f"{found['cached_wrong']} wrong of {found['cached']} cached reads and "
        f"{found['uncached_wrong']} of {found['uncached']} uncached in "
        f"{describe_duration(found['window'])}{audits}{inconclusive}."
    )
