"""Engines that restart together."""

from collections.abc import Collection

from .settings import RecoverySettings


def check_groups(settings: RecoverySettings, engines: Collection[str]) -> None:
    for group in settings.groups:
        for name in group:
            if name not in engines:
                known = ", ".join(engines)
                raise ValueError(f"recovery.groups names {name}, but the engines are {known}")


def group_of(settings: RecoverySettings, engine: str) -> tuple[str, ...]:
    """The engines that restart with this one, itself included, in their order."""
    return next((group for group in settings.groups if engine in group), (engine,))
