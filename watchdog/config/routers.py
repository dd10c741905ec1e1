"""Which engines of a configuration stand behind which router."""

from ..engine.roles import Role
from .model import Config


def engines_behind(config: Config) -> dict[str, tuple[str, ...]]:
    """For each router, its `peers` or else all engines. A router is never behind another."""
    servers = [engine.name for engine in config.engines if engine.role is not Role.ROUTER]
    return {
        router.name: tuple(name for name in servers if router.peers is None or name in router.peers)
        for router in config.engines
        if router.role is Role.ROUTER
    }
