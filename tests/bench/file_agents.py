"""Agents whose task is so simple that a 135M model calls its tools by itself, with no grammar."""

import contextlib
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from random import Random

import httpx
import jsonschema
import openai

from support.clients import tool
from support.real_engine import MODEL

ROUNDS, MAX_TOKENS, TIMEOUT = 4, 32, 600
PAUSE, PAUSE_AFTER_ERROR = 2, 10
TOOLS = [tool(name, file="string") for name in ("read", "delete")]
for each in TOOLS:
    each["function"]["parameters"]["additionalProperties"] = False
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
FILES = ["fox", "ship", "king", "robot", "apple", "river", "stone", "cloud", "tiger", "garden"]
EXAMPLES = [("read", "notes"), ("delete", "draft")]

# The model's own template drops tool calls. This one writes them as the `pythonic` parser reads.
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n"
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    ' [{{ c.function.name }}(file="{{ c.function.arguments.file }}")]'
    "{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


@dataclass
class Turn:
    steps: list[tuple[str, str]]
    """The tool and the file of each round so far. The last is the one that is asked for."""
    stream: bool
    began: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    error: str = ""
    text: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)

    @property
    def usable(self):
        """The distinct calls that are declared and keep to their schema."""
        found = set()
        for name, arguments in self.calls:
            with contextlib.suppress(ValueError, KeyError, jsonschema.ValidationError):
                jsonschema.validate(parsed := json.loads(arguments), SCHEMAS[name])
                found.add((name, parsed["file"]))
        return found

    @property
    def wrong_calls(self):
        return len(self.calls) - len(self.usable)

    @property
    def is_lost(self):
        return bool(self.error) or not self.usable

    @property
    def is_as_asked(self):
        return not self.error and not self.wrong_calls and self.usable == {self.steps[-1]}


def messages_for(steps):
    """Each tool result asks for the next step.

    The history holds the right calls whatever was answered, so that a bad turn counts once.
    """
    messages = [{"role": "system", "content": "Use the tools read and delete."}]
    asker = {"role": "user"}
    for number, (name, file) in enumerate(EXAMPLES + steps):
        function = {"name": name, "arguments": json.dumps({"file": file})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        messages += [
            asker | {"content": f"Now {name} the file {file}."},
            {"role": "assistant", "content": f"I will {name} it.", "tool_calls": [call]},
        ]
        asker = {"role": "tool", "tool_call_id": call["id"]}
    return messages[:-1]


def take_turn(client, steps, stream):
    turn, completions = Turn(steps, stream), client.chat.completions
    request = {"model": MODEL, "messages": messages_for(steps), "tools": TOOLS}
    request |= {"temperature": 0, "max_tokens": MAX_TOKENS, "timeout": TIMEOUT}
    try:
        if stream:
            _read_stream(completions.create(**request, stream=True), turn)
        else:
            message = completions.create(**request).choices[0].message
            turn.text = message.content or ""
            turn.calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or []]
    except (openai.OpenAIError, httpx.HTTPError) as error:
        turn.error = f"{type(error).__name__}: {error}"[:200]
    turn.ended = time.monotonic()
    return turn


def _read_stream(chunks, turn):
    calls, is_finished = {}, False
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        turn.text += choice.delta.content or ""
        is_finished |= bool(choice.finish_reason)
        for part in choice.delta.tool_calls or []:
            name, arguments = calls.get(part.index, ("", ""))
            function = part.function
            calls[part.index] = name + (function.name or ""), arguments + (function.arguments or "")
    if is_finished:
        turn.calls = list(calls.values())
    else:
        turn.error = "The stream ended without a finish reason."


class Agents:
    """They converse from entry to exit, and half of them stream. Each has a list in `turns`."""

    def __init__(self, client, count, on_turn):
        assert client.max_retries == 0
        self.turns = [[] for _ in range(count)]
        self._client, self._on_turn = client, on_turn
        self._stop, self._pool = threading.Event(), ThreadPoolExecutor(count)

    def __enter__(self):
        self._running = [self._pool.submit(self._converse, n) for n in range(len(self.turns))]
        return self

    def __exit__(self, failed, *_):
        self._stop.set()
        self._pool.shutdown(wait=not failed)
        if not failed:
            for agent in self._running:
                agent.result()

    def all_served_since(self, moment):
        return all(any(t.ended > moment and not t.error for t in own) for own in self.turns)

    def _converse(self, number):
        random = Random(number)
        for count in itertools.count():
            if count % ROUNDS == 0:
                plan = [(random.choice([*SCHEMAS]), file) for file in random.sample(FILES, ROUNDS)]
            turn = take_turn(self._client, plan[: count % ROUNDS + 1], stream=number % 2 == 0)
            self.turns[number].append(turn)
            self._on_turn(turn)
            if self._stop.wait(PAUSE_AFTER_ERROR if turn.error else PAUSE):
                return
