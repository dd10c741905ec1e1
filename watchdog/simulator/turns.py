"""The turns that the simulated model produces: healthy ones, and each kind of bad one."""

import json
from collections.abc import Callable
from random import Random
from typing import Any, Literal

from .arguments import example
from .prompt import Tool
from .reply import ScriptedCall, ScriptedReply

BadTurnKind = Literal["leak", "decay", "cut_off", "loop", "swallowed", "broken_call"]

_SENTENCES = (
    "The nightly export finished a little after two, with no rows rejected.",
    "Three of the invoices refer to an order that was cancelled in March.",
    "I would start with the connection pool, since its limit was lowered last week.",
    "That setting only takes effect after the service has been reloaded.",
    "Both figures come from the same ledger, so they ought to agree.",
    "Rain is likely on Thursday, and the ferry may not sail before noon.",
    "The slow query scans the whole table because its index omits the date.",
    "Nothing in the change log explains the difference between the two builds.",
    "A smaller batch would keep the lock for less time.",
    "You can undo this later from the archive page.",
    "The supplier has confirmed delivery for the first week of the month.",
    "Let me know whether you want the older records included as well.",
)
_LEAD_IN = "I will look that up."
_DEBRIS = ('name="false"', 'string="false">"', 'index="false">7', '["', 'index">87">', 'name="">')
_OPENER = "<｜DSML｜tool_calls>\n"
_UNDECLARED = Tool("search", {"properties": {"query": {"type": "string"}}})
_LOOPS = 400


def _call(tools: list[Tool], random: Random) -> tuple[str, dict[str, Any]]:
    tool = random.choice(tools or [_UNDECLARED])
    arguments = example(tool.schema, random)
    return tool.name, arguments if isinstance(arguments, dict) else {}


def _invoke(tools: list[Tool], random: Random) -> str:
    name, arguments = _call(tools, random)
    lines = [f'<｜DSML｜invoke name="{name}">']
    for key, value in arguments.items():
        flag, text = ("true", value) if isinstance(value, str) else ("false", json.dumps(value))
        lines.append(f'<｜DSML｜parameter name="{key}" string="{flag}">{text}</｜DSML｜parameter>')
    return "\n".join([*lines, "</｜DSML｜invoke>\n"])


def healthy(tools: list[Tool], random: Random) -> ScriptedReply:
    if not tools:
        return ScriptedReply(" ".join(random.sample(_SENTENCES, 3)))
    name, arguments = _call(tools, random)
    call = ScriptedCall(name, json.dumps(arguments, ensure_ascii=False))
    return ScriptedReply(_LEAD_IN, tool_calls=[call], finish_reason="tool_calls")


def _leak(tools: list[Tool], random: Random) -> ScriptedReply:
    return ScriptedReply(f"{_LEAD_IN}\n\n{_OPENER}{_invoke(tools, random)}</｜DSML｜tool_calls>")


def _calls_then_gibberish(tools: list[Tool], random: Random) -> ScriptedReply:
    invokes = "".join(_invoke(tools, random) for _ in range(random.randint(2, 3)))
    gibberish = " ".join(word for _ in range(8) for word in random.sample(_DEBRIS, len(_DEBRIS)))
    return ScriptedReply(f"{_OPENER}{invokes}<｜DSML｜invoke {gibberish}</parameter>")


def _cut_off(tools: list[Tool], random: Random) -> ScriptedReply:
    invoke = _invoke(tools, random)
    unfinished = invoke[: invoke.index("</｜DSML｜") - 1]
    return ScriptedReply(f"{_LEAD_IN}\n\n{_OPENER}{unfinished}", finish_reason="length")


def _loop(_: list[Tool], random: Random) -> ScriptedReply:
    start, repeated = random.sample(_SENTENCES, 2)
    return ScriptedReply(start, loop=f" {repeated}", loops=_LOOPS, finish_reason="length")


def _swallowed(_: list[Tool], random: Random) -> ScriptedReply:
    return ScriptedReply(completion_tokens=random.randint(80, 240))


def _broken_call(tools: list[Tool], random: Random) -> ScriptedReply:
    name, arguments = _call(tools, random)
    return ScriptedReply(
        tool_calls=[ScriptedCall(name, json.dumps(arguments)[:-1])], finish_reason="tool_calls"
    )


BAD_TURNS: dict[str, Callable[[list[Tool], Random], ScriptedReply]] = {
    "leak": _leak,
    "decay": _calls_then_gibberish,
    "cut_off": _cut_off,
    "loop": _loop,
    "swallowed": _swallowed,
    "broken_call": _broken_call,
}
