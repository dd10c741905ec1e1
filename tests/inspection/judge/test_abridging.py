"""A response is judged alike whether its request is whole or abridged."""

import copy
import json
import random

from sglang_watchdog.inspection.judge.abridging import abridged
from sglang_watchdog.wire.routes import ApiFormat
from support.cases import ALL_FILES, judge_for, load_cases, parser_of
from support.clients import WITH_TOOLS, block, dsml
from support.judging import chat_body

FILLER = "Nothing in this sentence could be taken for a call.\n"


def judged(body, response, parser):
    observer = judge_for(parser).observer(ApiFormat.CHAT, body, "application/json")
    observer.feed(response)
    judgement = observer.finish(complete=True)
    return judgement.verdict, judgement.choices[0].report.salvaged


def whole_and_abridged(request, content, parser="deepseekv4"):
    body = json.dumps(request).encode()
    short = abridged(ApiFormat.CHAT, body, ())
    return [judged(each, chat_body(content), parser) for each in (body, short)], short


def test_every_case_with_markup_keeps_its_verdict_and_its_calls_in_a_long_prompt():
    chance, salvaged = random.Random(0), 0
    for case in load_cases(*ALL_FILES):
        content, request = case["upstream"].get("content"), copy.deepcopy(case["request"])
        if not content or "<" not in content:
            continue
        for message in request["messages"]:
            if isinstance(message.get("content"), str):
                before, after = (FILLER * chance.randrange(100, 400) for _ in range(2))
                message["content"] = f"{before}{message['content']}\n{after}"
        (whole, short), _ = whole_and_abridged(request, content, parser_of(case))
        assert short == whole, case["id"]
        salvaged += bool(short[1])
    assert salvaged > 20


def test_a_long_call_in_the_prompt_is_not_made_although_its_middle_is_left_out():
    call = block(dsml("read", path="\n".join(f"line {n} of the value" for n in range(3000))))
    request = WITH_TOOLS | {"messages": [{"role": "user", "content": f"The page says:\n{call}"}]}
    ((_, whole), (_, short)), body = whole_and_abridged(request, call)
    assert whole == short == () and len(body) < len(call) / 4


def test_another_call_of_the_tool_in_the_prompt_does_not_stop_a_long_one():
    earlier = f"{FILLER * 400}{block(dsml('read', path='a.txt'))}\n{FILLER * 400}"
    request = WITH_TOOLS | {"messages": [{"role": "user", "content": earlier}]}
    call = block(dsml("read", path="/".join(f"folder{n}" for n in range(300))))
    ((_, whole), (_, short)), _ = whole_and_abridged(request, call)
    assert len(whole) == 1 and short == whole
