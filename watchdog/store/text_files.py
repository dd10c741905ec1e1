"""The files that may hold text: captures and log lines.

The database holds no such text, so none survives in its free pages or log once these are deleted.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CAPTURES = "captures"
LOGS = "logs"
CAPTURE_ID = re.compile(r"cap-[0-9a-f]{10}")

_OURS = re.compile(r"(cap-[0-9a-f]{10}|inc-[0-9a-f]{10}\.[0-9]+)\.json(\.part)?")


def capture_path(state_dir: Path, capture_id: str) -> Path:
    return state_dir / CAPTURES / f"{capture_id}.json"


def log_path(state_dir: Path, incident_id: str, slot: int) -> Path:
    return state_dir / LOGS / f"{incident_id}.{slot}.json"


def listed(state_dir: Path, folder: str) -> Iterator[os.DirEntry[str]]:
    """Yield the watchdog's own files in a folder, including partly written ones.

    This runs every minute, and a list of ten thousand paths would take megabytes.
    """
    with suppress(FileNotFoundError), os.scandir(state_dir / folder) as entries:
        yield from (entry for entry in entries if _OURS.fullmatch(entry.name))
