"""The events of a stream as SGLang writes them, for each kind of traffic that agents cause.

Each event that carries a token has the time of its writing, in microseconds, in a field that
clients ignore.
"""

import json
import re
from pydoc_data.topics import topics

TEXT = "\n".join(topics.values())
TOKENS = re.findall(r" ?[A-Za-z]{1,7}| ?\d|\s+|.", TEXT)
_ID = b"9f57efebe3ba48d3982a1032839b6196"
_DONE = b"data: [DONE]\n\n"


def quoted(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


_QUOTED = {token: quoted(token) for token in set(TOKENS)}
_IN_ARGUMENTS = {token: quoted(quoted(token).decode()[1:-1]) for token in _QUOTED}


def _logprob(token, rank):
    return {"token": token, "bytes": list(token.encode()), "logprob": -0.0123456789012 - rank}


_TOP = [_logprob(token, rank) for rank, token in enumerate(TOKENS[:5])]
_LOGPROBS = {t: quoted({"content": [_logprob(t, 0) | {"top_logprobs": _TOP}]}) for t in _QUOTED}


def chat(delta, now=0, index=0, logprobs=b"null", finish=b"null", rest=b""):
    return (
        b'data: {"id":"%b","object":"chat.completion.chunk","created":%d,"model":"bench",'
        b'"choices":[{"index":%d,"delta":{%b},"logprobs":%b,"finish_reason":%b,'
        b'"matched_stop":null}]%b}\n\n' % (_ID, now, index, delta, logprobs, finish, rest)
    )


def call(arguments, now=0, name=b"null"):
    delta = (
        b'"role":null,"content":null,"reasoning_content":null,"tool_calls":[{"id":%b,"index":0,'
        b'"type":"function","function":{"name":%b,"arguments":%b}}]'
    )
    identifier = b"null" if name == b"null" else b'"call_%b"' % _ID[:24]
    return chat(delta % (identifier, name, arguments), now, rest=b',"usage":null')


def content(text, now=0, **fields):
    return chat(b'"reasoning_content":null,"content":' + text, now, **fields)


def _named(kind, **fields):
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), quoted({"type": kind} | fields))


class Chat:
    """One stream. Each method returns the frames that the engine writes at one step."""

    choices = 1
    finish = b'"length"'

    def opening(self):
        delta = b'"reasoning_content":null,"role":"assistant","content":""'
        return [chat(delta, index=index) for index in range(self.choices)]

    def step(self, position, count, now):
        return [content(_QUOTED[TOKENS[position]], now)]

    def closing(self, count):
        delta = b'"reasoning_content":null'
        return [*(chat(delta, 0, i, finish=self.finish) for i in range(self.choices)), _DONE]


class Reasoning(Chat):
    def step(self, position, count, now):
        return [chat(b'"reasoning_content":' + _QUOTED[TOKENS[position]], now)]

    def closing(self, count):
        return [content(b'"Done."'), *super().closing(count)]


class Arguments(Chat):
    finish = b'"tool_calls"'

    def opening(self):
        start = call(quoted('{"path": "a", "content": "'))
        return [*super().opening(), call(b'""', name=b'"write_file"'), start]

    def step(self, position, count, now):
        return [call(_IN_ARGUMENTS[TOKENS[position]], now)]

    def closing(self, count):
        return [call(quoted('"}')), *super().closing(count)]


class RunningUsage(Chat):
    def step(self, position, count, now):
        usage = (
            b',"usage":{"prompt_tokens":38,"total_tokens":%d,"completion_tokens":%d,'
            b'"prompt_tokens_details":null,"reasoning_tokens":0,"completion_tokens_details":null}'
        )
        return [content(_QUOTED[TOKENS[position]], now, rest=usage % (38 + count, count))]


class Logprobs(Chat):
    """With the five likeliest tokens."""

    def step(self, position, count, now):
        token = TOKENS[position]
        return [content(_QUOTED[token], now, logprobs=_LOGPROBS[token])]


class FourChoices(Chat):
    choices = 4

    def step(self, position, count, now):
        return [content(_QUOTED[TOKENS[position - 5000 * i]], now, index=i) for i in range(4)]


class Responses:
    _ITEM = "msg_" + _ID.decode()

    def __init__(self):
        self._tokens = []

    def opening(self):
        response = {"id": "resp_" + _ID.decode(), "status": "in_progress", "output": []}
        part = {"type": "output_text", "text": "", "annotations": []}
        return [
            _named("response.created", response=response, sequence_number=0),
            _named("response.output_item.added", item=self._item([]), **self._place(1)),
            _named("response.content_part.added", part=part, **self._place(2)),
        ]

    def step(self, position, count, now):
        self._tokens.append(token := TOKENS[position])
        frame = (
            b'event: response.output_text.delta\ndata: {"created":%d,"content_index":0,"delta":%b,'
            b'"item_id":"msg_%b","logprobs":[],"output_index":0,"sequence_number":%d,'
            b'"type":"response.output_text.delta"}\n\n'
        )
        return [frame % (now, _QUOTED[token], _ID, count + 2)]

    def closing(self, count):
        part = {"type": "output_text", "text": "".join(self._tokens), "annotations": []}
        item = self._item([part])
        response = {"id": "resp_" + _ID.decode(), "status": "completed", "output": [item]}
        return [
            _named("response.output_text.done", text=part["text"], **self._place(count + 3)),
            _named("response.content_part.done", part=part, **self._place(count + 4)),
            _named("response.output_item.done", item=item, **self._place(count + 5)),
            _named("response.completed", response=response, sequence_number=count + 6),
        ]

    def _item(self, parts):
        return {"id": self._ITEM, "type": "message", "role": "assistant", "content": parts}

    def _place(self, number):
        place = {"item_id": self._ITEM, "output_index": 0, "content_index": 0}
        return place | {"sequence_number": number}


class Messages:
    def opening(self):
        message = {"id": "msg_" + _ID.decode(), "role": "assistant", "content": []}
        return [
            _named("message_start", message=message | {"usage": {"input_tokens": 38}}),
            _named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        ]

    def step(self, position, count, now):
        frame = (
            b'event: content_block_delta\ndata: {"type":"content_block_delta","created":%d,'
            b'"index":0,"delta":{"type":"text_delta","text":%b}}\n\n'
        )
        return [frame % (now, _QUOTED[TOKENS[position]])]

    def closing(self, count):
        stop = {"stop_reason": "max_tokens"}
        return [
            _named("content_block_stop", index=0),
            _named("message_delta", delta=stop, usage={"output_tokens": count}),
            _named("message_stop"),
        ]


KINDS = {
    "text": Chat,
    "reasoning": Reasoning,
    "arguments": Arguments,
    "usage": RunningUsage,
    "logprobs": Logprobs,
    "choices": FourChoices,
    "responses": Responses,
    "messages": Messages,
}
