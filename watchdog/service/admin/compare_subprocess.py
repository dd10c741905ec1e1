"""Runs `compare` and `report` for the status page, or a spike's page, in a process of their own.

Either takes seconds of CPU. In a thread, it would hold the GIL and delay relayed tokens.
"""

import json
import subprocess
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...common.errors import Unavailable, UserError
from ...forensics.compare.queries import compare_by
from ...forensics.report.document import write_report
from ...store.reader import Store

TIME_LIMIT = 60.0


class Comparer:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._one_at_a_time = threading.Lock()

    def ask(
        self, engine: str | None, by: str, since: float | None = None, **epochs: int | None
    ) -> dict[str, Any]:
        """Run one comparison and block until it ends. Raises `UserError` or `Unavailable`."""
        return self._run("compare", {"engine": engine, "by": by, "since": since, **epochs})

    def report(self, identifier: str) -> dict[str, Any]:
        """The bug report, without prompts. One on bad responses includes a comparison."""
        return self._run("report", {"given": identifier})

    def _run(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        question = json.dumps([str(self._state_dir), name, arguments]).encode()
        if not self._one_at_a_time.acquire(timeout=TIME_LIMIT):
            raise Unavailable("other comparisons are under way")
        try:
            # With -P, nothing is imported from the working directory.
            command = [sys.executable, "-P", "-m", __name__]
            done = subprocess.run(
                command, input=question, capture_output=True, timeout=TIME_LIMIT, check=True
            )
        except (OSError, subprocess.SubprocessError) as error:
            raise Unavailable(f"{_why(error)}; try `sglang-watchdog {name}`") from None
        finally:
            self._one_at_a_time.release()
        answer: dict[str, Any] = json.loads(done.stdout)
        if "error" in answer:
            raise UserError(answer["error"])
        return answer


def _why(error: OSError | subprocess.SubprocessError) -> str:
    if isinstance(error, OSError):
        return f"its process could not start: {error.strerror}"
    if isinstance(error, subprocess.CalledProcessError):
        return f"its process ended with status {error.returncode}"
    return f"it took more than {TIME_LIMIT:g} s"


def _answer(state_dir: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        with Store.open(Path(state_dir)) as store:
            if name == "report":
                return asdict(write_report(store, **arguments))
            return compare_by(store, **arguments).to_json()
    except UserError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    json.dump(_answer(*json.load(sys.stdin)), sys.stdout)
