"""Whether a fallback may be used, and from which ranks requests may leave."""

from dataclasses import replace

import pytest

from sglang_watchdog.checks.fallback import model_problem
from sglang_watchdog.checks.health.assessment import Assessment, HealthReason, RankAssessment, State
from sglang_watchdog.engine.client import Identity
from sglang_watchdog.engine.roles import Role
from sglang_watchdog.relay.backends.diversion import StalledPart
from sglang_watchdog.service.relay_director import stall_of

OWN = Identity(
    Role.REGULAR, "chat", "deepseek-ai/DeepSeek-V4-Flash", True, True, ("v4", "v4"), 8192
)


@pytest.mark.parametrize(
    ("other", "says"),
    [
        (Identity(Role.REGULAR, "chat", "/models/deepseek-v4-flash/"), None),
        (Identity(Role.REGULAR, "chat", "/models/Qwen3"), "It has loaded 'Qwen3'"),
        (Identity(Role.REGULAR, "v4", OWN.model_path), "It serves its model as 'v4'"),
        (replace(OWN, parsers=(None, "v4")), "Its tool-call or reasoning parser differs"),
        (replace(OWN, context_length=4096), "It takes 4096 tokens"),
        (replace(OWN, context_length=9000), None),
        (Identity(Role.DECODE, "chat", OWN.model_path), "It is a decode server"),
    ],
)
def test_the_fallback_must_serve_the_same_model(other, says):
    problem = model_problem(OWN, other)
    assert problem is None if says is None else problem.startswith(says)
    assert model_problem(None, other)


def stall(state, *ranks, stalled_for=7.0):
    found = {"reason": HealthReason.NO_PROGRESS, "summary": "", "stalled_for": stalled_for}
    each = tuple(RankAssessment(number, rank, **found) for number, rank in enumerate(ranks))
    return stall_of(Assessment(state, ranks=each, **found), move_after=6.0)


def test_requests_leave_only_a_stall_without_a_cause():
    busy, healthy, suspect = State.BUSY, State.HEALTHY, State.SUSPECT
    assert stall(suspect, suspect).whole
    assert not stall(suspect, suspect, stalled_for=5).ranks
    assert not stall(busy, busy, stalled_for=500).ranks and not stall(busy, busy).whole
    assert stall(suspect, healthy, suspect) == StalledPart(False, frozenset({1}), others_flow=True)
    assert stall(suspect, busy, suspect) == StalledPart(False, frozenset({1}), others_flow=False)
