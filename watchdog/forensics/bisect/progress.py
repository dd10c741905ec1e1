"""The launches of a search so far, kept in a folder so that it can be resumed."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from ...common.errors import UserError
from ...common.private_files import write_private
from .methods import Method
from .search import SearchStep
from .standard import LaunchVerdict, TrialOutcome
from .suspects import Features

_PROGRESS = "progress.json"


class TriedLaunch(Struct, frozen=True, kw_only=True):
    """A launch after the first."""

    step: SearchStep
    verdict: LaunchVerdict
    count: TrialOutcome
    seconds: float
    ignored: list[str] = []
    """The suspects that the engine still ran with, although their flags were changed."""


class SavedProgress(Struct, kw_only=True):
    """What `progress.json` holds. It has no command, key, prompt or answer."""

    fingerprint: str
    version: str | None = None
    features: Features = Features()
    attempts: dict[Method, TrialOutcome] = {}
    """What each method has shown on the unchanged command."""
    first_seconds: float = 0.0
    launches: list[TriedLaunch] = []

    @property
    def method(self) -> Method | None:
        """The method that has reproduced the failure."""
        return next((method for method, count in self.attempts.items() if count.reproduces), None)

    @property
    def seconds(self) -> float:
        return self.first_seconds + sum(launch.seconds for launch in self.launches)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                directory = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, directory)
                fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"another bisect is running in {self.path}") from None
            except OSError as error:
                raise UserError(f"cannot use the folder {self.path}: {error.strerror}") from None
            yield

    def load(self, fingerprint: str) -> SavedProgress:
        """The progress of an interrupted search, or else a new one."""
        file = self.path / _PROGRESS
        try:
            text = file.read_text("utf-8-sig")
            progress = msgspec.json.decode(text, type=SavedProgress)
        except (FileNotFoundError, NotADirectoryError):
            return SavedProgress(fingerprint=fingerprint)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise UserError(f"cannot read {file}: {error}; --fresh starts again") from None
        if progress.fingerprint != fingerprint:
            raise UserError(
                f"{self.path} holds an unfinished search with another command or other options; "
                "give another --folder, or --fresh to discard it"
            )
        return progress

    def save(self, progress: SavedProgress) -> None:
        self.write(_PROGRESS, msgspec.json.encode(progress).decode())

    def finish(self, report: str) -> Path:
        """Write the report and drop the progress, so that the same command starts a new search."""
        file = self.write("report.md", report)
        (self.path / _PROGRESS).unlink(missing_ok=True)
        return file

    def write(self, name: str, text: str) -> Path:
        file = self.path / name
        try:
            write_private(file, text.encode(errors="backslashreplace"))
            return file
        except OSError as error:
            raise UserError(f"cannot write {file}: {error.strerror}") from None
