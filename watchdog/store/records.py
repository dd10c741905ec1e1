"""What the store keeps. Every time is in seconds since 1970, UTC.

These shapes are on disk, so a field is never renamed or removed, and a new one has a default.
Verdicts, causes and reasons are plain strings, so old records stay readable when an enum changes.
`msgspec.to_builtins` turns any of them into JSON values.
"""

import secrets
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct

CLEAN = "clean"
BEHIND_KEY = "watchdog.behind"
"""`Epoch.behind` is stored under this name among the arguments, so it needs no newer schema."""

Figures = dict[str, str | int | float | bool]


class IncidentKind(StrEnum):
    WEDGE = "wedge"
    DOWN = "down"
    LEAK_SPIKE = "leak_spike"
    GAVE_UP = "gave_up"
    CORRUPTION = "corruption"
    DEGRADED = "degraded"
    PAUSED = "paused"

    @property
    def is_outage(self) -> bool:
        """In the other kinds the engine serves, and what it serves is bad."""
        return self not in (IncidentKind.LEAK_SPIKE, IncidentKind.CORRUPTION, IncidentKind.DEGRADED)


class Severity(StrEnum):
    """In rising order. They are also PagerDuty's names."""

    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    CRITICAL = "critical"


class Event(Struct, frozen=True):
    """One line of an incident's timeline."""

    at: float
    kind: str
    """`opened`, `state`, `diagnosis`, `recovery`, `evidence`, `page`, `resumed` or `resolved`."""
    text: str


class Incident(Struct, kw_only=True):
    """An incident never holds a prompt or model output."""

    id: str
    kind: IncidentKind
    engine: str
    severity: Severity
    summary: str
    """What happened to which engine, followed by `reason`, and for a spike by what is known."""
    reason: str
    reason_code: str
    """The health monitor's code, a spike's most frequent cause, or a corruption's fault."""
    action: str
    """The latest action that was taken, or is about to be."""
    figures: Figures = {}
    began_at: float
    """When the problem began, which is earlier than when it was confirmed."""
    opened_at: float
    resolved_at: float | None = None
    resolution: str | None = None
    receivers: list[str] | None = None
    """The receivers of its page, which also get its resolve. None until it is paged."""
    timeline: list[Event] = []
    diagnosis: str = ""
    """What a spike's bad responses share, in figures."""
    suspect: str = ""
    """The likely cause that the diagnosis points to, if any."""
    remedies: list[Event] = []
    """The steps that make up the action of a spike or a corruption. The kinds are recovery's."""
    joined: str | None = None
    """The id of the earlier incident of the same fault, whose page it shares."""
    updates: int = 0
    """How many updates of its page were sent."""
    update_due: bool = False
    """It has changed since its page was last sent."""

    @property
    def fault_id(self) -> str:
        """An id that is the same for all the incidents that share a page."""
        return self.joined or self.id


class Evidence(Struct, frozen=True, kw_only=True):
    """The engine as the health monitor saw it at one moment of an incident."""

    at: float
    details: dict[str, Any]
    """The monitor's own JSON: ranks, stacks, counters, cancellations."""
    log: list[str] = []
    """The engine's last log lines. Empty after `purge`, and when no text is kept."""


class ResponseRow(NamedTuple):
    """The row that every inspected response gets. None means that the figure was not known."""

    at: float
    engine: str
    api: str
    verdict: str
    cause: str | None
    concurrency: int
    rounds: int | None
    tools: int
    temperature: float | None
    prompt_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int | None
    dp_rank: int | None
    conversation: int | None = None
    """A hash that the turns of one conversation share."""
    epoch: int = 0
    """The id of the engine's epoch at that time. The store fills it in."""
    client: int | None = None
    """A keyed hash of the client's name."""
    response_id: str | None = None
    request_id: str | None = None
    trace_id: str | None = None
    """These three are kept only if they have the form of an id."""
    audit: str | None = None
    """The outcome of its audit, if it had one."""


class StoredFinding(Struct, frozen=True, kw_only=True):
    verdict: str
    cause: str
    choice: int = 0
    field: str
    """`content`, `reasoning` or `arguments`."""
    call: int | None = None
    """For `arguments`, the index of the call."""
    offset: int
    """In characters from the start of that field."""
    excerpt: str
    mark: int = 0
    """Where in the excerpt the fault begins."""
    detail: str = ""
    advice: str


