"""Counts a turn that has ended: in the metrics, in inspection, in its trace, and for health."""

from collections.abc import Mapping, Sequence
from functools import partial
from time import monotonic

from prometheus_client import Counter

from ...common.traffic import RequestMeta
from ...inspection.judge.judgement import Judgement
from ...wire.response_ids import response_ids
from ..backends.backend import Backend
from ..client_response import ClientHas
from ..context import RelayContext
from ..metrics import CONTINUED, RequestOutcome, SkipReason, TurnResult
from ..record import EndTrace, SentAttempt, TurnRecord
from .delivery import Delivery
from .next_attempt import TurnHistory
from .request import TurnRequest

_ENGINES_OWN = (RequestOutcome.OK, RequestOutcome.ENGINE_ERROR, RequestOutcome.FAILED)
"""The outcomes that neither the client nor the relay has decided."""
_CUT = (RequestOutcome.FAILED, RequestOutcome.REFUSED)
_ERROR_ANSWERS = (RequestOutcome.CLIENT_ERROR, RequestOutcome.ENGINE_ERROR)


def record_of(
    delivery: Delivery,
    outcome: RequestOutcome,
    error: str | None,
    held: float,
    attempts: Sequence[SentAttempt],
) -> TurnRecord:
    """`error` is the relay's own. The record lacks what only inspection can tell."""
    ended = delivery.as_the_client_sees(outcome)
    if error is None and ended in _ERROR_ANSWERS:
        error = "aborted" if outcome is RequestOutcome.OK else str(delivery.head.status)
    repairer = delivery.filter.repairer if delivery.filter else None
    return TurnRecord(
        delivery.api,
        delivery.arrived_at,
        monotonic(),
        ended,
        error,
        delivery.response.is_stream,
        delivery.stream_output_at,
        held,
        attempts,
        repairer.actions if repairer else (),
    )


def count_turn(
    context: RelayContext,
    backend: Backend,
    delivery: Delivery,
    past: TurnHistory,
    outcome: RequestOutcome,
    record: TurnRecord,
    end_trace: EndTrace | None,
) -> None:
    request, response, ok = delivery.request, delivery.response, outcome is RequestOutcome.OK
    if response.delivered and response.has is ClientHas.STREAM_OUTPUT:
        if (delivery.passed_error or outcome in _CUT) and not past.second_answer:
            context.metrics.continuations[past.obstacle].inc()
        elif ok and past.continued:
            context.metrics.continuations[CONTINUED].inc()
    context.metrics.recent.add(monotonic(), record.outcome if record.outcome.is_failure else None)
    if end_trace:
        _add_ids(record, delivery)
    conclude = partial(_conclude, record, _counters(context, request), end_trace)
    if delivery.filter and not backend.is_fallback:
        meta = _meta(delivery, continued=past.continued and not past.second_answer)
        delivery.filter.close(meta, conclude, complete=ok)
    else:
        if delivery.filter:
            # Its verdict would be counted, and could page, against an engine that did not give it.
            context.inspection.skip(SkipReason.FALLBACK)
        conclude(None)
    if outcome in _ENGINES_OWN and not (delivery.shed or request.marks.replayed):
        backend.note_outcome(failed=not ok, aborted=delivery.aborted)
    if (rank := request.dp_rank) is not None and delivery.attempt and delivery.attempt.heard_at:
        backend.note_rank_output(rank, delivery.attempt.heard_at)


def _counters(context: RelayContext, request: TurnRequest) -> Mapping[str, Counter]:
    """By a turn's result. Only the first watchdog on its way counts it, and none counts a probe."""
    if request.marks.moved or request.marks.replayed or not context.inspects:
        return {}
    if request.counted_at_router:
        return {TurnResult.REPAIRED: context.metrics.repaired_behind_router}
    return context.metrics.turns


def _conclude(
    record: TurnRecord,
    counters: Mapping[str, Counter],
    end_trace: EndTrace | None,
    judgement: Judgement | None,
) -> None:
    if judgement:
        record.add(judgement)
    if counter := counters.get(record.result or ""):
        counter.inc()
    if end_trace:
        end_trace(record)


def _add_ids(record: TurnRecord, delivery: Delivery) -> None:
    opening = delivery.response.opening
    record.response_id = next(iter(response_ids(opening)), None) if opening else None
    record.request_id = delivery.request.http.fields.get(b"x-request-id", b"").decode("latin-1")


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
