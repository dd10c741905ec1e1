"""One empty answer is clean. Many, close together, are not."""

import pytest

from sglang_watchdog.api import inspect_response
from sglang_watchdog.inspection.judge.empty_answers import EmptyAnswers
from support.clients import CHAT, HELLO
from support.judging import chat_body
from support.raw_engine import reply
from support.relay import Relay
from support.waiting import eventually


@pytest.mark.parametrize(
    ("answers", "verdicts"),
    [("-------", "....sss"), ("-a-a-a-a-a", "........s."), ("-aa" * 8, "." * 24)],
)
def test_an_empty_answer_is_bad_once_half_of_the_last_ten_were_empty(answers, verdicts):
    recent = EmptyAnswers()
    judged = [inspect_response(chat_body(answer.strip("-")), HELLO) for answer in answers]
    assert "".join(".s"[recent.rejudge(each).bad] for each in judged) == verdicts


async def test_the_relay_counts_them():
    async with Relay([reply(chat_body(""), b"Content-Type: application/json")]) as relay:
        for _ in range(6):
            await relay.client.post(CHAT, json=HELLO)
        await eventually(lambda: len(relay.judgements) == 6)
        assert relay.metric("responses_total", verdict="swallowed") == 2
    assert relay.judgements[-1].findings[0].cause == "empty_answers"
