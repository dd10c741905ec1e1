"""One launch of the engine: starts it, waits until it serves, and ends every process of it."""

import asyncio
import contextlib
import re
import signal
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import urlsplit

from ...common.address import Address, listen_on
from ...common.durations import format_duration
from ...common.errors import UserError
from ...common.masking import mask, one_line
from ...engine.client import Answer, CanaryForm, Identity
from ...engine.roles import Role
from ..identity import identify
from ..trials.sender import SET_KEY, Sender
from .job import NEEDS_ROUTER, Bisection

LOG_LINES = 200
_LONGEST_LINE = 2000
_POLL = 0.25
_GRACE = 10.0
"""Seconds between SIGTERM and SIGKILL. A container's client must pass the first signal on."""
_KILL_LIMIT = 120.0


class Process(Protocol):
    """An engine's whole process tree."""

    status: int | None

    async def start(self) -> int: ...

    def send_signal(self, number: int) -> None: ...

    async def wait_until_gone(self, limit: float) -> bool: ...

    async def kill(self, limit: float) -> bool: ...


MakeProcess = Callable[[Sequence[str], Callable[[bytes], None]], Process]
"""Takes a command, and a function that gets whole lines of its output."""


class DidNotStart(Exception):
    def __init__(self, reason: str, log: Sequence[str]) -> None:
        errors = [line for line in log if re.search(r"(?:Error|Exception|error): ", line)]
        super().__init__(f"{reason} ({one_line(errors[-1], 300)})" if errors else reason)
        self.log = "".join(f"{line}\n" for line in log)
        """Its last lines, without keys. No prompt has been sent yet."""


@dataclass(frozen=True, slots=True)
class Engine:
    """An engine that serves."""

    sender: Sender
    url: str
    """Where requests go: to the router, if there is one."""
    identity: Identity
    version: str | None
    arguments: dict[str, Any]


def require_free_port(url: str) -> None:
    parts = urlsplit(url)
    try:
        listen_on(Address(parts.hostname or "", parts.port or 0), "the engine").close()
    except UserError as error:
        raise UserError(
            f"{error}. bisect launches the engine itself, on a host without traffic; "
            "stop what serves there, or give the command another --port"
        ) from None


@contextlib.asynccontextmanager
async def launched(
    job: Bisection, command: Sequence[str], make_process: MakeProcess
) -> AsyncIterator[Engine]:
    require_free_port(job.url)
    log: deque[str] = deque(maxlen=LOG_LINES)
    secrets = sorted(job.secrets, key=len, reverse=True)

    def keep(output: bytes) -> None:
        text = output.decode(errors="replace")
        for secret in secrets:
            # Unlike `mask`, this hides short keys too, where they stand as words.
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "*" * 8, text)
        log.extend(line[:_LONGEST_LINE] for line in mask(text, secrets).splitlines())

    process = make_process(command, keep)
    async with Sender(job.access) as sender:
        try:
            await process.start()
            engine = await _wait_for(job, process, sender)
            if isinstance(engine, Engine):
                yield engine
        finally:
            await _end(process)
    if isinstance(engine, str):
        raise DidNotStart(engine, list(log))


async def _end(process: Process) -> None:
    try:
        process.send_signal(signal.SIGTERM)
        await process.wait_until_gone(_GRACE)
    finally:
        if not await process.kill(_KILL_LIMIT):
            raise UserError(
                f"the engine's processes outlived SIGKILL by {format_duration(_KILL_LIMIT)}; "
                "a GPU may need a reset"
            )


async def _wait_for(job: Bisection, process: Process, sender: Sender) -> Engine | str:
    """The engine once it serves, or else why it does not."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(job.start_timeout):
            while process.status is None:
                if engine := await _serving(job, sender):
                    return engine
                await asyncio.sleep(_POLL)
            how = f"with status {process.status}" if process.status >= 0 else "on a signal"
            return f"it exited {how} while starting"
    where = job.router or job.url
    return f"it did not serve at {where} within {format_duration(job.start_timeout)}"


async def _serving(job: Bisection, sender: Sender) -> Engine | None:
    own, front = sender.client(job.url), sender.client(job.router or job.url)
    if not (await own.call("/health", timeout=30)).ok:
        return None
    identity = await identify(front, Role.REGULAR)
    if isinstance(identity, Answer):
        if identity.key_refused:
            raise UserError(f"{front.url} refuses the key; {SET_KEY}")
        return None
    if identity.role.is_disaggregated:
        raise UserError(NEEDS_ROUTER)
    # A router takes a while to notice that its worker is back.
    if front is not own and not (await front.canary(identity, None, CanaryForm.CHAT)).ok:
        return None
    if (settings := await own.settings()) is None:
        return None
    model = await own.call_with_legacy_fallback("model_info")
    return Engine(sender, front.url, identity, settings[0], model.document | settings[1])
