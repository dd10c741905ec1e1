"""The responses that the previous process judged, while they are still in the spike window.

They keep the status in step with the store after a restart. No spike is decided on them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from ..store.reader import GroupCount, Selection, Store

_BUCKETS = 300


@dataclass(frozen=True, slots=True)
class EarlierResponses:
    all: Sequence[GroupCount] = ()
    tools: Sequence[GroupCount] = ()

    @classmethod
    def read(cls, store: Store, engine: str, window: float, until: float) -> Self:
        where, step = Selection(engine, until - window, until), window / _BUCKETS
        return cls(store.series(step, where), store.series(step, replace(where, min_tools=1)))

    def since(self, moment: float, *, tools_only: bool = False) -> GroupCount:
        kept = [each for each in (self.tools if tools_only else self.all) if each.key >= moment]
        return GroupCount(moment, sum(each.bad for each in kept), sum(each.total for each in kept))
