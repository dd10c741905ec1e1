"""Says that a corruption overlaps the responses that are compared, since their text hides it."""

from ...store.reader import Store
from ...store.records import IncidentKind

_LOOKED_AT = 200
BY_TEXT_ALONE = "By their text alone, which does not show the corruption: "


def corruption_during(store: Store, engine: str, since: float) -> str | None:
    """A few sentences on the latest corruption that lasted beyond `since`, if there is one."""
    epoch = store.epoch_at(engine)
    engines = {engine, *(epoch.behind if epoch else ())}
    for found in store.incidents(_LOOKED_AT):
        ended = found.resolved_at
        if (
            found.kind is IncidentKind.CORRUPTION
            and found.engine in engines
            and (ended or since) >= since
        ):
            state = "was corrupt during part of this time" if ended else "is corrupt"
            return (
                f"Engine {found.engine} {state}, so answers that look clean may be wrong. "
                f"{found.reason} `sglang-watchdog affected {found.id}` lists those exposed."
            )
    return None
