"""What is wrong with an engine that still serves, and which remedies fit that. No I/O."""

from dataclasses import dataclass

from ...checks.cache.reads import Fault
from ..settings import RecoverySettings, Remedy

_OUTSIDE_THE_CACHE = (Fault.TRANSFER, Fault.COMPUTATION)
_CACHE_REMEDIES = (Remedy.FLUSH_CACHE, Remedy.BYPASS_CACHE)
_FITTING = {
    Fault.CACHE: (*_CACHE_REMEDIES, Remedy.CAP_CONCURRENCY, Remedy.RESTART),
    Fault.COMPUTATION: (Remedy.CAP_CONCURRENCY, Remedy.RESTART),
    Fault.TRANSFER: (Remedy.CAP_CONCURRENCY,),
    # The probes have not seen it, so they could not check a remedy either.
    Fault.KV_CANARY: (),
}


@dataclass(frozen=True, slots=True)
class Trouble:
    """A leak spike, a corruption, or both. Each remedy is tried once while either lasts."""

    since: float
    spiking: bool = False
    fault: Fault | None = None
    """That of this engine's corruption."""
    fault_behind: Fault | None = None
    """That of an engine behind this router, which has remedies of its own."""
    in_force: frozenset[Remedy] = frozenset()
    holding: str | None = None
    """Set while a remedy is being checked or has helped, to the sentence that says so."""
    refuted: bool = False
    """The last remedy has been shown not to help."""
    at_router: bool = False

    @property
    def name(self) -> str:
        return "leak spike" if self.spiking else "corruption"

    def fits(self, remedy: Remedy, settings: RecoverySettings) -> bool:
        if remedy is Remedy.RESTART and self.at_router:
            return False  # It computes nothing, so its restart would cure nothing.
        if self.spiking:
            elsewhere = (self.fault or self.fault_behind) in _OUTSIDE_THE_CACHE
            return not (elsewhere and remedy in _CACHE_REMEDIES)
        # Probes are on by default, and find faults in an engine whose responses all look clean.
        # Whoever listed `restart` for leak spikes has not agreed to a restart on that evidence.
        allowed = remedy is not Remedy.RESTART or settings.restart_on_corruption
        return allowed and self.fault is not None and remedy in _FITTING[self.fault]

    def why_no_more(self, settings: RecoverySettings) -> str:
        """What on-call should know when no remedy is left to try."""
        unfit = [each for each in settings.spike_remedies if not self.fits(each, settings)]
        if not unfit:
            return f"Every remedy for the {self.name} has been tried."
        sentences = []
        if len(unfit) < len(settings.spike_remedies):
            sentences.append(f"Every remedy that fits the {self.name} has been tried.")
        if self.at_router and Remedy.RESTART in unfit:
            sentences.append("A router is not restarted for this; restart its engines by hand.")
            unfit.remove(Remedy.RESTART)
        fault = self.fault or self.fault_behind
        if useless := [each for each in unfit if fault and each not in _FITTING[fault]]:
            sentences.append(f"A {fault} fault is not cured by {' or '.join(useless)}.")
        if len(useless) < len(unfit):
            sentences.append("A restart for it needs recovery.restart_on_corruption.")
        return " ".join(sentences)
