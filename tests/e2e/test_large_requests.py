"""What the product keeps of large requests. `bench.large_requests` has the full sizes."""

import pytest

from support.clients import block, dsml
from support.large_requests import (
    REST,
    agent_request,
    crowd,
    cut_streams,
    is_salvaged,
    prose,
    with_bulk,
)

pytestmark = pytest.mark.slow
MB = 1_000_000


@pytest.mark.parametrize("mode", ["observe", "repair"])
def test_streams_that_are_cut_take_at_most_twice_their_prompts(mode):
    grown, answers = cut_streams(60, 2 * MB, 1000, mode)
    assert all(REST.encode() in answer for answer in answers)
    assert grown < 2 * 60 * 2 * MB


def test_a_field_of_very_many_values_is_not_decoded():
    fields = b'"metadata": %b', b'"stop": %b', b'"user": %b', b'"other": {"a": %b}'
    for field in fields:
        grown, (answer,) = crowd([with_bulk(field, 20 * MB)], "1GiB")
        assert grown < 4 * 20 * MB and is_salvaged(answer)


@pytest.mark.parametrize("field", [b'"input": %b', b'"tool_choice": {"name": "other", "a": %b}'])
def test_nor_is_one_that_could_forbid_the_call_and_then_none_is_made(field):
    grown, (answer,) = crowd([with_bulk(field, 20 * MB)], "1GiB")
    assert grown < 4 * 20 * MB and b"DSML" in answer


def test_past_keep_total_a_leak_is_still_salvaged():
    grown, answers = crowd([agent_request(prose(3 * MB))] * 100, "8MB")
    assert all(map(is_salvaged, answers))
    assert grown < 100 * 3 * MB * 2 / 3


@pytest.mark.parametrize("where", [0, MB, 2 * MB])
def test_past_keep_total_a_call_from_the_prompt_is_still_not_made(where):
    text = prose(2 * MB)
    page = text[:where] + block(dsml("read", path="notes.txt")) + text[where:]
    _, answers = crowd([agent_request(page)] * 4, "1MB")
    assert all(b"DSML" in answer and b'"tool_calls":[' not in answer for answer in answers)
