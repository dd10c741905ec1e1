"""The phases of an outage, which runs from the last token to the next. No I/O and no clock."""

from collections.abc import Mapping
from enum import StrEnum

from ..common.traffic import Traffic

_IDLE_GAP = 5.0
"""An engine whose last token came longer than this before its stall was idle in between."""
_RELEASE_TIME = 1.0
"""Requests that were held have reached the engine this long after it serves."""


class Phase(StrEnum):
    DETECTING = "detecting"
    WAITING = "waiting"
    PREPARING = "preparing"
    STOPPING = "stopping"
    LOADING = "loading"
    RESUMING = "resuming"


_WORDS = {
    Phase.DETECTING: "to find the fault",
    Phase.WAITING: "waiting",
    Phase.PREPARING: "to save evidence and drain",
    Phase.STOPPING: "to stop the old engine",
    Phase.LOADING: "to load",
    Phase.RESUMING: "until the next token",
}


def beginning(traffic: Traffic, stalled_for: float, now: float) -> float:
    """When an outage began that is found now: at the last token, unless the engine was idle.

    For an idle engine, or one whose other ranks still deliver, it began when progress fell due.
    """
    due, token = now - stalled_for, traffic.last_output
    streams = [r.sent_at for r in traffic.requests if r.streamed and not r.client_blocked]
    if streams:
        # The stall leaves out time in which the engine seemed busy, but a client has waited.
        due = min(due, max(min(streams), token or min(streams)))
    return token if token is not None and due - _IDLE_GAP <= token <= due else due


def ending(traffic: Traffic, served_at: float, now: float) -> float | None:
    """When the outage ended for an engine that serves again, or None if a token is still due.

    If no stream waits for one, the next token was that of the probe which found it serving.
    """
    if traffic.last_output is not None and traffic.last_output > served_at:
        return traffic.last_output
    waiting = any(r.streamed and not r.client_blocked for r in traffic.requests)
    return None if waiting or now < served_at + _RELEASE_TIME else served_at


def describe(seconds: Mapping[Phase, float]) -> str:
    """One sentence with the whole and its phases. Those that round to nothing are left out."""
    shown = {phase: round(length, 1) for phase, length in seconds.items()}
    parts = ", ".join(f"{length:.1f}s {_WORDS[phase]}" for phase, length in shown.items() if length)
    return f"The outage lasted {sum(shown.values()):.1f}s{': ' if parts else ''}{parts}."
