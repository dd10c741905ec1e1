"""The simulator's responses passed through the repairer to a real SDK, with no socket or process.

The simulator writes each API format with code of its own, and the SDKs read the result with theirs,
so neither side of a test relies on the product's parsers.
"""

import httpx2

from sglang_watchdog.relay.steps import BadTurn
from sglang_watchdog.simulator.prompt import APIS, read_prompt
from sglang_watchdog.simulator.reply import Piece, pieces, settle
from sglang_watchdog.simulator.shapes import Chat, encode
from sglang_watchdog.simulator.shapes_messages import Messages
from sglang_watchdog.simulator.shapes_responses import ResponsesShape

from .cases import PARSER, judge_for
from .repairing import STREAM, WHOLE, Repairing

_SHAPES = {"chat": Chat, "responses": ResponsesShape, "messages": Messages}


def simulated_response(api, request_body):
    """The content type and the writes of the reply that the request's `simulate` field asks for."""
    prompt = read_prompt(api, request_body, None)
    shape = _SHAPES[api](prompt, "simulated", 0, None)
    reply = settle(prompt.simulate)
    if not prompt.stream:
        return WHOLE, [encode(shape.whole([reply]))]
    *earlier, last = list(pieces(prompt.simulate)) or [Piece("content", "")]
    return STREAM, [
        shape.begin(),
        *(shape.piece(0, piece, None) for piece in earlier),
        shape.piece(0, last, reply),
        shape.end([reply]),
    ]


class RepairTransport(httpx2.BaseTransport):
    """Stands in for the relay in repair mode and the engine behind it. Retries are allowed, and get
    the same reply again.

    After a request, `first_response` and `delivered` hold the bytes from the engine and to the
    client, and `repairer` holds the judgement and the actions.
    """

    def __init__(self, parser=PARSER):
        self._judge = judge_for(parser)
        self.repairer = self.first_response = self.delivered = None

    def handle_request(self, request):
        api, body = APIS[request.url.path], request.read()
        content_type, writes = simulated_response(api, body)
        repairing = Repairing(body, api, content_type, judge=self._judge)
        self.repairer, self.first_response = repairing.repairer, b"".join(writes)
        self.delivered = repairing.judge(writes)
        if isinstance(bad := repairing.wants, BadTurn) and bad.repeatable and not bad.begun:
            repairing.retry()
            self.delivered += repairing.judge(simulated_response(api, body)[1])
        self.delivered += repairing.ending()
        return httpx2.Response(200, headers={"Content-Type": content_type}, content=self.delivered)
