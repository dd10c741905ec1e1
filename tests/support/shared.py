"""The checkout, and an optional folder beside it with outside data and engine captures."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def shared(relative):
    """Return a path in that folder, or skip the test if the path does not exist."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(
            f"needs ../shared/{Path(relative).parts[0]}, which is not part of the repository"
        )
    return path
