"""Chooses the repairer for a response."""

from ...inspection.judge.observer import Judge, Observer
from ...inspection.judge.transcript import JudgedRequest
from ...wire import sse
from ...wire.routes import ApiFormat
from .base import Repairer
from .passive import PassiveRepairer
from .stream import StreamRepairer
from .whole import WholeRepairer


def make_repairer(
    judge: Judge, api: ApiFormat, body: bytes, content_type: str, encoding: str = ""
) -> Repairer:
    request = JudgedRequest(api, body, judge.settings, judge.model)
    parsed = request.parsed
    # A load test sets ignore_eos to get nonsense of a known length, so it is left alone.
    if parsed is None or parsed.sampling.get("ignore_eos"):
        return PassiveRepairer(Observer(request, content_type, encoding), stops_runaways=False)
    if api.raw or parsed.hides_history or parsed.begins_the_turn or parsed.has_builtin_tools:
        stops = api.raw and parsed.choices == 1
        return PassiveRepairer(Observer(request, content_type, encoding), stops_runaways=stops)
    if sse.is_stream(content_type):
        return StreamRepairer(request)
    return WholeRepairer(request, encoding)
