"""TLS between watchdogs, and between a watchdog and its commands."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from .setting_types import Section


class TlsSettings(Section):
    cert: Path | None = None
    """A PEM certificate with its chain. With it, the admin and worker listeners speak only TLS."""
    key: Path | None = None
    """Its private key, in PEM and without a password."""
    ca: Path | None = None
    """The PEM certificates that a watchdog's own is checked against; unset, the system's."""
    server_name: str | None = None
    """The name that a watchdog's certificate must have; unset, the address that it is asked at."""

    @model_validator(mode="after")
    def _is_a_pair(self) -> Self:
        if (self.cert is None) != (self.key is None):
            raise ValueError("give both cert and key, or neither")
        return self
