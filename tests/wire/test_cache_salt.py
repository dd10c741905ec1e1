import json

import pytest

from sglang_watchdog.wire.cache_salt import (
    MAX_PARSED,
    new_salt,
    outgoing,
    own_salt,
    under_salt,
    with_fresh_salt,
)
from sglang_watchdog.wire.routes import ApiFormat

SALT = b"watchdog-" + b"0f" * 16
PLAIN = b'{"model": "m", "temperature": 0.10, "stop": null}'


def bypassing(body, api):
    return under_salt(body, api, new_salt())


def test_a_fresh_salt_is_new_each_time_and_goes_into_the_header_too():
    first, second = (with_fresh_salt(b'{"n": 1, "cache_salt": "mine"}') for _ in range(2))
    assert own_salt(first) != own_salt(second)
    assert json.loads(first) == {"n": 1, "cache_salt": own_salt(first).decode()}
    assert outgoing(first, None) == outgoing(first, SALT) == (first, own_salt(first))


@pytest.mark.parametrize("body", [PLAIN, b'{"cache_salt": null}', b'{"a": {"cache_salt": "x"}}'])
def test_a_salt_that_the_router_dropped_is_put_back(body):
    sent = outgoing(body, SALT + b" ").body
    assert json.loads(sent) == json.loads(body) | {"cache_salt": SALT.decode()}


@pytest.mark.parametrize(
    ("body", "header"),
    [
        (PLAIN, None),
        (b'{"cache_salt":"mine"}', None),
        (b'{"tools": [{"cache_salt":"%b"}]}' % SALT, None),
        (b'{"cache_salt": "mine"}', SALT),
        (b'{"cache_salt": ["mine", "too"]}', SALT),
        (PLAIN, b"another-tenant"),
        (PLAIN, SALT + b'", "n": "9'),
        (b"[1]", SALT),
        (b"\x1f\x8b", SALT),
    ],
)
def test_any_other_request_passes_as_it_is(body, header):
    assert outgoing(body, header) == (body, None)


@pytest.mark.parametrize(
    "body",
    [
        PLAIN,
        b'\xef\xbb\xbf \r\n{ "a": NaN}',
        b'{"a": 1e400, "cache_salt": "mine"}',
        b'{"tools": [{"cache_salt": "a property"}]}',
        rb'{"text": "\"cache_salt\": 1"}',
    ],
)
def test_a_bypass_changes_nothing_but_the_salt(body):
    first, second = (bypassing(body, ApiFormat.CHAT) for _ in range(2))
    assert own_salt(first) != own_salt(second)
    sent = json.loads(first, object_pairs_hook=list, parse_constant=str, parse_float=str)
    given = json.loads(body, object_pairs_hook=list, parse_constant=str, parse_float=str)
    others = [pair for pair in given if pair[0] != "cache_salt"]
    assert sent == [("cache_salt", own_salt(first).decode()), *others]


def test_generate_gets_the_field_that_the_router_keeps_too():
    sent = json.loads(bypassing(b'{"text": "a", "extra_key": "mine"}', ApiFormat.GENERATE))
    assert sent["extra_key"] == sent["cache_salt"] != "mine"


def test_the_prompts_of_a_batch_keep_their_salts_apart():
    body = b'{"prompt": ["a", "a"], "cache_salt": ["one", "two"]}'
    salts = [json.loads(bypassing(body, ApiFormat.COMPLETIONS))["cache_salt"] for _ in range(2)]
    assert len({*salts[0], *salts[1], "one", "two"}) == 6


def test_a_large_body_is_salted_without_being_parsed():
    rest = b'"text": "' + b"x" * MAX_PARSED  # No parser would take this.
    assert bypassing(b"{" + rest, ApiFormat.CHAT).endswith(b'",' + rest)
    assert bypassing(b'{"cache_salt": "mine", ' + rest + b'"}', ApiFormat.CHAT) is None


@pytest.mark.parametrize("body", [b"{}", b"[1]", b"\x1f\x8b", b'{"cache_salt": '])
def test_what_is_no_request_takes_no_salt(body):
    assert bypassing(body, ApiFormat.CHAT) is None
