"""The filter of repair mode. It keeps a fault in repair from harming the response."""

from collections.abc import Callable
from functools import partial

from ...common.traffic import RequestMeta
from ..context import RelayContext
from ..inspection_queue import Judged
from ..metrics import SkipReason
from ..repair.base import Repairer
from ..steps import Ending, Step
from .filters import ResponseFilter


class RepairFilter(ResponseFilter):
    repairer: Repairer

    def __init__(self, context: RelayContext, repairer: Repairer, request: bytes) -> None:
        self.repairer = repairer
        self._context = context
        self._request = request
        self._complete = False
        self._crashed = False
        """Repair itself has failed, and the rest of the response passes unchanged."""

    def feed(self, data: bytes) -> Step:
        return Step(data) if self._crashed else self._guarded(partial(self.repairer.feed, data))

    def catch_up(self, batch: bytes) -> Step:
        return self._guarded(partial(self.repairer.catch_up, batch))

    def end(self, *, complete: bool) -> Step:
        self._complete = complete
        if self._crashed:
            return Step()
        return self._guarded(partial(self.repairer.end, complete=complete))

    def ending(self) -> Ending:
        try:
            return Ending(whole=self._complete) if self._crashed else self.repairer.ending()
        except Exception as error:
            return Ending(self._crash(error), whole=self._complete)

    def for_retry(self) -> ResponseFilter:
        return RepairFilter(self._context, self.repairer.for_retry(), self._request)

    def close(self, meta: RequestMeta, then: Judged, *, complete: bool) -> None:
        inspection, final = self._context.inspection, None
        if self._crashed:
            inspection.skip(SkipReason.ERROR)
            then(None)
            return
        try:
            for action in self.repairer.actions:
                self._context.metrics.repairs[action].inc()
            if judgement := self.repairer.judgement:
                final = inspection.conclude(judgement, self._request, meta)
        except Exception as error:
            inspection.fault(error)
        then(final)

    def _guarded(self, work: Callable[[], Step]) -> Step:
        try:
            return work()
        except Exception as error:
            return Step(self._crash(error))

    def _crash(self, error: Exception) -> bytes:
        """Count the fault, and return what repair held, so that nothing is lost."""
        self._crashed, self.repairer.judgement = True, None
        self._context.inspection.fault(error)
        return self.repairer.abandon()
