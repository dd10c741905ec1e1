"""Seeded damage to what is read for a capture's ids, and to a request that gets a salt."""

import gzip
import json
from random import Random

import pytest

from sglang_watchdog.common.traffic import Opening
from sglang_watchdog.store import references
from sglang_watchdog.wire import cache_salt
from sglang_watchdog.wire.response_ids import MAX_IDS, response_ids
from sglang_watchdog.wire.routes import ApiFormat
from support.clients import WITH_TOOLS
from support.fuzzing import damaged, misshapen

NAMED = {"id": "東京-1", "other": [1]}
ENVELOPES = [NAMED, {"message": NAMED}, {"response": NAMED}, [{"meta_info": NAMED}] * 9]
SALTS = {"cache_salt", "extra_key"}


def broken_versions(document, rng, count=300):
    for _ in range(count):
        yield json.dumps(misshapen(document, rng)).encode()
        yield damaged(json.dumps(document, ensure_ascii=False).encode(), rng)


@pytest.mark.parametrize("envelope", ENVELOPES)
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_broken_response_has_a_few_ids_or_none(envelope, is_stream):
    rng = Random(0)
    for body in broken_versions(envelope, rng):
        plain = b"data: %b\n\n" % body if is_stream else body
        packed = {b"content-encoding": b"gzip"}, damaged(gzip.compress(plain, mtime=0), rng)
        for headers, data in ({}, plain), packed:
            opening = Opening(headers, is_stream)
            opening.add(data)
            found = response_ids(opening)
            assert len(found) <= MAX_IDS and all(map(references.digest, found))


def test_a_broken_traceparent_has_a_whole_trace_id_or_none():
    rng, valid = Random(0), b"00-%b-%b-01" % (b"4b" * 16, b"f0" * 8)
    for _ in range(1000):
        header = damaged(valid, rng).decode("latin-1")
        assert len(references.trace_id(header) or "4b" * 16) == 32 and references.digest(header)


def without_salts(body):
    """The other fields, or None if the body is no JSON object."""
    text = body.decode(errors="replace")
    try:
        return {name: value for name, value in json.loads(text).items() if name not in SALTS}
    except (ValueError, AttributeError):
        return None


@pytest.mark.parametrize("own", [{}, {"cache_salt": "mine"}, {"extra_key": ["a", "b"]}])
def test_a_salt_changes_nothing_else_in_a_request_however_broken(own):
    rng, header = Random(0), cache_salt.new_salt().encode()
    for body in broken_versions(WITH_TOOLS | own, rng):
        results = [
            cache_salt.under_salt(body, api, cache_salt.new_salt())
            for api in (ApiFormat.CHAT, ApiFormat.GENERATE)
        ]
        results += [cache_salt.outgoing(body, each).body for each in (header, damaged(header, rng))]
        for salted in filter(None, results):
            assert without_salts(salted) == without_salts(body)
