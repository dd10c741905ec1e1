"""Answers one generation request, step by step."""

import asyncio
import itertools
from collections.abc import Iterator

from aiohttp import web

from .faults import Model
from .journal import Entry
from .options import Options
from .prompt import APIS, ParsedPrompt, RequestError, read_prompt
from .reply import Piece, ScriptedReply, limit, pieces, settle
from .scheduler import Scheduler
from .scoring import Scorer
from .shapes import ABORTED, Chat, Completions, Generate, ResponseFormat, encode
from .shapes_messages import Messages
from .shapes_responses import ResponsesShape
from .turn_scoring import TurnScorer

_FORMATS: dict[str, type[ResponseFormat]] = {
    "chat": Chat,
    "completions": Completions,
    "generate": Generate,
    "responses": ResponsesShape,
    "messages": Messages,
}
_NO_ROOM = "Invalid request: Disaggregated request received without bootstrap room id."

Step = tuple[int, Piece, bool]


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(value), status=status, content_type="application/json")


def _steps_of(choice: int, reply: ScriptedReply) -> Iterator[Step]:
    """Yields each piece, its choice and whether it is the last. An empty reply has one piece."""
    rest = pieces(reply)
    current = next(rest, Piece("content", ""))
    for following in rest:
        yield choice, current, False
        current = following
    yield choice, current, True


def _interleaved(replies: list[ScriptedReply]) -> Iterator[Step]:
    rounds = itertools.zip_longest(*itertools.starmap(_steps_of, enumerate(replies)))
    return (step for steps in rounds for step in steps if step)


class _Stream:
    """The response stream. Output is buffered here while the `output` wedge is on."""

    def __init__(self, request: web.Request, scheduler: Scheduler) -> None:
        self._request, self._scheduler = request, scheduler
        self._pending = bytearray()
        self.response = web.StreamResponse(
            headers={"content-type": "text/event-stream; charset=utf-8"}
        )

    async def send(self, data: bytes, *, flush: bool = True) -> None:
        self._pending += data
        if flush and self._pending and self._scheduler.delivering:
            await self.response.prepare(self._request)
            data, self._pending = bytes(self._pending), bytearray()
            await self.response.write(data)


class Decoding:
    def __init__(self, options: Options, scheduler: Scheduler, model: Model) -> None:
        self._options, self._scheduler, self._model = options, scheduler, model
        self._scorer = Scorer(options.faults.seed, options.disaggregation_mode, scheduler)
        self._turns = TurnScorer(options.faults.seed, scheduler)

    async def answer(self, request: web.Request, entry: Entry) -> web.StreamResponse:
        scheduler = self._scheduler
        prompt = await self._read(request)
        entry.rank = rank = scheduler.route(prompt)
        entry.body, entry.probe = prompt.body, prompt.is_probe or prompt.is_scored
        if prompt.is_scored:
            return await self._score(prompt, entry, rank)
        entry.cached_tokens = cached = scheduler.match_prefix_cache(prompt)
        writer = _FORMATS[prompt.api](
            prompt,
            self._options.served_model_name,
            cached if self._options.server_info.get("enable_cache_report", True) else 0,
            rank if self._options.dp_size > 1 else None,
        )
        stream = _Stream(request, scheduler)
        if prompt.stream and prompt.api == "generate":
            await stream.response.prepare(request)  # Other APIs send no headers before output.
        async with scheduler.admitted(rank, prompt.tokens, cached):
            entry.concurrency = scheduler.open_requests
            entry.kind, replies = self._choose(prompt, entry)
            replies[0] = self._turns.serve(prompt, entry, replies[0])
            settled = [settle(reply) for reply in replies]
            asked = replies[0]
            stop = asked.cut_after if asked.error_after is None else asked.error_after
            if lost := scheduler.faults.lose_requests > 0 and not prompt.is_probe:
                scheduler.faults.lose_requests -= 1
                stop = scheduler.faults.lose_after
            preamble = writer.begin()
            for choice, piece, last in itertools.islice(_interleaved(replies), stop):
                await scheduler.step(rank, asked.delay)
                entry.pieces += 1
                if prompt.stream:
                    events = writer.piece(choice, piece, settled[choice] if last else None)
                    is_due = (entry.pieces - 1) % prompt.stream_interval == 0
                    await stream.send(preamble + events, flush=is_due)
                    preamble = b""
        if lost:
            await asyncio.Event().wait()  # Until its client leaves.
        await scheduler.until(lambda: scheduler.delivering)
        if asked.cut_after is not None and request.transport:
            request.transport.close()
        elif prompt.stream:
            ending = writer.end(settled) if stop is None else writer.failure()
            await stream.send(preamble + ending)
        elif stop is None:
            return json_response(writer.whole(settled))
        else:
            raise RequestError(503, ABORTED)
        return stream.response

    async def _score(self, prompt: ParsedPrompt, entry: Entry, rank: int) -> web.Response:
        scheduler = self._scheduler
        entry.concurrency = scheduler.open_requests + 1
        answer = (self._scorer if prompt.text else self._turns).answer(prompt, entry)
        meta = answer["meta_info"]
        meta["dp_rank"] = rank if self._options.dp_size > 1 else None
        async with scheduler.admitted(rank, meta["prompt_tokens"], meta["cached_tokens"]):
            for _ in answer["output_ids"]:
                await scheduler.step(rank, None)
        await scheduler.until(lambda: scheduler.delivering)
        return json_response(answer)

    async def _read(self, request: web.Request) -> ParsedPrompt:
        rank = request.headers.get("X-Data-Parallel-Rank")
        prompt = read_prompt(APIS[request.path], await request.read(), rank)
        if self._options.disaggregation_mode != "null" and prompt.fields.bootstrap_room is None:
            raise RequestError(400, _NO_ROOM)
        return prompt

    def _choose(self, prompt: ParsedPrompt, entry: Entry) -> tuple[str, list[ScriptedReply]]:
        faults = self._scheduler.faults
        answers = [self._model.answer(prompt, faults, entry) for _ in range(prompt.choices)]
        kinds, replies = zip(*answers, strict=True)
        if replies[0].status != 200:
            raise RequestError(replies[0].status, replies[0].content)
        most = 1 if self._options.disaggregation_mode == "prefill" else None
        return kinds[0], [limit(reply, most) for reply in replies]
