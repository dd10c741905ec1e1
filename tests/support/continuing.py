"""An engine whose streams are cut at chosen bytes, and what a client makes of the relay's result.

The model has one turn to say, and says the rest of it only if the rendered prompt ends with exactly
its beginning. A token is a character or a think tag, so every count can be checked exactly.
"""

import json
import re
import time
import warnings
from dataclasses import dataclass, field

import anthropic
import httpx2
import openai

from sglang_watchdog.simulator.prompt import APIS, ParsedPrompt
from sglang_watchdog.simulator.reply import Piece, ScriptedReply, pieces
from sglang_watchdog.simulator.shapes import Chat, Completions, Generate, encode
from sglang_watchdog.simulator.shapes_messages import Messages
from sglang_watchdog.simulator.shapes_responses import ResponsesShape

from .clients import FORMATS, HELLO, READ, Turn, _openai_client
from .raw_engine import LAST_CHUNK, STREAM_HEAD, chunk, reply
from .relay import Relay

PATHS = {api: path for path, api in APIS.items()}
RAW = ("completions", "generate")
PROMPT = "Once upon a time:"
OPEN, CLOSE = "<think>", "</think>"
_TOKEN = re.compile("</?think>|.", re.DOTALL)
_SHAPES = {
    "chat": Chat,
    "completions": Completions,
    "generate": Generate,
    "responses": ResponsesShape,
    "messages": Messages,
}


class _CountedPrompt(ParsedPrompt):
    tokens = 0


@dataclass
class Model:
    turn: ScriptedReply
    template: str = "field"
    """How a last assistant message is rendered: `field` honours `reasoning_content`, `inline` and
    `opener` drop it, and `ignores` makes a user's turn of it. With `opener`, the model itself
    writes the opening tag."""
    gathers_system: bool = False
    """The Responses route makes one first message of all system messages."""
    line_end: bytes = b"\n"
    incremental: bool = False
    pause: float = 0.0
    """Seconds between events. The relay's fast path takes only events that arrive one by one."""
    cuts: list = field(default_factory=list)
    """For each coming stream, a function from its bytes to the number of them that are sent."""
    lost: list = field(default_factory=list)
    """What was sent of each stream that was cut."""
    requests: list = field(default_factory=list)
    questions: list = field(default_factory=list)

    def answer(self, seen):
        api, body = APIS[seen.line.split()[1].decode()], json.loads(seen.body)
        prompt = _CountedPrompt(api, body, None)
        rendered, begun = self._render(api, body)
        prompt.tokens = len(_TOKEN.findall(rendered + begun))
        shape = _SHAPES[api](prompt, "simulated", 0, None)
        if not prompt.stream:
            self.questions.append(body)
            first = ScriptedReply(OPEN if self.template == "opener" else "We", completion_tokens=1)
            return [reply(encode(shape.whole([first])), b"Content-Type: application/json")]
        self.requests.append(body)
        limit = prompt.max_tokens and prompt.max_tokens - 2 * (api == "responses")  # As SGLang.
        return self._send(self._stream(api, shape, self._rest(begun, limit)))

    def _render(self, api, body):
        """The prompt up to where the model's turn begins, and what follows that."""
        if api in RAW:
            text = body.get("prompt") or body.get("text") or "".join(map(chr, body["input_ids"]))
            before, mark, begun = text.partition(PROMPT)
            return before + mark, begun
        messages, begun = list(body.get("messages") or body["input"]), ""
        if api == "responses" and self.gathers_system:
            system = "\n\n".join(m["content"] for m in messages if m["role"] == "system")
            messages = [{"content": system}, *(m for m in messages if m["role"] != "system")]
        thinks = self.turn.reasoning_content is not None
        continues = body.get("continue_final_message") and self.template != "ignores"
        if continues and messages[-1]["role"] == "assistant":
            last = messages.pop()
            begun = last["content"]
            if self.template == "field" and thinks:
                begun = last.get("reasoning_content", "") + (begun and CLOSE + begun)
        header = "[assistant]" + (OPEN if thinks and self.template != "opener" else "")
        return "".join(f"[user]{message['content']}" for message in messages) + header, begun

    def _rest(self, begun, max_tokens):
        turn, thought = self.turn, self.turn.reasoning_content
        opener = OPEN if self.template == "opener" else ""
        whole = turn.content if thought is None else opener + thought + CLOSE + turn.content
        if not whole.startswith(begun):
            return ScriptedReply(f"[This does not follow from {begun!r}.]", completion_tokens=1)
        rest, ended = _TOKEN.findall(whole[len(begun) :]), turn.finish_reason
        calls, count = turn.tool_calls, len(rest) + len(turn.tool_calls)
        thinking = thought is not None and CLOSE not in begun
        if max_tokens is not None and count > max_tokens:
            rest, calls, count, ended = rest[:max_tokens], [], max_tokens, "length"
        split = (rest.index(CLOSE) + 1 if CLOSE in rest else len(rest)) if thinking else 0
        thought = "".join(token for token in rest[:split] if token not in (OPEN, CLOSE))
        return ScriptedReply("".join(rest[split:]), thought, calls, ended, count, split, turn.piece)

    def _stream(self, api, shape, rest):
        if api == "generate":
            return self._generate(shape, rest)
        *earlier, last = list(pieces(rest)) or [Piece("content", "")]
        frames = [shape.begin(), *(shape.piece(0, piece, None) for piece in earlier)]
        return b"".join([*frames, shape.piece(0, last, rest), shape.end([rest])])

    def _generate(self, shape, rest):
        text, frames, step = rest.content, [], rest.piece or 3
        for start in range(0, len(text) or 1, step):
            said = text[: start + step]
            event = shape._output(said, list(map(ord, said)), rest if said == text else None)
            if self.incremental:
                event |= {"text": said[start:], "output_ids": event["output_ids"][start:]}
            frames.append(b"data: %b\n\n" % encode(event))
        return b"".join(frames) + shape.end([rest])

    def _send(self, stream):
        stream, end = stream.replace(b"\n", self.line_end), LAST_CHUNK
        if self.cuts:
            stream, end = stream[: self.cuts.pop(0)(stream)], None
            self.lost.append(stream)
        yield STREAM_HEAD
        for event in re.findall(rb".+?(?:\r?\n\r?\n|\Z)", stream, re.DOTALL):
            if self.pause:
                time.sleep(self.pause)
            yield chunk(event)
        yield end


