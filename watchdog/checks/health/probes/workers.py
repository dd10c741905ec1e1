"""What a worker on another of the engine's hosts serves, and how the head asks for it."""

from typing import TypeVar

import msgspec

from ....common.http import HttpError, request
from ....engine.gpu import Gpu, read_gpus
from ....engine.gpu_faults import GpuFault, KernelLog, read_card_faults
from ....engine.stacks import Stack
from ..settings import EngineHealthSettings

STACKS_ROUTE = "/api/stacks"
GPUS_ROUTE = "/api/gpus"
_TIME_LIMIT = 8.0
_MAX_REPLY = 8 << 20
_Reading = TypeVar("_Reading")


class HostStacks(msgspec.Struct, frozen=True):
    stacks: list[Stack]


class HostGpus(msgspec.Struct, frozen=True):
    gpus: list[Gpu] = []
    faults: list[GpuFault] | None = None
    """None if they were not asked for."""


def read_host_gpus(kernel_log: KernelLog, *, faults: bool) -> HostGpus:
    """This call blocks."""
    gpus = read_gpus()
    found = [*kernel_log.read(urgent=True), *read_card_faults()] if faults else None
    return HostGpus(gpus, found)


async def ask_worker(
    own: EngineHealthSettings, url: str, route: str, kind: type[_Reading]
) -> _Reading | None:
    """None if the worker does not answer, or refuses the token."""
    token = own.worker_token.get_secret_value() if own.worker_token else None
    try:
        reply = await request(
            "GET", url.rstrip("/") + route, timeout=_TIME_LIMIT, token=token, limit=_MAX_REPLY
        )
        return msgspec.json.decode(reply.body, type=kind) if reply.ok else None
    except (HttpError, msgspec.MsgspecError, ValueError, RecursionError):
        return None
