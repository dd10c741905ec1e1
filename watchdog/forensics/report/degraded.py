"""The parts of a report that describe an engine that serves, but fails or crawls."""

from typing import NamedTuple

from ...store.records import Incident
from .markdown import bullets, code, section, table


class _Wording(NamedTuple):
    title: str
    cause: str
    steps: tuple[str, ...]


_ERRORS = _Wording(
    "The engine fails many requests",
    "Requests end in server errors or aborted streams, while others are served. Suspect an "
    "exception that some requests raise, a lack of KV memory, or KV transfer on a pair.",
    (
        "Find the exception in the engine's log from the time it began, and add it to this report.",
        "If it began with a change of version or flags, go back.",
    ),
)
_SLOW = _Wording(
    "The engine is far slower than usual",
    "Tokens take far longer than on this engine's own record at like load. Suspect a GPU that is "
    "throttled or faulty, a slow link between GPUs, or other work on the host.",
    (
        "Look for throttling in `nvidia-smi -q -d PERFORMANCE`, and for `Xid` errors in `dmesg`.",
        "Look for other processes on the engine's GPUs and CPUs.",
    ),
)
WORKAROUND = "Move traffic to another replica, or restart the engine. The watchdog does neither."


def _wording(incident: Incident) -> _Wording:
    return _SLOW if incident.reason_code == "slow" else _ERRORS


def title(incident: Incident) -> str:
    return _wording(incident).title


def figures(incident: Incident) -> str:
    rows = [(code(name), code(value)) for name, value in incident.figures.items()]
    return section("Figures", table(("Figure", "Value"), rows) if rows else "")


def advice(incident: Incident) -> list[str]:
    wording = _wording(incident)
    return [
        section("Likely cause", wording.cause),
        section("What to try", bullets(wording.steps)),
        section("Workaround", WORKAROUND),
    ]
