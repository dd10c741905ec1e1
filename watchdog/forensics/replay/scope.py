"""Finds out which ranks and temperatures a replay can vary, and says why not where it cannot."""

from collections.abc import Sequence
from typing import NamedTuple

from ...common.errors import UserError
from ...engine.client import EngineClient
from ...engine.loads import parse_loads
from ..trials.sender import Sender
from ..trials.workload import Workload

_REFUSALS = ("HTTP 400", "HTTP 422")


class Ranks(NamedTuple):
    levels: Sequence[int] = ()
    left_out: str = ""
    """Why some or all of the ranks are not tested."""


def temperatures(workload: Workload) -> list[float | None]:
    """The request's own temperature and 0, or 0 and 1 if its own is 0."""
    request = next(workload.requests(0, 1))
    sampling = request.get("sampling_params") if workload.path == "/generate" else request
    own = sampling.get("temperature") if isinstance(sampling, dict) else None
    if not isinstance(own, int | float):
        return [None, 0.0]
    return [float(own), 0.0 if own else 1.0]


async def count_ranks(url: str, key: str | None) -> int | str:
    """The number of DP ranks at this upstream, or why it is not known."""
    client = EngineClient(url, key)
    try:
        info = (await client.call_with_legacy_fallback("server_info")).document
        if info.get("router_manager"):
            return (
                f"{url} is a router, which chooses the engine and drops the pin on most routes; "
                "give a regular engine's own URL with --upstream"
            )
        if type(replicas := info.get("dp_size")) is int:
            groups = info.get("attn_dp_size")
            return replicas * (groups if type(groups) is int else 1)
        loads = parse_loads((await client.call("/v1/loads")).document)
        return len(loads) or f"{url} does not say how many it has; name them with --rank"
    finally:
        await client.close()


def choose_ranks(counts: dict[str, int | str], named: Sequence[int], most: int) -> Ranks:
    """The `named` ranks, or else up to `most` of those that every upstream has."""
    known = {url: count for url, count in counts.items() if isinstance(count, int)}
    for url, count in known.items():
        if named and max(named) >= count:
            raise UserError(f"--rank: {url} has no DP rank above {count - 1}")
    if not named and (unknown := [why for why in counts.values() if isinstance(why, str)]):
        return Ranks(left_out=unknown[0])
    largest = max(known.values(), default=0)
    levels = list(dict.fromkeys(named)) or list(range(min(most, *known.values())))
    if not named and len(levels) == 1:
        levels = []
    if len(levels) < largest and largest > 1:
        return Ranks(levels, f"{largest - len(levels)} of {largest} ranks got no pinned request")
    return Ranks(levels, "it had only one setting" if len(levels) == 1 and not known else "")


async def pin_problem(sender: Sender, workload: Workload, url: str) -> str:
    """Why a request cannot be pinned to a rank at this upstream, or "" if it can.

    An engine that reads the pin refuses one that is no number, before any scheduler sees it. A
    router that drops the pin, or a release that does not know it, answers as usual.
    """
    request = next(workload.requests(0, 1)) | {"routed_dp_rank": "none"}
    problem = (await sender.send(url, workload.path, request)).problem
    if problem in _REFUSALS:
        return ""
    if problem:
        return f"a test of the pin at {url} failed ({problem})"
    return f"{url} ignores routed_dp_rank on {workload.path}, as a router or an old release does"
