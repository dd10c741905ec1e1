"""What the rest of the watchdog may ask of an engine's probes."""

from typing import Protocol

from .reads import Corruption, ReadCounts


class Probes(Protocol):
    @property
    def corruption(self) -> Corruption | None:
        """The confirmed fault, until enough sound reads have shown that it is gone."""

    @property
    def unavailable(self) -> str | None:
        """Why this engine is not probed, as a sentence. None if it is."""

    def tally(self, since: float) -> ReadCounts:
        """The reads since this reading of `time.monotonic`, as far as they are remembered."""

    def resume(self, corruption: Corruption) -> None:
        """Take over a fault that an earlier process found. It lasts until sound reads end it."""

    async def burst(self) -> ReadCounts:
        """Run a bounded burst now, or join the one under way, and return its reads.

        `corruption` is up to date when it returns. If a burst has only just run, its reads are
        returned again. The tally is empty if the engine cannot be probed now.
        """
