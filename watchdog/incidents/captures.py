"""Turns a judgement into the records that are stored. It does no I/O."""

from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from ..common.masking import mask
from ..common.traffic import RequestMeta
from ..inspection.judge.judgement import Judgement
from ..inspection.output import Output as RawOutput
from ..inspection.verdicts import Excerpt, Place
from ..inspection.verdicts import Finding as RawFinding
from ..store import references
from ..store.records import (
    Capture,
    References,
    ResponseRow,
    StoredCall,
    StoredFinding,
    StoredOutput,
    new_id,
)
from ..wire.cache_salt import own_salt
from ..wire.response_ids import response_ids
from ..wire.routes import ApiFormat
from .prompt_shape import outline

MAX_REQUEST = 8 << 20
MAX_ARGUMENTS = 64 << 10


def client_name(judgement: Judgement, meta: RequestMeta, header: str | None) -> bytes:
    named = meta.headers.get(header.lower().encode()) if header else None
    return named or judgement.request.user.encode(errors="replace")


def row_of(
    engine: str,
    judgement: Judgement,
    meta: RequestMeta,
    at: float,
    client: int | None,
    secrets: Collection[str] = (),
) -> ResponseRow:
    request, usage = judgement.request, judgement.usage
    opening = next(filter(None, meta.openings), None)
    response_id = next(iter(response_ids(opening)), None) if opening else None
    request_id = meta.headers.get(b"x-request-id") or (
        opening.headers.get(b"x-request-id") if opening else None
    )
    trace = meta.headers.get(b"traceparent")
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
        response_id=references.for_row(response_id, secrets),
        request_id=references.for_row(request_id.decode("latin-1").strip(), secrets)
        if request_id
        else None,
        trace_id=references.trace_id(trace.decode("latin-1")) if trace else None,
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
    """It has no request. The recorder holds that in memory, or writes it if prompts are kept."""

    def text(given: str) -> str:
        return mask(given.encode(errors="replace").decode(), secrets) if keep_text else ""

    outputs, findings = [], []
    for choice in judgement.choices:
        raw = choice.output
        output = StoredOutput(
            choice=choice.index,
            content=text(raw.content),
            reasoning=text(raw.reasoning),
            calls=[StoredCall(text(n), text(a[:MAX_ARGUMENTS])) for n, a in raw.calls],
            finish_reason=choice.finish_reason,
            truncated=choice.truncated or any(len(a) > MAX_ARGUMENTS for _, a in raw.calls),
        )
        outputs.append(output)
        for finding in choice.report.findings:
            excerpt, masked = finding.excerpt, _field(output, finding)
            # An excerpt may begin inside a secret, which only the whole field shows to be one.
            if finding.offset <= len(masked) and not _field(raw, finding).startswith(masked):
                excerpt = Excerpt.around(masked, finding.offset)
            findings.append(
                StoredFinding(
                    verdict=finding.verdict.value,
                    cause=finding.cause.value,
                    choice=choice.index,
                    field=finding.place.value,
                    call=finding.call,
                    offset=finding.offset,
                    excerpt=text(excerpt.text),
                    mark=excerpt.mark if keep_text else 0,
                    detail=text(finding.detail),
                    advice=finding.advice,
                )
            )
    tools, shape = outline(row.api, request)
    return Capture(
        id=new_id("cap"),
        response=row,
        path=ApiFormat(row.api).path,
        streamed=judgement.streamed,
        sampling=msgspec.to_builtins(judgement.request.sampling),
        load=load,
        findings=sorted(findings, key=lambda finding: finding.verdict != row.verdict),
        outputs=outputs,
        request=None,
        history_leaked=any(choice.report.history_leaked for choice in judgement.choices),
        has_text=keep_text,
        references=references_of(meta, secrets),
        held=keep_text and not meta.abridged and 0 < len(request) <= MAX_REQUEST,
        tools=text(tools or "") or None,
        shape=shape,
        salted=bool(own_salt(request)),
    )


def _field(output: StoredOutput | RawOutput, finding: RawFinding) -> str:
    """The text that a finding's offset points into."""
    if finding.place is Place.ARGUMENTS:
        calls = output.calls[finding.call or 0 :]
        return calls[0].arguments if calls else ""
    return output.reasoning if finding.place is Place.REASONING else output.content
