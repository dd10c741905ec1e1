"""The roles that the engines last told a watchdog, which stand until they have answered again."""

from contextlib import suppress
from pathlib import Path

from ..common.errors import UserError
from ..engine.roles import Role
from ..store.reader import Store


def stored_roles(state_dir: Path) -> dict[str, Role]:
    with suppress(UserError), Store.open(state_dir) as store:
        epochs = filter(None, map(store.epoch_at, store.engines()))
        modes = {epoch.engine: epoch.arguments.get("disaggregation_mode") for epoch in epochs}
        return {name: Role(str(m)) for name, m in modes.items() if m in (Role.PREFILL, Role.DECODE)}
    return {}
