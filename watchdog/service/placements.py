"""Builds the topology that stands until the engines have told their roles."""

from contextlib import suppress
from pathlib import Path

from ..common.errors import UserError
from ..engine.roles import Role
from ..engine.topology import Placement, Topology
from ..store.reader import Store
from .config.model import Config


def presumed_topology(config: Config, state_dir: Path) -> Topology:
    """An engine has the role in its settings, or else the one that it last told a watchdog."""
    stored, engines = _stored_roles(state_dir), {}
    for own in config.engines:
        role = stored.get(own.name, own.role) if own.role is Role.REGULAR else own.role
        engines[own.name] = Placement(role, own.peers, has_relay=bool(own.listen))
    return Topology(engines)


def _stored_roles(state_dir: Path) -> dict[str, Role]:
    with suppress(UserError), Store.open(state_dir) as store:
        epochs = filter(None, map(store.epoch_at, store.engines()))
        modes = {epoch.engine: epoch.arguments.get("disaggregation_mode") for epoch in epochs}
        return {name: Role(str(m)) for name, m in modes.items() if m in (Role.PREFILL, Role.DECODE)}
    return {}