def after(text):
    """A cut just after the event that holds `text`."""
    return lambda stream: re.compile(rb"\n\r?\n").search(stream, stream.index(text.encode())).end()


def relay_before(model, repair=False, **settings):
    settings = {"hold_requests": True, "continue_streams": True, "pace_cancels": False} | settings
    relay = Relay(repair=repair, **settings)
    relay.engine.answer = model.answer
    return relay


def outcomes(relay):
    """The counts of `stream_continuations_total` that are not zero."""
    counters = relay.context.metrics.continuations
    counts = {str(o): relay.metric("stream_continuations_total", outcome=o) for o in counters}
    return {outcome: count for outcome, count in counts.items() if count}


def request_for(api, max_tokens=4000, tools=False, **fields):
    usage, function = {"stream_options": {"include_usage": True}}, READ["function"]
    own = {
        "chat": HELLO | usage | {"max_tokens": max_tokens},
        "completions": usage | {"prompt": PROMPT, "max_tokens": max_tokens},
        "generate": {"text": PROMPT, "sampling_params": {"max_new_tokens": max_tokens}},
        "responses": {"input": HELLO["messages"], "max_output_tokens": max_tokens},
        "messages": HELLO | {"max_tokens": max_tokens},
    }[api]
    declared = {
        "chat": READ,
        "responses": {"type": "function", **function},
        "messages": {"name": function["name"], "input_schema": function["parameters"]},
    }
    if tools and api in declared:
        own["tools"] = [declared[api]]
    return {"model": "simulated", "stream": True} | own | fields


async def stream_of(relay, api, request=None):
    return (await relay.post(request or request_for(api), PATHS[api])).content


def events_of(stream):
    return [json.loads(data) for data in re.findall(rb"^data: (\{.*?)\r?$", stream, re.MULTILINE)]


