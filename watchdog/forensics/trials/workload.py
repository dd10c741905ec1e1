"""What a trial sends: a captured request, or the requests of a built-in coding agent.

The agent's history is scripted: the model's answers are judged, but not fed back. So every run
sends the same text, one bad turn cannot spoil the next, and each turn extends a cached prefix as
a real agent's does.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, repeat
from typing import Any, NamedTuple

from ...common.errors import UserError
from ...store.records import Capture
from ...wire.routes import ApiFormat, api_for

Request = dict[str, Any]
CHAT_PATH = "/v1/chat/completions"
ROUNDS = 15
MAX_TOKENS = 512
_SINGLE_USE_FIELDS = ("rid", "request_id", "bootstrap_room", "bootstrap_host", "bootstrap_port")

_TEXT = {"type": "string"}
_NUMBER = {"type": "integer"}
_SWITCH = {"type": "boolean"}
_LIST = {"type": "array", "items": _TEXT}


def tool(name: str, description: str, /, **parameters: dict[str, Any]) -> dict[str, Any]:
    """Declare a function tool. Only its first parameter is required."""
    schema = {"type": "object", "properties": parameters, "required": list(parameters)[:1]}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": schema},
    }


TOOLS = [
    tool("list_files", "List a folder.", path=_TEXT, recursive=_SWITCH),
    tool("read_file", "Read lines of a file.", path=_TEXT, start=_NUMBER, lines=_NUMBER),
    tool("search_code", "Find a pattern in the code.", pattern=_TEXT, paths=_LIST),
    tool("edit_file", "Replace text in a file.", path=_TEXT, old=_TEXT, new=_TEXT),
    tool("write_file", "Create a file.", path=_TEXT, content=_TEXT),
    tool("run_tests", "Run tests.", paths=_LIST, verbose=_SWITCH),
    tool("run_command", "Run a shell command.", command=_TEXT, timeout=_NUMBER),
    tool("git_log", "Show a file's last commits.", path=_TEXT, count=_NUMBER),
    tool("read_ticket", "Read a ticket.", number=_NUMBER),
    tool("update_plan", "Replace the list of open steps.", steps=_LIST),
]

_SYSTEM = (
    "You are a coding agent in a Python repository. Work in small steps. In every turn, call the "
    "tools that the next step needs, several at once where they are independent."
)
_MODULES = ("billing", "search", "uploads", "sessions", "exports", "quotas", "webhooks")


def _steps(module: str, ticket: int) -> list[tuple[str, dict[str, Any], str]]:
    """Each step's tool, arguments and result."""
    source, tests = f"src/{module}/retry.py", f"tests/test_{module}.py"
    return [
        ("read_ticket", {"number": ticket}, f"{module}: the last attempt is never made."),
        ("list_files", {"path": f"src/{module}", "recursive": True}, "api.py\nretry.py\nstore.py"),
        ("run_tests", {"paths": [tests]}, "1 failed, 23 passed\ntest_gives_up: assert 2 == 3"),
        ("search_code", {"pattern": "attempts", "paths": ["src"]}, f"{source}:41"),
        (
            "read_file",
            {"path": source, "start": 40, "lines": 4},
            "def call(send, attempts):\n    for n in range(1, attempts):\n"
            "        if (reply := send()).status < 500:\n            return reply",
        ),
        ("git_log", {"path": source, "count": 2}, "9f2c1e7 Count from one\n41ab03d Add retries"),
        ("update_plan", {"steps": ["mend the range", "check the callers"]}, "2 steps open"),
        ("edit_file", {"path": source, "old": "attempts):", "new": "attempts + 1):"}, "2 matches"),
        ("run_command", {"command": "git diff --stat", "timeout": 30}, "no changes"),
    ]


def _turn(conversation: int, rounds: int) -> list[dict[str, Any]]:
    module, ticket = _MODULES[conversation % len(_MODULES)], 4100 + conversation
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": _SYSTEM},
        {"role": "user", "content": f"Fix ticket {ticket} in the {module} module, and test it."},
    ]
    steps = _steps(module, ticket)
    for number in range(rounds):
        name, arguments, result = steps[number % len(steps)]
        # Nine letters and digits: the one form of call id that every chat template accepts.
        call_id = f"c{conversation % 100_000:05}{number:03}"
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": call_id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return messages


def agent_requests(model: str, max_tokens: int, worker: int, workers: int) -> Iterator[Request]:
    """Yield the requests of one of several concurrent agents, without end.

    Agents join at different rounds, so that a short run still covers long histories.
    """
    first = worker % ROUNDS
    for conversation in count(worker, workers):
        for done in range(first, ROUNDS):
            yield {
                "model": model,
                "messages": _turn(conversation, done),
                "tools": TOOLS,
                "max_tokens": max_tokens,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        first = 0


class Workload(NamedTuple):
    path: str
    requests: Callable[[int, int], Iterator[Request]]
    """Given a worker's number and the number of workers, yields its requests without end."""
    description: str

    @property
    def api(self) -> ApiFormat:
        api = api_for("POST", self.path)
        assert api is not None
        return api

    @property
    def first_request(self) -> Request:
        return next(self.requests(0, 1))


def agent_workload(model: str, max_tokens: int) -> Workload:
    description = f"the built-in agent workload (up to {max_tokens} tokens an answer)"
    return Workload(CHAT_PATH, partial(agent_requests, model, max_tokens), description)


def captured_workload(capture: Capture) -> Workload:
    return repeated_request(capture.id, capture.path, capture.request or "")


def repeated_request(name: str, path: str, body: str) -> Workload:
    try:
        request = json.loads(body)
    except ValueError:
        raise UserError(f"the request of {name} is not JSON") from None
    request = {key: value for key, value in request.items() if key not in _SINGLE_USE_FIELDS}
    description = f"the request of {name} ({len(body) / 1000:,.0f} kB)"
    return Workload(path, lambda *_: repeat(request), description)


def chat_request(model: str | None, text: str, **options: object) -> Request:
    return {"model": model, "messages": [{"role": "user", "content": text}], **options}
