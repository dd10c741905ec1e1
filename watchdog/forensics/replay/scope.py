"""Decides what a replay varies, from what the user gave and what the engines allow."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...common.errors import UserError
from ...engine.client import Answer, EngineClient
from ...engine.layout import dp_size
from ...engine.loads import parse_loads
from ...engine.roles import Role
from ..identity import identify
from ..trials.conditions import MAX_CONDITIONS, Condition, Factor, every_combination, levels_of
from ..trials.sender import SET_KEY, Sender
from ..trials.workload import Workload
from .plan import MAX_REQUESTS, ReplayPlan, full_round

_TABLE_ORDER = (Factor.UPSTREAM, Factor.CONCURRENCY, Factor.CACHE, Factor.TEMPERATURE)
_REFUSALS = ("HTTP 400", "HTTP 422")


class Ranks(NamedTuple):
    levels: Sequence[int] = ()
    left_out: str = ""
    """Why some or all of the ranks are not tested."""


async def served_model(client: EngineClient) -> str:
    identity = await identify(client, Role.REGULAR)
    if isinstance(identity, Answer):
        why = f"refuses the key; {SET_KEY}" if identity.key_refused else "does not answer"
        raise UserError(f"{client.url} {why}")
    if identity.role.is_disaggregated:
        raise UserError(f"{client.url} is a prefill or decode server; give the router's URL")
    return identity.model or "default"


async def make_plan(
    sender: Sender,
    workload: Workload,
    given: Mapping[Factor, list[Any]],
    times: int | None,
    max_requests: int | None,
) -> ReplayPlan:
    """`given` has the factors that the user named. No levels for the rank stand for every rank."""
    levels: dict[Factor, Sequence[Any]] = {f: given.get(f, ()) for f in _TABLE_ORDER}
    levels[Factor.CACHE] = given.get(Factor.CACHE, [True, False])
    added = frozenset({Factor.TEMPERATURE, Factor.RANK} - given.keys())
    left_out: dict[Factor, str] = {}
    if (is_messages := workload.path == "/v1/messages") and Factor.RANK in given:
        raise UserError("/v1/messages takes no rank")
    if Factor.TEMPERATURE in added and times:
        left_out[Factor.TEMPERATURE] = "with --times, it is varied only by --temperature"
    elif Factor.TEMPERATURE in added:
        levels[Factor.TEMPERATURE] = temperatures(workload)
    others = math.prod(len(set(each)) or 1 for each in levels.values())
    counts = {url: await _count_ranks(sender.client(url)) for url in given[Factor.UPSTREAM]}
    ranks = choose_ranks(counts, given.get(Factor.RANK, ()), MAX_CONDITIONS // others)
    if ranks.levels and is_messages:
        ranks = Ranks(left_out="/v1/messages takes no rank")
    elif ranks.levels and times and Factor.RANK in added:
        ranks = Ranks(left_out="with --times, it is varied only by --rank, as in --rank all")
    if ranks.left_out:
        left_out[Factor.RANK] = ranks.left_out
    conditions = every_combination(Condition(""), levels | {Factor.RANK: ranks.levels})
    bound = max_requests or max(MAX_REQUESTS, 2 * sum(full_round(conditions).values()))
    return ReplayPlan(conditions, times, bound, added, left_out)


def temperatures(workload: Workload) -> list[float | None]:
    """The request's own temperature and 0, or 0 and 1 if its own is 0."""
    request = workload.first_request
    sampling = request.get("sampling_params") if workload.path == "/generate" else request
    own = sampling.get("temperature") if isinstance(sampling, dict) else None
    if not isinstance(own, int | float):
        return [None, 0.0]
    return [float(own), 0.0 if own else 1.0]


async def _count_ranks(client: EngineClient) -> int | str:
    """The number of DP ranks at this upstream, or why it is not known."""
    info = (await client.call_with_legacy_fallback("server_info")).document
    if info.get("router_manager"):
        return (
            f"{client.url} is a router, which chooses the engine and drops the pin on most routes; "
            "give a regular engine's own URL with --upstream"
        )
    if (size := dp_size(info)) is not None:
        return size
    loads = parse_loads((await client.call("/v1/loads")).document)
    return len(loads) or f"{client.url} does not say how many it has; name them with --rank"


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


async def with_working_pins(sender: Sender, workload: Workload, plan: ReplayPlan) -> ReplayPlan:
    """The plan, without its ranks if a pin does not reach every upstream."""
    pinned = (condition for condition in plan.conditions if condition.rank is not None)
    for url in levels_of(pinned, Factor.UPSTREAM):
        if problem := await _pin_problem(sender, workload, url):
            unpinned = list(dict.fromkeys(replace(c, rank=None) for c in plan.conditions))
            left_out = {**plan.left_out, Factor.RANK: problem}
            return replace(plan, conditions=unpinned, left_out=left_out)
    return plan


async def _pin_problem(sender: Sender, workload: Workload, url: str) -> str:
    """Why a request cannot be pinned to a rank at this upstream, or "" if it can.

    An engine that reads the pin refuses one that is no number, before any scheduler sees it. A
    router that drops the pin, or a release that does not know it, answers as usual.
    """
    request = workload.first_request | {"routed_dp_rank": "none"}
    problem = (await sender.send(url, workload.path, request)).problem
    if problem in _REFUSALS:
        return ""
    if problem:
        return f"a test of the pin at {url} failed ({problem})"
    return f"{url} ignores routed_dp_rank on {workload.path}, as a router or an old release does"
