"""The three steps that continue a stream: find its rest, ask the engine, and join the streams."""

from ...wire.decoding import OBJECT, Json, Unreadable, decode, encode
from ...wire.routes import ApiFormat
from ..backends.backend import Backend
from ..backends.upstream import failure_in
from ..client_response import ClientResponse
from ..context import RelayContext
from ..continuation.cut import Cut, examine
from ..continuation.joining import Spent
from ..continuation.obstacles import CannotContinue, Obstacle
from ..continuation.planning import ContinuationPlan, plan
from ..http.messages import HttpRequest, stream_head
from ..steps import BadTurn
from .continued_filter import ContinuedFilter
from .filter_selection import filter_for
from .next_attempt import Setback
from .query import QueryFailed, query
from .request import TurnRequest


def find_rest(
    context: RelayContext, request: TurnRequest, response: ClientResponse, setback: Setback
) -> Cut | Obstacle | None:
    """Where the client's stream can go on, or why it cannot. None if it need not."""
    if isinstance(setback, BadTurn):
        wanted, loop_period = setback.begun and not setback.degenerate, setback.loop_period
    else:
        # A stream that has only its opening frames is continued too, so that it keeps their id.
        keeps_id = bool(response.last_sent) and request.api.spec.repeats_id
        wanted, loop_period = keeps_id or not response.has.allows_resend, 0
    if not (wanted and response.delivered and (body := request.http.body)):
        return None
    judge, parser = context.inspection.judge, context.backend.orders.tool_parser
    try:
        return examine(request.body_api, body, response.delivered, judge, parser, loop_period)
    except CannotContinue as error:
        return error.obstacle
    except Exception as error:
        context.inspection.fault(error)
        return Obstacle.UNSUPPORTED


async def plan_at(
    backend: Backend, own: Backend, cut: Cut, request: HttpRequest
) -> ContinuationPlan:
    """The questions carry the client's own headers. Raises `CannotContinue` or `QueryFailed`."""

    async def ask(api: ApiFormat, question: Json) -> Json:
        target = None if api is cut.api else api.path.encode()
        marked = request.rewritten(without=(b"x-request-id",), target=target)
        status, body = await query(backend, api, marked, encode(question))
        if failure := failure_in(status, body, backend.kind, engine_out=own.is_out):
            raise QueryFailed(failure)
        if status != 200:
            raise CannotContinue(Obstacle.REFUSED)
        return decode(OBJECT, body)

    try:
        return await plan(cut, ask)
    except (Unreadable, LookupError, TypeError, AttributeError):
        raise CannotContinue(Obstacle.UNSUPPORTED) from None


def join(context: RelayContext, cut: Cut, spent: Spent, *, repairs: bool) -> ContinuedFilter:
    """The filter reads what the client has now, since first tokens come for many at once."""
    inner = filter_for(context, cut.api, cut.request, stream_head(), repairs=repairs)
    continued = ContinuedFilter(inner, cut)
    continued.replay(spent)
    return continued
