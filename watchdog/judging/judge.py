"""Makes an observer or a repairer for each response."""

from ..inspection.settings import InspectionSettings
from ..wire import sse
from ..wire.api import Api
from ..wire.decoding import Unreadable
from ..wire.request import Request
from .observer import Observer
from .passive import PassiveRepairer
from .repairer import Repairer
from .stream import StreamRepairer
from .transcript import Subject
from .whole import WholeRepairer


class Judge:
    def __init__(self, settings: InspectionSettings) -> None:
        self.settings = settings
        self.model = ""
        """The model's name as the engine reports it; clients often use an alias."""

    def observer(self, api: Api, request: bytes, content_type: str, encoding: str = "") -> Observer:
        return Observer(self._subject(api, request), content_type, encoding)

    def repairer(self, api: Api, request: bytes, content_type: str, encoding: str = "") -> Repairer:
        subject = self._subject(api, request)
        asked = subject.request
        # A load test sets ignore_eos in order to get nonsense of a known length.
        wanted = asked is not None and not asked.sampling.get("ignore_eos")
        if asked is None or not wanted or api.raw or asked.hides_history or asked.has_builtin_tools:
            stops = wanted and api.raw and asked is not None and asked.choices == 1
            return PassiveRepairer(Observer(subject, content_type, encoding), stops_runaways=stops)
        if sse.is_stream(content_type):
            return StreamRepairer(subject, request)
        return WholeRepairer(subject, request, encoding)

    def _subject(self, api: Api, body: bytes) -> Subject:
        try:
            request = Request(api, body)
        except Unreadable:
            request = None
        return Subject(api, request, self.settings, self.model)
