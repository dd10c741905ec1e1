"""The roles that a server can have in a deployment."""

from enum import StrEnum


class Role(StrEnum):
    REGULAR = "regular"
    PREFILL = "prefill"
    DECODE = "decode"
    ROUTER = "router"

    @property
    def is_disaggregated(self) -> bool:
        """Whether it is a prefill server or a decode server."""
        return self in (Role.PREFILL, Role.DECODE)


SERVER_ROLES = (Role.PREFILL, Role.DECODE, Role.REGULAR)
"""Those that an engine behind a router can have."""
