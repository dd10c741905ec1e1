"""Reads from an engine's health which of its ranks requests may leave. No I/O."""

from ..checks.health.assessment import Assessment, RankAssessment, State
from ..relay.backends.diversion import StalledPart


def stall_of(assessment: Assessment, move_after: float) -> StalledPart:
    def is_stalled(found: Assessment | RankAssessment) -> bool:
        long_enough = found.state is State.SUSPECT and found.stalled_for >= move_after
        return long_enough or found.state is State.WEDGED

    ranks = assessment.ranks
    stalled = frozenset(rank.dp_rank for rank in ranks if is_stalled(rank))
    whole = len(stalled) == len(ranks) and is_stalled(assessment)
    others_flow = all(rank.dp_rank in stalled or rank.state is State.HEALTHY for rank in ranks)
    return StalledPart(whole, stalled, others_flow)
