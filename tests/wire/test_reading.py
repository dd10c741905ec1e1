"""Bytes to deltas, for input that real engines and proxies write but the simulator does not."""

import gzip
import json

import pytest

from sglang_watchdog.wire.chat import ChatReader
from sglang_watchdog.wire.compression import Inflater
from sglang_watchdog.wire.decoding import MAX_DOCUMENT, TooLarge
from sglang_watchdog.wire.deltas import Text, Usage
from sglang_watchdog.wire.messages import MessagesReader
from sglang_watchdog.wire.sse import Splitter
from support.judging import event


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_frames_are_the_same_wherever_a_line_ending_is_split(line_end):
    frames = b"event: a\ndata: 1\n\ndata: 2\n\n"
    data = frames.replace(b"\n", line_end)
    for at in range(len(data)):
        splitter = Splitter()
        assert splitter.feed(data[:at]) + splitter.feed(data[at:]) == frames


def test_calls_that_share_an_index_are_told_apart_by_their_ids():
    calls = [{"index": 0, "id": id_, "function": {"name": "read"}} for id_ in "aab"]
    deltas = ChatReader().frames(b"".join(event({"tool_calls": [call]}) for call in calls))
    assert [delta.index for delta in deltas] == [0, 0, 1]


def test_json_that_only_python_accepts_is_read():
    frame = event({"content": "a"}).replace(b'"logprobs":null', b'"logprobs":-Infinity')
    assert ChatReader().frames(frame) == [Text(0, "a")]


def test_a_body_that_inflates_without_end_is_given_up():
    with pytest.raises(TooLarge):
        for _ in Inflater("gzip").feed(gzip.compress(bytes(2 * MAX_DOCUMENT))):
            pass


def test_the_prompt_of_a_message_includes_the_tokens_that_were_stored_in_the_cache():
    usage = {"input_tokens": 1, "cache_creation_input_tokens": 20, "cache_read_input_tokens": 300}
    body = json.dumps({"content": [], "usage": usage}).encode()
    assert Usage(321, 300) in MessagesReader().whole(body)
