"""Finds a call that the model has made over and over, up to its token limit. No I/O."""

from collections import defaultdict
from collections.abc import Mapping

from ..markup.salvage import call_key
from ..output import Call

_LONGEST_CYCLE = 4
_REPEATS = 8


def repeated_calls(calls: Mapping[int, Call]) -> list[list[int]]:
    """The indexes of each call that is repeated so often. A few equal calls may well be meant."""
    alike = defaultdict(list)
    for index, call in calls.items() if len(calls) >= _REPEATS else ():
        alike[call_key(call)].append(index)
    # The limit may have cut the last call. Any other new one shows that the repeats had ended.
    last_whole = sorted(calls)[-2] if alike else None
    if not any(last_whole in each and len(each) > 1 for each in alike.values()):
        return []
    # A step that follows each of many different calls, such as a commit, is no loop.
    return [
        indexes
        for indexes in alike.values()
        if len(indexes) >= _REPEATS
        and sum(indexes[0] < others[0] < indexes[-1] for others in alike.values()) < _LONGEST_CYCLE
    ]
