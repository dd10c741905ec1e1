"""Judge a response from Python. docs/verdicts.md has examples."""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from .common.errors import UserError
from .inspection.judge.judgement import Judgement
from .inspection.judge.observer import Judge
from .inspection.judge.saved import Saved, as_chat, read_saved
from .inspection.judge.transcript import model_named
from .inspection.settings import InspectionSettings
from .inspection.verdicts import Cause, Finding, Verdict
from .relay.repair.settings import RepairSettings
from .wire.routes import ApiFormat

__all__ = ["Cause", "Finding", "Judgement", "Verdict", "inspect_response", "inspect_text"]

Document = Mapping[str, Any] | str | bytes


def inspect_text(
    text: str,
    request: Document | None = None,
    *,
    finish_reason: str = "stop",
    markers: Iterable[str] = (),
    parser: str | None = None,
) -> Judgement:
    """Judge the `content` of one chat answer."""
    saved = Saved(1, ApiFormat.CHAT, as_chat({"content": text, "finish_reason": finish_reason}))
    return judge_saved(saved, _bytes(request), InspectionSettings(markers=tuple(markers)), parser)


def inspect_response(
    response: Document,
    request: Document | None = None,
    *,
    markers: Iterable[str] = (),
    parser: str | None = None,
) -> Judgement:
    """Judge one response in any of the five API formats: a JSON body or a stream's raw text.

    Without the request, calls are not checked against its tools, and text that repeats the prompt
    is not recognised as such. `parser` is as `repair.parser`. Without it, the format is that of the
    model which the request names. Raises ValueError unless the input is exactly one response.
    """
    try:
        found = list(read_saved(_bytes(response) or b"", "response"))
    except UserError as error:
        found = [error]
    for each in found:
        if isinstance(each, UserError):
            raise ValueError(str(each))
    if len(found) != 1 or not isinstance(found[0], Saved):
        raise ValueError(f"expected one response, and found {len(found)}")
    settings = InspectionSettings(markers=tuple(markers))
    return judge_saved(found[0], _bytes(request), settings, parser)


def judge_saved(
    saved: Saved, request: bytes | None, settings: InspectionSettings, parser: str | None
) -> Judgement:
    judge = Judge(settings, partial(model_named, parser=RepairSettings(parser=parser).parser))
    kind = "text/event-stream" if saved.streamed else "application/json"
    observer = judge.observer(saved.api, saved.request or request or b"", kind)
    observer.feed(saved.body)
    return observer.finish(complete=True)


def _bytes(document: Document | None) -> bytes | None:
    if document is None or isinstance(document, bytes):
        return document
    text = document if isinstance(document, str) else json.dumps(document)
    return text.encode(errors="replace")
