"""Chooses the filter for a response."""

from ...wire.routes import ApiFormat
from ..context import RelayContext
from ..http.messages import ResponseHead
from ..inspection_queue import ResponseCopy
from ..metrics import SkipReason
from ..repair.selection import make_repairer
from .filters import ObserveFilter, ResponseFilter
from .repair_filter import RepairFilter


def filter_for(
    context: RelayContext,
    api: ApiFormat,
    request: bytes | None,
    head: ResponseHead,
    *,
    repairs: bool,
) -> ResponseFilter:
    queue = context.inspection
    if head.status != 200 or not context.inspects:
        return ResponseFilter()
    if request is None:
        queue.skip(SkipReason.REQUEST_NOT_KEPT)
        return ResponseFilter()
    # A compressed stream cannot be edited as it passes, so it is only observed.
    if not repairs or (head.is_event_stream and head.encoding):
        copy = ResponseCopy(api, request, head.content_type, head.encoding)
        return ObserveFilter(queue, copy, is_stream=head.is_event_stream)
    try:
        repairer = make_repairer(queue.judge, api, request, head.content_type, head.encoding)
    except Exception as error:
        queue.fault(error)
        queue.skip(SkipReason.ERROR)
        return ResponseFilter()
    return RepairFilter(context, repairer, request)
