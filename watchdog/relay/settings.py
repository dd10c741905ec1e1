"""The relay's settings. Every limit that the relay applies is here."""

from enum import StrEnum

from pydantic import Field, PositiveFloat, PositiveInt

from ..common.setting_types import Duration, Section, Size

MIB = 1024 * 1024


class Mode(StrEnum):
    OBSERVE = "observe"
    REPAIR = "repair"


class RelaySettings(Section):
    max_body: Size = Size(512 * MIB)
    """A larger request body gets 413."""
    max_head: Size = Size(128 * 1024)
    """A larger request line and headers get 431; larger response headers give 502."""
    max_connections: PositiveInt = 10_000
    """Open client connections for each engine; one more gets 503."""
    keep_body: Size = Size(32 * MIB)
    """A larger generation request is streamed through, and is neither inspected nor resent."""
    keep_total: Size = Size(1024 * MIB)
    """Request bodies kept in memory for each engine; past it, large ones are kept abridged."""
    inspection_backlog: Size = Size(16 * MIB)
    """Response bytes that may wait for inspection; past it, responses pass uninspected."""
    idle_timeout: Duration = Field(default=660.0, gt=0)
    """An idle client connection is closed after this; keep it above your load balancer's."""
    read_timeout: Duration = Field(default=60.0, gt=0)
    """A client gets 408 if its headers take longer, or its body stalls for longer."""
    send_timeout: Duration = Field(default=300.0, gt=0)
    """A client that reads nothing of its response for this long is disconnected."""
    connect_timeout: Duration = Field(default=10.0, gt=0)
    """Time allowed to connect to the engine. Answers have no time limit."""
    upstream_idle_timeout: Duration = 4.0
    """An idle engine connection is closed after this; SGLang closes its own after 5 s."""
    rewrite_host: bool = False
    """Send the upstream's name as `Host`, for an engine behind a name-based ingress."""
    hold_requests: bool | None = None
    """Hold and resend requests in an outage; unset, if a restart or a `fallback` can end it."""
    hold_for: Duration | None = None
    """A request held this long gets 503; unset, 5 minutes plus 1.5 times the engine's load time."""
    hold_count: PositiveInt = 2_000
    """Requests that may be held at once; one more gets 503."""
    hold_bytes: Size = Size(512 * MIB)
    """Request bodies that may be held at once; past it comes 503."""
    release_rate: PositiveFloat = 20.0
    """Held requests released in the first second after an outage; it doubles each second."""
    keep_alive_after: Duration = Field(default=45.0, gt=0)
    """A stream that an outage has kept silent for this long gets its head, and then comments."""
    continue_streams: bool | None = None
    """Continue a stream that is lost, or that repair finds bad; unset, only in repair mode."""
    move_after: Duration = Field(default=6.0, gt=0)
    """Requests move to the `fallback` once their rank has stalled for this long without a cause."""
    move_rate: PositiveFloat = 10.0
    """Open and held requests that move to the `fallback` each second."""
    return_over: Duration = 30.0
    """After an outage, new requests come back from the `fallback` gradually over this time."""
    pace_cancels: bool = True
    """Spread a burst of client hang-ups over time before the engine sees them."""
    cancel_rate: PositiveFloat = 40.0
    """Paced cancellations a second."""
    cancel_within: Duration = Field(default=8.0, gt=0)
    """Every cancellation reaches the engine within this, whatever the rate."""
    storm_size: PositiveInt = 10
    """This many hang-ups within a second count as a cancel storm."""
    shutdown_grace: Duration = 30.0
    """On SIGTERM, how long open requests may take to finish."""
    upgrade_grace: Duration = 3600.0
    """After `upgrade`, how long the old process may take to finish its requests."""
