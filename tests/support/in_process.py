"""The simulator's responses passed through the repairer to a real SDK, with no socket or process.

The simulator writes each API format with code of its own, and the SDKs read the result with theirs,
so neither side of a test relies on the product's parsers.
"""

import httpx2

from sglang_watchdog.relay.repair.selection import make_repairer
from sglang_watchdog.simulator.prompt import APIS, read_prompt
from sglang_watchdog.simulator.reply import Piece, pieces, settle
from sglang_watchdog.simulator.shapes import Chat, encode
from sglang_watchdog.simulator.shapes_messages import Messages
from sglang_watchdog.simulator.shapes_responses import ResponsesShape
from sglang_watchdog.wire.routes import ApiFormat

from .cases import PARSER, judge_for

_SHAPES = {"chat": Chat, "responses": ResponsesShape, "messages": Messages}
STREAM, WHOLE = "text/event-stream", "application/json"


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
        self.repairer = make_repairer(self._judge, ApiFormat(api), body, content_type)
        self.first_response, self.delivered = b"".join(writes), b""
        if retry_body := self._attempt(writes):
            assert self._attempt(simulated_response(api, retry_body)[1]) is None
        return httpx2.Response(200, headers={"Content-Type": content_type}, content=self.delivered)

    def _attempt(self, writes):
        """Feed one response to the repairer. Returns the request to retry with, if there is one."""
        repairer = self.repairer
        for data in filter(None, writes):
            self.delivered += repairer.feed(data)
            if repairer.runaway:
                break
        ending = repairer.end(complete=not repairer.runaway, may_retry=lambda: True)
        self.delivered += ending.data
        return ending.retry_body
