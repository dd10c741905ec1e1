"""The simulator's answers, beside captures from real SGLang and through the vendors' SDKs."""

import itertools
import json
import re

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.shared import shared

USER = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
REQUESTS = {
    "chat": ("/v1/chat/completions", {"messages": USER, "stream_options": {"include_usage": True}}),
    "completions": ("/v1/completions", {"prompt": "Hello"}),
    "messages": ("/v1/messages", {"messages": USER}),
    "responses": ("/v1/responses", {"input": "Hello", "max_output_tokens": 8}),
}
FULL_TURN = {
    "reasoning_content": "Which file? Ünïcode.",
    "content": "Reading both.",
    "tool_calls": [{"name": "read", "arguments": f'{{"path": "{name}"}}'} for name in "ab"],
    "finish_reason": "tool_calls",
}


def outline(value):
    """Keys in their order, with types in place of values."""
    if isinstance(value, dict):
        return [(key, outline(item)) for key, item in value.items()]
    if isinstance(value, list):
        return [outline(item) for item in value]
    return type(value).__name__


def stream_outline(text):
    """Every line of a stream, with runs of like events taken as one."""

    def line_outline(line):
        return outline(json.loads(line[6:])) if line.startswith("data: {") else line

    frames = ([line_outline(line) for line in frame.split("\n")] for frame in text.split("\n\n"))
    return [frame for frame, _ in itertools.groupby(frames)]


def capture(name):
    return shared(f"captures/{name}").read_text()


@pytest.mark.parametrize("api", REQUESTS)
@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_has_the_shape_of_the_real_one(http, api, stream):
    path, body = REQUESTS[api]
    reply = {"content": "one ｜ two three", "finish_reason": "length"}
    response = http.post(path, json=body | {"stream": stream, "simulate": reply})
    assert "｜" in response.text
    if stream:
        assert stream_outline(response.text) == stream_outline(capture(f"healthy/{api}.sse"))
    else:
        assert outline(response.json()) == outline(json.loads(capture(f"healthy/{api}.json")))


def test_a_call_has_the_shape_of_the_real_one(http):
    reply = {"tool_calls": [{"name": "read", "arguments": ""}], "finish_reason": "tool_calls"}
    body = {"messages": USER, "tools": TOOLS, "simulate": reply}
    whole = http.post("/v1/chat/completions", json=body).json()
    streamed = http.post("/v1/chat/completions", json=body | {"stream": True}).text
    assert outline(whole) == outline(json.loads(capture("deepseekv32/parsed.json")))
    assert stream_outline(streamed) == stream_outline(capture("deepseekv32/parsed.sse"))


def test_generate_is_cumulative_and_invents_no_field(http):
    body = {"text": "Hello", "sampling_params": {"max_new_tokens": 5}, "stream": True}
    text = http.post("/generate", json=body).text
    events = [json.loads(data) for data in re.findall(r"data: (\{.*)", text)]
    real = json.loads(capture("healthy/generate.json"))
    assert text.endswith("data: [DONE]\n\n")
    assert [len(event["output_ids"]) for event in events] == [1, 2, 3, 4, 5]
    assert all(b["text"].startswith(a["text"]) for a, b in itertools.pairwise(events))
    assert list(events[-1]) == list(real)
    assert events[-1]["meta_info"].keys() < real["meta_info"].keys()
    assert events[-1]["meta_info"]["finish_reason"] == real["meta_info"]["finish_reason"]


def test_reports_and_errors_have_the_shape_of_the_real_ones(http):
    def real(name):
        return json.loads(capture(f"healthy/{name}.json"))

    http.post("/generate", json={"text": "Hello", "routed_dp_rank": 0})
    loads = http.get("/v1/loads").json()
    assert outline(loads | {"loads": loads["loads"][:1]}) == outline(real("loads"))
    assert outline(http.get("/v1/models").json()) == outline(real("models"))
    assert outline(http.post("/v1/chat/completions", json={}).json()) == outline(real("error-400"))
    assert http.get("/model_info").json().keys() < real("model_info").keys()
    assert http.get("/server_info").json().keys() < real("server_info").keys()


def test_every_metric_is_a_real_one(http):
    def series(text):
        return {
            (sample.name, family.type, frozenset(sample.labels.keys() - {"dp_rank"}))
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    assert set() < series(http.get("/metrics").text) < series(capture("healthy/metrics.txt"))


def test_the_openai_sdk_gathers_chat_and_responses(engine):
    engine.script(FULL_TURN, piece=3, repeat=True)
    wanted = [call["arguments"] for call in FULL_TURN["tool_calls"]]
    with openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none") as client:
        with client.chat.completions.stream(model="m", messages=USER, n=2) as stream:
            choices = stream.get_final_completion().choices
        with client.responses.stream(model="m", input="Hello") as stream:
            streamed = stream.get_final_response()
        whole = client.responses.create(model="m", input="Hello")
    assert len(choices) == 2
    for choice in choices:
        assert choice.message.content == FULL_TURN["content"]
        assert [call.function.arguments for call in choice.message.tool_calls] == wanted
    for response in (streamed, whole):
        assert response.output[0].content[0].text == FULL_TURN["reasoning_content"]
        assert response.output_text == FULL_TURN["content"]
        assert [item.arguments for item in response.output[2:]] == wanted


def test_the_anthropic_sdk_gathers_messages(engine):
    engine.script(FULL_TURN, piece=3, repeat=True)
    request = {"model": "m", "messages": USER, "max_tokens": 99}
    with anthropic.Anthropic(base_url=engine.url, api_key="none") as client:
        with client.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
        whole = client.messages.create(**request)
    for message in (streamed, whole):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text) == (FULL_TURN["reasoning_content"], "Reading both.")
        assert [call.input for call in calls] == [{"path": "a"}, {"path": "b"}]
        assert message.stop_reason == "tool_use"
