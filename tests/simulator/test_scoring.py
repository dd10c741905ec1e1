"""Without a fault, the simulator's model must give a probe no reason to call it wrong."""

from random import Random

import pytest

from sglang_watchdog.simulator.scoring import score

NOTHING = range(0)


def repetitive_words(random):
    """So few different words that pairs recur, as they do in a long probe."""
    return random.choices("abcd.", k=random.randrange(2, 30))


@pytest.mark.parametrize("seed", range(3))
def test_later_words_do_not_change_the_logprob_of_an_earlier_one(seed):
    random = Random(seed)
    for _ in range(300):
        words, more = repetitive_words(random), repetitive_words(random)
        alone, _ = score(words, 0, 0, NOTHING, NOTHING)
        followed, _ = score(words + more, 0, 0, NOTHING, NOTHING)
        assert followed[: len(alone)] == alone


@pytest.mark.parametrize("seed", range(3))
def test_prefill_scores_a_generated_word_as_decode_did(seed):
    random = Random(seed)
    for _ in range(300):
        words = repetitive_words(random)
        _, generated = score(words, 0, 5, NOTHING, NOTHING)
        answer = [word for _, word in generated]
        scored, _ = score(words + answer, len(words) - 1, 0, NOTHING, NOTHING)
        assert scored == generated
