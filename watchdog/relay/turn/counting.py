"""Counts a turn that has ended: in the metrics, in inspection, and as evidence for health."""

from time import monotonic

from ...common.traffic import RequestMeta
from ..backends.backend import Backend
from ..client_response import ClientHas
from ..context import RelayContext
from ..metrics import CONTINUED, RequestOutcome, SkipReason
from .delivery import Delivery
from .next_attempt import TurnHistory

_ENGINES_OWN = (RequestOutcome.OK, RequestOutcome.ENGINE_ERROR, RequestOutcome.FAILED)
"""The outcomes that neither the client nor the relay has decided."""
_CUT = (RequestOutcome.FAILED, RequestOutcome.REFUSED)


def count_turn(
    context: RelayContext,
    backend: Backend,
    delivery: Delivery,
    past: TurnHistory,
    outcome: RequestOutcome,
) -> None:
    request, response, ok = delivery.request, delivery.response, outcome is RequestOutcome.OK
    if response.delivered and response.has is ClientHas.STREAM_OUTPUT:
        if (delivery.passed_error or outcome in _CUT) and not past.second_answer:
            context.metrics.continuations[past.obstacle].inc()
        elif ok and past.continued:
            context.metrics.continuations[CONTINUED].inc()
    ended = delivery.as_the_client_sees(outcome)
    context.metrics.recent.add(monotonic(), ended if ended.is_failure else None)
    if delivery.filter and backend.is_fallback:
        # Its verdict would be counted, and could page, against an engine that did not give it.
        context.inspection.skip(SkipReason.FALLBACK)
    elif delivery.filter:
        delivery.filter.close(
            _meta(delivery, continued=past.continued and not past.second_answer), complete=ok
        )
    if outcome in _ENGINES_OWN and not (delivery.shed or request.marks.replayed):
        backend.note_outcome(failed=not ok, aborted=delivery.aborted)
    if (rank := request.dp_rank) is not None and delivery.attempt and delivery.attempt.heard_at:
        backend.note_rank_output(rank, delivery.attempt.heard_at)


def _meta(delivery: Delivery, *, continued: bool) -> RequestMeta:
    request, fields = delivery.request, delivery.request.http.fields
    return RequestMeta(
        request.api,
        request.concurrency,
        request.header_rank,
        request.marks.replayed,
        request.http.client_key,
        request.admitted_at,
        fields,
        (delivery.response.opening, delivery.opening),
        bool(request.abridged),
        delivery.salt,
        continued,
    )
