"""The parts of a report that describe an engine that serves, but fails or crawls."""

from ...store.records import Incident
from .advice import ReportAdvice
from .markdown import code, section, table

_WORKAROUND = "Move traffic to another replica, or restart the engine. The watchdog does neither."
_ERRORS = ReportAdvice(
    "The engine fails many requests",
    "Requests end in server errors or aborted streams, while others are served. Suspect an "
    "exception that some requests raise, a lack of KV memory, or KV transfer on a pair.",
    (
        "Find the exception in the engine's log from the time it began, and add it to this report.",
        "If it began with a change of version or flags, go back.",
    ),
    _WORKAROUND,
)
_LOST = ReportAdvice(
    "The engine loses requests",
    "Requests stayed open and silent, while the schedulers no longer counted them and served later "
    "ones. Suspect an abort or an output that never reached the HTTP server.",
    (
        "Look in the engine's log for a full queue or for aborts, and add them to this report.",
        "If `--tokenizer-worker-num` is above 1, try 1.",
    ),
    _WORKAROUND,
)
_SLOW = ReportAdvice(
    "The engine is far slower than usual",
    "Tokens take far longer than on this engine's own record at like load. Suspect a GPU that is "
    "throttled or faulty, a slow link between GPUs, or other work on the host. With speculative "
    "decoding, fewer draft tokens may be accepted.",
    (
        "Look for throttling in `nvidia-smi -q -d PERFORMANCE`, and for `Xid` errors in `dmesg`.",
        "Look for other processes on the engine's GPUs and CPUs.",
        "With speculative decoding, compare `accept len` in the engine's log with earlier lines.",
    ),
    _WORKAROUND,
)
_REPLICA_GONE = ReportAdvice(
    "A replica has vanished",
    "The router lists an engine whose port does not answer. Its watchdog is gone with it, so "
    "suspect the host, the pod or the network.",
    ("Look at that host or pod, and add its last log lines to this report.",),
    "Bring it back, or delete it from the router's `/workers`.",
)


def findings(incident: Incident) -> list[str]:
    rows = [(code(name), code(value)) for name, value in incident.figures.items()]
    return [section("Figures", table(("Figure", "Value"), rows))]


def advice(incident: Incident) -> ReportAdvice:
    known = {"slow": _SLOW, "lost": _LOST, "replica_gone": _REPLICA_GONE}
    return known.get(incident.reason_code, _ERRORS)
