"""Which engines of a configuration stand behind which router."""

from collections.abc import Mapping

from ...engine.roles import Role
from .model import Config


def behind_router(peers: tuple[str, ...] | None, roles: Mapping[str, Role]) -> tuple[str, ...]:
    """Its `peers`, or else the prefill and decode servers, or else all engines but routers."""
    servers = [name for name, role in roles.items() if role is not Role.ROUTER]
    if peers is not None:
        return tuple(name for name in servers if name in peers)
    return tuple([name for name in servers if roles[name].is_disaggregated] or servers)


def engines_behind(config: Config, learnt: Mapping[str, Role] = {}) -> dict[str, tuple[str, ...]]:
    """For each router. `learnt` has the roles that engines told, and outranks the settings."""
    roles = {engine.name: learnt.get(engine.name, engine.role) for engine in config.engines}
    routers = (engine for engine in config.engines if engine.role is Role.ROUTER)
    return {router.name: behind_router(router.peers, roles) for router in routers}
