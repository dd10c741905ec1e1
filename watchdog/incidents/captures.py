"""Turns a judgement into the records that are stored. It does no I/O."""

from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from ..common.masking import mask
from ..common.traffic import RequestMeta
from ..judging.judgement import Judgement
from ..store import references
from ..store.records import Call, Capture, Finding, Output, References, ResponseRow, new_id
from ..wire.response_ids import response_ids

MAX_REQUEST = 8 << 20
MAX_ARGUMENTS = 64 << 10
_PATHS = {"chat": "/v1/chat/completions", "generate": "/generate"}


def client_name(judgement: Judgement, meta: RequestMeta, header: str | None) -> bytes:
    named = meta.headers.get(header.lower().encode()) if header else None
    return named or judgement.request.user.encode(errors="replace")


def row_of(
    engine: str, judgement: Judgement, meta: RequestMeta, at: float, client: int | None
) -> ResponseRow:
    request, usage = judgement.request, judgement.usage
    return ResponseRow(
        at,
        engine,
        str(meta.api),
        str(judgement.verdict),
        judgement.findings[0].cause.value if judgement.bad else None,
        meta.concurrency,
        request.rounds,
        request.tools,
        _storable(request.temperature),
        _storable(usage.prompt_tokens),
        _storable(usage.cached_tokens),
        _storable(usage.completion_tokens),
        request.dp_rank if meta.dp_rank is None else meta.dp_rank,
        request.conversation,
        client=client,
    )


def _storable(number: Any) -> Any:
    """Drop a number that is too large for SQLite, or the whole batch of rows would fail."""
    return number if number is None or abs(number) < 2**53 else None


def references_of(meta: RequestMeta, secrets: Collection[str]) -> References:
    def kept(given: Iterable[str | None]) -> list[str]:
        tidied = (references.tidy(mask(each, secrets)) for each in given if each)
        return list(dict.fromkeys(filter(None, tidied)))

    openings = [opening for opening in meta.openings if opening]

    def header(name: bytes) -> list[str]:
        heads = (meta.headers, *(opening.headers for opening in openings))
        return [head[name].decode(errors="replace") for head in heads if name in head]

    return References(
        response_ids=kept(each for opening in openings for each in response_ids(opening)),
        request_ids=kept(header(b"x-request-id")),
        trace_ids=kept(map(references.trace_id, header(b"traceparent"))),
    )


def capture_of(
    row: ResponseRow,
    judgement: Judgement,
    request: bytes,
    meta: RequestMeta,
    load: dict[str, Any],
    secrets: Collection[str],
    *,
    keep_text: bool,
) -> Capture:
    def text(given: str) -> str:
        return mask(given.encode(errors="replace").decode(), secrets) if keep_text else ""

    findings = [
        Finding(
            verdict=finding.verdict.value,
            cause=finding.cause.value,
            choice=choice.index,
            field=finding.place.value,
            call=finding.call,
            offset=finding.offset,
            excerpt=text(finding.excerpt.text),
            mark=finding.excerpt.mark if keep_text else 0,
            detail=text(finding.detail),
            advice=finding.advice,
        )
        for choice in judgement.choices
        for finding in choice.report.findings
    ]
    outputs = [
        Output(
            choice=choice.index,
            content=text(choice.output.content),
            reasoning=text(choice.output.reasoning),
            calls=[Call(text(n), text(a[:MAX_ARGUMENTS])) for n, a in choice.output.calls],
            finish_reason=choice.finish_reason,
            truncated=choice.truncated
            or any(len(a) > MAX_ARGUMENTS for _, a in choice.output.calls),
        )
        for choice in judgement.choices
    ]
    kept = keep_text and len(request) <= MAX_REQUEST
    return Capture(
        id=new_id("cap"),
        response=row,
        path=_PATHS.get(row.api, f"/v1/{row.api}"),
        streamed=judgement.streamed,
        sampling=msgspec.to_builtins(judgement.request.sampling),
        load=load,
        findings=sorted(findings, key=lambda finding: finding.verdict != row.verdict),
        outputs=outputs,
        request=mask(request.decode(errors="replace"), secrets) if kept else None,
        history_leaked=any(choice.report.history_leaked for choice in judgement.choices),
        has_text=keep_text,
        references=references_of(meta, secrets),
    )