class _Replay(httpx2.BaseTransport):
    stream = b""

    def handle_request(self, request):
        headers = {"Content-Type": "text/event-stream"}
        return httpx2.Response(200, headers=headers, content=self.stream)


_REPLAY, _URL = _Replay(), "http://127.0.0.1"


def assembled(api, stream, incremental=False):
    """The turn and the token counts that a client gets from a stream, or None if it raises.

    It also checks that the stream has one id, and that its indexes and numbers are in order.
    """
    _REPLAY.stream, events = stream, events_of(stream)
    try:
        if api == "generate":
            turn = _generated(events, incremental)
        elif api == "completions":
            create = _openai_client(_URL, _REPLAY).completions.create
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                chunks = create(model="any", prompt="", stream=True)
            parts = [choice for each in chunks for choice in each.choices]
            turn = Turn("".join(part.text for part in parts), finish=parts[-1].finish_reason)
        else:
            turn = FORMATS[api](_URL, HELLO, True, _REPLAY)
    except (openai.APIError, anthropic.APIError):
        return None
    if turn is None:
        return None
    assert len(set(turn.ids)) == len(turn.calls)
    turn.ids = []
    return turn, _CHECKS[api](events, stream)


def _generated(events, incremental):
    if "error" in events[-1]:
        return None
    kept = events if incremental else events[-1:]
    turn = Turn("".join(event["text"] for event in kept))
    turn.finish = events[-1]["meta_info"]["finish_reason"]["type"]
    counts = [event["meta_info"]["completion_tokens"] for event in events]
    assert counts == sorted(counts)
    assert sum(len(event["output_ids"]) for event in kept) == counts[-1]
    for one, following in zip(events, [] if incremental else events[1:], strict=False):
        assert following["text"].startswith(one["text"])
        assert following["output_ids"][: len(one["output_ids"])] == one["output_ids"]
    return turn


def _check_choices(events, stream):
    assert len({event["id"] for event in events}) == 1
    assert stream.count(b'"role":"assistant"') <= 1 and stream.count(b"[DONE]") == 1
    usages = [event["usage"] for event in events if event.get("usage")]
    if not usages:
        return None
    [usage] = usages
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
    return usage["prompt_tokens"], usage["completion_tokens"], usage["reasoning_tokens"]


def _check_generate(events, stream):
    assert len({event["meta_info"]["id"] for event in events}) == stream.count(b"[DONE]") == 1
    [prompt_tokens] = {event["meta_info"]["prompt_tokens"] for event in events}
    return prompt_tokens, events[-1]["meta_info"]["completion_tokens"]


def _check_messages(events, _):
    steps = " ".join(event["type"].replace("content_block_", "") for event in events)
    assert re.fullmatch("message_start( start( delta)* stop)* message_delta message_stop", steps)
    index = -1
    for event in events[1:-2]:
        index += event["type"] == "content_block_start"
        assert event["index"] == index
    return events[0]["message"]["usage"]["input_tokens"], events[-2]["usage"]["output_tokens"]


def _check_responses(events, _):
    numbers = [event["sequence_number"] for event in events]
    assert numbers == list(range(len(numbers)))
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1
    kinds = [event["type"] for event in events]
    assert kinds.count("response.created") == 1
    response, items, is_open = events[-1]["response"], [], False
    for event in events:
        if event["type"] == "response.output_item.added":
            assert not is_open
            items.append(event["item"]["id"])
        if "output_index" in event:
            assert event["output_index"] == len(items) - 1
            assert (event.get("item_id") or event["item"]["id"]) == items[-1]
            is_open = event["type"] != "response.output_item.done"
    assert not is_open and items == [item["id"] for item in response["output"]]
    if not (usage := response["usage"]):
        return None
    thought = usage["output_tokens_details"]["reasoning_tokens"]
    return usage["input_tokens"], usage["output_tokens"], thought


_CHECKS = {
    "chat": _check_choices,
    "completions": _check_choices,
    "generate": _check_generate,
    "messages": _check_messages,
    "responses": _check_responses,
}
