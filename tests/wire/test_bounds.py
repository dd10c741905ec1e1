"""How many values a request has, and when two requests are the same."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_watchdog.wire.density import MAX_VALUES, is_dense
from sglang_watchdog.wire.fingerprint import fingerprint
from support.clients import CHAT, HELLO


@pytest.mark.slow
@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.text('\\"{[:,a', min_size=1, max_size=9), st.integers(0, 5))
def test_only_what_stands_outside_strings_makes_a_request_dense(unit, shift):
    text = "a" * shift + unit * (3 * MAX_VALUES)
    assert not is_dense(json.dumps({"text": text, "few": [{}] * 1000}).encode())
    assert is_dense(json.dumps({"text": text, "many": [{}] * MAX_VALUES}).encode())


def test_a_prompt_of_a_million_token_ids_can_be_read():
    assert not is_dense(json.dumps({"input_ids": list(range(1_000_000))}).encode())


def test_the_fingerprint_goes_by_what_is_computed():
    def of(request, path=CHAT, **spelling):
        return fingerprint(path, json.dumps(request, **spelling).encode())

    request = HELLO | {"stop": ["é"], "max_tokens": 5}
    same = dict(reversed(request.items())) | {"user": "a", "rid": "1", "stream": True, "n": None}
    assert of(request) == of(same, indent=2, ensure_ascii=False)
    others = of(request | {"max_tokens": 6}), of(request, "/v1/messages"), of(HELLO), of([1])
    assert len({of(request), *others}) == 5