class StoredCall(Struct, frozen=True):
    name: str
    arguments: str


class StoredOutput(Struct, frozen=True, kw_only=True):
    """One choice, as the engine produced it."""

    choice: int = 0
    content: str = ""
    reasoning: str = ""
    calls: list[StoredCall] = []
    finish_reason: str | None = None
    truncated: bool = False
    """Only a part of the text was kept."""


class CaptureSummary(Struct, frozen=True, kw_only=True):
    id: str
    at: float
    engine: str
    verdict: str
    cause: str
    size: int
    """Bytes in its file."""


class References(Struct, frozen=True, kw_only=True):
    """The ids by which a complaint may name a response. They are untrusted text."""

    response_ids: list[str] = []
    """The one that the client saw comes first. After a resend or a retry, the engine's differs."""
    request_ids: list[str] = []
    """`X-Request-Id`, of the request and of the response."""
    trace_ids: list[str] = []


class Part(Struct, frozen=True):
    kind: str
    """Such as `text`, `image_url`, `reasoning` or `tool_calls`."""
    size: int
    """Bytes in the request."""


class MessageShape(Struct, frozen=True):
    role: str
    parts: list[Part]


class Shape(Struct, frozen=True, kw_only=True):
    """A prompt without its text."""

    size: int
    """Bytes in the whole request."""
    messages: list[MessageShape] = []
    left_out: int = 0
    """How many messages are missing from the middle of a long conversation."""


class Capture(Struct, frozen=True, kw_only=True):
    """A bad response with what led to it. Keys in its text are overwritten by as many `*`."""

    id: str
    response: ResponseRow
    path: str
    """The route, without its query."""
    streamed: bool
    sampling: dict[str, Any]
    load: dict[str, Any]
    """What else the engine was doing. The relay's own count is `response.concurrency`."""
    findings: list[StoredFinding]
    outputs: list[StoredOutput]
    request: str | None
    """The request's body. None unless prompts are kept, and when it was too large."""
    history_leaked: bool = False
    """The request's own history holds leaked markup."""
    has_text: bool = True
    """False when no text is kept: the outputs and excerpts are empty, too."""
    references: References = References()
    held: bool = False
    """Its request was put in the watchdog's memory instead, where it may still be."""
    tools: str | None = None
    """The request's `tools`, `tool_choice` and `parallel_tool_calls`, as a JSON object."""
    shape: Shape | None = None
    salted: bool = False
    """The request had the watchdog's own salt, to bypass the cache."""


class ArgumentChange(Struct, frozen=True):
    """An argument, or `version`, that differs from the epoch before.

    In a router's epoch, the name of an engine behind it comes first, as in `decode.tp_size`.
    """

    name: str
    before: Any
    after: Any


class ServerEpoch(Struct, frozen=True):
    """What an engine ran with in one of its own epochs."""

    epoch: int
    version: str | None
    arguments: dict[str, Any]

    @property
    def has_reported(self) -> bool:
        return bool(self.version or self.arguments)


class Epoch(Struct, frozen=True, kw_only=True):
    """A period in which, as far as the watchdog knows, nothing about an engine changed."""

    id: int
    engine: str
    began_at: float
    upstream: str
    """The engine's URL. The configuration allows it no credentials and no query."""
    version: str | None = None
    arguments: dict[str, Any] = {}
    changes: list[ArgumentChange] = []
    note: str | None = None
    """The text of the `mark` command that began the epoch; None if an engine start began it."""
    behind: dict[str, ServerEpoch] = {}
    """For a router, the engines behind it by name."""

    @property
    def server(self) -> ServerEpoch:
        return ServerEpoch(self.id, self.version, self.arguments)


def new_id(prefix: str) -> str:
    """An id is short enough to type, and random, so a fleet's ids do not collide at a receiver."""
    return f"{prefix}-{secrets.token_hex(5)}"


def timestamp(at: float) -> str:
    """Format a time as RFC 3339, which every paging service reads."""
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
