"""What `replay` and `bisect` both take from their options."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..common.errors import UserError
from ..common.setting_types import check_url
from ..service.config.model import Config
from ..service.config.proofs import stored_proofs
from .options import option, seconds

if TYPE_CHECKING:
    from ..forensics.trials.sender import EngineAccess

MaxTokens = Annotated[int, typer.Option(min=1, help="For the built-in workload.")]
Timeout = Annotated[str, option("DURATION", "For each request.")]


def engine_access(settings: Config, timeout: str, state_dir: Path | None) -> "EngineAccess":
    from ..forensics.trials.sender import EngineAccess

    key, proofs = settings.engines[0].api_key, stored_proofs(settings, state_dir)
    limit = seconds(timeout, "--timeout")
    return EngineAccess(key.get_secret_value() if key else None, limit, settings.inspection, proofs)


def base_url(url: str, flag: str) -> str:
    try:
        return check_url(url).rstrip("/").removesuffix("/v1")
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from None


def confirm(yes: bool) -> None:
    if not yes and sys.stdin.isatty():
        typer.confirm("Go on?", abort=True, err=True)
