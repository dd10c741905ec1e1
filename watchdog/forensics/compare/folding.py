"""Joins a router's epochs, so that restarting several servers for one change reads as one."""

from collections.abc import Container, Sequence

from msgspec.structs import replace

from ...store.epochs import changes
from ...store.records import Epoch


def fold(epochs: Sequence[Epoch], keep: Container[int | None]) -> list[Epoch]:
    """Fold each of a router's epochs into the next, unless it is the first, the last or in `keep`.

    An epoch that others were folded into has their notes, and all changes since the one before.
    """
    shown: list[Epoch] = []
    folded: list[Epoch] = []
    for epoch in epochs:
        if shown and epoch.behind and epoch.id not in keep and epoch is not epochs[-1]:
            folded.append(epoch)
        elif folded:
            notes = "; ".join(each.note for each in (*folded, epoch) if each.note)
            shown.append(replace(epoch, changes=changes(shown[-1], epoch), note=notes or None))
            folded = []
        else:
            shown.append(epoch)
    return shown
