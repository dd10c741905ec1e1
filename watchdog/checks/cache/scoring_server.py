"""Finds the server that had a turn's prompt, since an audit may go to no other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...engine.client import EngineClient, Identity
from ...engine.layout import dp_ranks
from ...engine.roles import Role
from ...engine.router_workers import WORKERS_ROUTE, listed_workers, speaks_http
from .request import CannotProbe, NoAnswer
from .target import cache_layout
from .turns import CannotAudit, NotAudited

_REPLAYED_WINDOW = 128
"""DeepSeek V4.1 computes this many of a prompt's last tokens again."""


class ScoringServer(NamedTuple):
    client: EngineClient
    identity: Identity
    dp_ranks: Sequence[int | None] = (None,)
    uncached_end: int = 2
    """How many of a cached prompt's last tokens the engine may compute all the same."""


async def find_scoring_server(
    client: EngineClient, router: EngineClient | None, connect: Callable[[str], EngineClient]
) -> ScoringServer:
    """`client` is the server's own, or `router` itself if the server must be learned from that.

    A pair is audited at its prefill server, since a router neither renders messages nor passes on
    the model's first choices. Raises `CannotAudit`, `CannotProbe` or `NoAnswer`.
    """
    if router:
        url = await _only_worker(router)
        client = connect(url) if client is router else client
    identity, settings = await client.identify(Role.REGULAR), await client.settings()
    if not isinstance(identity, Identity) or settings is None:
        raise NoAnswer("The server that had the prompt does not say what it is.")
    if not identity.native or identity.role is Role.DECODE:
        raise CannotProbe("Audits need the /generate of an SGLang server that does prefill.")
    layout = cache_layout(settings[1], identity)
    uncached_end = layout.page_size + 1 + _REPLAYED_WINDOW * layout.sparse
    return ScoringServer(client, identity, dp_ranks(settings[1]), uncached_end)


async def _only_worker(router: EngineClient) -> str:
    answer = await router.call(WORKERS_ROUTE)
    if answer.withheld:
        raise NoAnswer("The router does not list its workers now.")
    listed = listed_workers(answer.document) or {}
    urls = [url for url, role in listed.items() if role is not Role.DECODE]
    if len(urls) > 1:
        raise CannotAudit(NotAudited.SEVERAL_ENGINES)
    if urls and speaks_http(urls[0]):
        return urls[0]
    raise CannotProbe("The router names no server that can be audited.")
