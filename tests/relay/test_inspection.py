"""Inspection may fail or lag, and the traffic never notices."""

import gc

import pytest

from sglang_watchdog.inspection.degeneration.detector import DegenerationDetector
from sglang_watchdog.relay.attempt import Attempt
from sglang_watchdog.relay.http.request_parser import RequestParser
from sglang_watchdog.relay.http.upstream_connection import UpstreamConnection
from sglang_watchdog.relay.inspection_queue import pace
from sglang_watchdog.relay.turn.generation import Generation
from support.judging import chat_body, chat_stream, content_of, pieces
from support.raw_engine import LAST_CHUNK, STREAM_HEAD, chunk, reply
from support.relay import Relay
from support.waiting import eventually

TEXT = "One <b>two</b> three FAULT four five."
SKIPPED = "responses_not_inspected_total"


@pytest.mark.parametrize("repair", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_fault_in_inspection_is_counted_and_never_touches_the_traffic(
    monkeypatch, repair, stream
):
    def feed(_, text):
        if "U" in text:
            raise RuntimeError("a bug")

    monkeypatch.setattr(DegenerationDetector, "feed", feed)
    answer = (
        [STREAM_HEAD, *map(chunk, pieces(chat_stream(TEXT), [300])), LAST_CHUNK]
        if stream
        else [reply(chat_body(TEXT))]
    )
    async with Relay(answer, repair=repair) as relay:
        body = (await relay.post()).content
        assert content_of(body) == TEXT if stream else body == chat_body(TEXT)
        await eventually(lambda: relay.metric(SKIPPED, reason="inspection_error") == 1)


async def test_when_inspection_cannot_keep_up_traffic_wins():
    data = chat_stream(" ".join(map(str, range(3000))))
    async with Relay([STREAM_HEAD + chunk(data) + LAST_CHUNK], inspection_backlog=1) as relay:
        assert (await relay.post()).content == data
        await eventually(lambda: relay.metric(SKIPPED, reason="overload") == 1)


@pytest.mark.parametrize("repair", [False, True])
async def test_finished_requests_are_freed_without_the_garbage_collector(repair):
    def alive():
        kinds = (RequestParser, UpstreamConnection, Generation, Attempt)
        return sum(type(each) in kinds for each in gc.get_objects())

    gc.collect()
    before = alive()
    gc.disable()
    try:
        async with Relay([reply(chat_body("Hi"))], repair=repair) as relay:
            await relay.post()
            assert alive() > before
        await eventually(lambda: alive() == before)
    finally:
        gc.enable()


def test_inspection_rests_between_short_slices_until_it_falls_behind():
    assert pace(1, 1)[0] < pace(30, 1)[0] < pace(9000, 100)[0] <= 0.0005 < pace(9000, 8000)[0]
    assert pace(1, 1)[1] > 0 and pace(9000, 100)[1] == 0
