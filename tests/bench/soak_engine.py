"""The simulator, with a model whose turn follows from the ticket in its prompt.

A request's `simulate` field would not do: a continued Messages or Responses request leaves it out.
"""

import json
import re
import runpy
from random import Random

from msgspec.structs import replace

from sglang_watchdog.simulator import server
from sglang_watchdog.simulator.faults import Model
from sglang_watchdog.simulator.reply import ScriptedCall, ScriptedReply
from sglang_watchdog.simulator.turns import healthy

_TICKET = re.compile(r"Ticket (\w+) (\d+)\.")
_LEAK = """<｜DSML｜tool_calls>
<｜DSML｜invoke name="read">
<｜DSML｜parameter name="path" string="true">{path}</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜tool_calls>"""
_PIECE, _DELAY, _LONG_DELAY = 24, 0.06, 1.0


def turn_for(shape, number):
    """What the client must end up with. Every part of it holds the ticket's number."""
    words = Random(number)
    thought, text, note = (f"Case {number}: {healthy([], words).content}" for _ in range(3))
    calls = {
        "calls": [("read", {"path": f"{number}.txt"}), ("write", {"text": note})],
        "leak": [("read", {"path": f"{number}.txt"})],
    }.get(shape, [])
    return "" if shape == "prose" else thought, f"{text}\n", calls


def _reply_for(shape, number, is_continued):
    thought, text, calls = turn_for(shape, number)
    reply = ScriptedReply(text, thought or None, piece=_PIECE, delay=_DELAY)
    if shape == "calls":
        made = [ScriptedCall(name, json.dumps(arguments)) for name, arguments in calls]
        return replace(reply, tool_calls=made, finish_reason="tool_calls")
    if shape == "leak":
        return replace(reply, content=text + _LEAK.format(**calls[0][1]))
    if shape == "cut" and not is_continued:
        return replace(reply, cut_after=Random(number).randint(3, 15))
    return replace(reply, delay=_LONG_DELAY) if shape == "long" else reply


class TicketModel(Model):
    def answer(self, prompt, faults, entry):
        if not prompt.is_probe and (ticket := _TICKET.search("".join(prompt.parts))):
            is_continued = prompt.fields.continue_final_message
            prompt.simulate = _reply_for(ticket[1], int(ticket[2]), is_continued)
        return super().answer(prompt, faults, entry)


if __name__ == "__main__":
    server.Model = TicketModel
    runpy.run_module("sglang_watchdog.simulator", run_name="__main__")
