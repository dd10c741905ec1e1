"""Helpers for asyncio."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def sleep_or_wake(wake: asyncio.Event, seconds: float | None) -> None:
    """Sleep until `wake` is set or the time is up, and clear it. None means no time limit."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await wake.wait()
    wake.clear()


async def all_of(*work: Awaitable[T]) -> list[T]:
    """Each is waited for even if another fails, so that no request has to be cancelled."""
    results = await asyncio.gather(*work, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [result for result in results if not isinstance(result, BaseException)]
