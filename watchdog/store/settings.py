"""The `captures` section: how much is stored, and for how long."""

from pydantic import Field

from ..common.setting_types import PositiveDuration, Section, Size


class CaptureSettings(Section):
    keep_text: bool = True
    """Whether output, tools and the engine's log lines are stored, and prompts held at all."""
    keep_prompts: bool = False
    """Whether bad responses' prompts are written to disk. If not, the last few stay in memory."""
    max_size: Size = Size(256 * 2**20)
    """The most that all captures together take on disk; 0 keeps none."""
    max_age: PositiveDuration = 7 * 86400.0
    """Older captures and stored log lines are deleted."""
    max_rows: int = Field(2_000_000, ge=0)
    """The most per-response rows that are kept, at about 70 bytes each."""
    max_row_age: PositiveDuration = 30 * 86400.0
    """Older per-response rows are deleted."""
    client_header: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]{1,100}$")
    """The header that names the client for `compare --by client`; without it, the `user` field."""
