import pytest

from sglang_watchdog.common.errors import UserError
from sglang_watchdog.common.rate import Rate
from sglang_watchdog.forensics.replay.conclusion import ReplayOutcome, conclude
from sglang_watchdog.forensics.trials.conditions import Condition, Factor, every_combination

BASE = Condition("http://old", concurrency=80, temperature=1.0)
LEVELS = {
    Factor.CONCURRENCY: [80, 1],
    Factor.CACHE: [True, False],
    Factor.TEMPERATURE: [1.0, 0.0],
    Factor.RANK: [0, 1],
    Factor.UPSTREAM: ["http://old", "http://new"],
}
PLAN = every_combination(BASE, LEVELS)


@pytest.mark.parametrize(
    ("bad", "sentence"),
    [
        (
            lambda c: 30 * (c.concurrency > 60 and c.cache),
            "Only under load and only with the cache: suspect the KV cache.",
        ),
        (lambda c: 30 * (c.concurrency > 60), "Only under load: suspect batching"),
        (lambda c: 40 if c.concurrency > 60 else 5, "More often under load: suspect batching"),
        (lambda c: 30 * (c.concurrency == 1), "Only at the lower concurrency of 1"),
        (lambda c: 30 * (not c.cache), "Only without the cache: suspect prefill"),
        (lambda c: 30 * (c.temperature == 1), "Only at temperature 1: suspect sampling"),
        (lambda c: 30 * (c.temperature == 0), "Only at temperature 0: suspect greedy decoding"),
        (lambda c: 40 * c.rank, "Only on rank 1: suspect that rank's GPUs"),
        (lambda c: 30 * (c.upstream == "http://old"), "Only on http://old: suspect what differs"),
        (lambda c: 30, "Bad under every condition"),
        (lambda c: c.cache * c.rank, "Bad in 0.12% (8 of 6,400), too few to tell"),
        (lambda c: 0, "No bad response in 6,400: the rate is below 0.058% in all, and"),
    ],
)
def test_the_sentence_names_the_factor_and_the_suspect(bad, sentence):
    assert conclude([{c: Rate(bad(c), 200) for c in PLAN}]).sentence.startswith(sentence)


def by_rank(*bad):
    return [{Condition("http://old", rank=rank): Rate(n, 200) for rank, n in enumerate(bad)}]


def test_every_failing_rank_is_named():
    assert conclude(by_rank(0, 40, 30)).sentence.startswith("Only on ranks 1, 2:")
    assert conclude(by_rank(30, 30, 0, 30)).sentence.startswith("Only on ranks 0, 1, 3:")


def test_a_rank_with_one_bad_response_is_not_named_beside_a_failing_one():
    found = conclude(by_rank(0, 40, 1, 0))
    assert found.sentence.startswith("More often on rank 1:")
    assert found.undecided == (Factor.RANK,)


def test_a_few_bad_responses_clear_no_factor():
    alone = Condition("http://old", temperature=1.0)
    found = conclude([{BASE: Rate(6, 100), alone: Rate(5, 100)}])
    assert (found.cleared, found.undecided) == ((), (Factor.CONCURRENCY,))


def test_what_all_conditions_share_is_not_blamed_while_a_factor_is_untested():
    found = conclude([dict.fromkeys(PLAN, Rate(50, 200))], left_out={Factor.RANK: "a router"})
    assert "suspect" not in found.sentence and found.untested == {Factor.RANK: "a router"}


def test_a_rate_that_changes_between_rounds_is_not_blamed_on_what_got_more_requests():
    first, second = (Condition("http://old", rank=rank) for rank in (0, 1))
    calm = {first: Rate(0, 900), second: Rate(0, 100)}
    assert conclude([calm, {first: Rate(50, 100), second: Rate(450, 900)}]).effects == ()


def test_unanswered_conditions_are_not_taken_for_clean():
    assert conclude([{BASE: Rate()}]).outcome is ReplayOutcome.NO_ANSWERS
    found = conclude([{c: Rate(50, 100) if c.rank else Rate() for c in PLAN}])
    assert found.outcome is ReplayOutcome.REPRODUCED and "suspect" not in found.sentence
    assert found.untested == {Factor.RANK: "no request was answered with rank 0"}


def test_every_combination_is_tried_up_to_a_limit():
    assert len(set(PLAN)) == 32
    with pytest.raises(UserError, match="that makes 900 conditions"):
        every_combination(BASE, {Factor.RANK: range(30), Factor.CONCURRENCY: range(30)})
