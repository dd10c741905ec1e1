"""The simulator's HTTP surface."""

import asyncio
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from . import engine_info
from .control import PREFIX, Control
from .faults import Model
from .generation import Decoding, json_response
from .journal import Entry, Journal
from .maintenance import MaintenanceRoutes
from .options import Options
from .prompt import APIS, RequestError, bad_request
from .scheduler import Scheduler
from .shapes import error_body
from .turn_scoring import tokenize

_KEYLESS = ("/health", "/ready", "/metrics")
_LARGEST_BODY = 256 * 2**20
_KEEP_ALIVE = 5.0
_ENTRY = "entry"


class SimulatedServer:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._scheduler = Scheduler(options)
        self._journal = Journal()
        model = Model(options.faults.seed)
        self._generation = Decoding(options, self._scheduler, model)
        self._control = Control(self._scheduler, model, self._journal)

    async def run(self) -> None:
        options = self._options
        app = web.Application(middlewares=[self._middleware], client_max_size=_LARGEST_BODY)
        app.add_routes([*self._routes(), *self._control.routes()])
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, keepalive_timeout=_KEEP_ALIVE
        )
        await runner.setup()
        await asyncio.sleep(options.load_delay)
        await web.TCPSite(runner, options.host, options.port, backlog=2048).start()
        await asyncio.sleep(options.startup_delay)
        self._scheduler.ready = True
        self._scheduler.notify()
        print(time.strftime("[%F %T] The server is fired up and ready to roll!"), flush=True)
        await asyncio.Event().wait()

    def _routes(self) -> list[web.RouteDef]:
        pages = {
            "/health": self._health,
            "/health_generate": self._health_generate,
            "/ready": self._ready,
            "/ping": self._health,
            "/server_info": self._server_info,
            "/get_server_info": self._server_info,
            "/model_info": self._model_info,
            "/get_model_info": self._model_info,
            "/v1/models": self._models,
            "/flush_cache": self._flush_cache,
        }
        if not self._options.no_loads:
            pages["/v1/loads"] = self._loads
        if not self._options.no_metrics:
            pages["/metrics"] = self._metrics
        return [
            *(web.get(path, handler) for path, handler in pages.items()),
            *(web.post(path, self._generate) for path in APIS),
            *([web.post("/v1/tokenize", self._tokenize)] if self._options.tokenize else []),
            web.put("/generate", self._generate),
            web.post("/flush_cache", self._flush_cache),
            *MaintenanceRoutes(self._scheduler).routes(),
        ]

    @web.middleware
    async def _middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Journals the request, checks the API key, and formats errors as SGLang does."""
        headers = {name.lower(): value for name, value in request.headers.items()}
        entry = request[_ENTRY] = Entry(request.method, request.path, headers)
        if request.path in APIS:
            entry.memory_released = bool(self._scheduler.released)
            self._journal.generations.append(entry)
        elif not request.path.startswith(PREFIX):
            self._journal.others.append(entry)
        response: web.StreamResponse
        try:
            if self._allowed(request):
                response = await handler(request)
            else:
                response = json_response({"error": "Unauthorized"}, 401)
        except RequestError as error:
            body = error_body(APIS.get(request.path), error.status, str(error))
            response = json_response(body, error.status)
        except web.HTTPClientError as error:
            response = json_response({"detail": error.reason}, error.status)
        except (asyncio.CancelledError, ConnectionError):
            entry.cancelled_at = time.monotonic()
            self._scheduler.count_cancel()
            raise asyncio.CancelledError from None
        finally:
            entry.ended_at = time.monotonic()
        entry.status = response.status
        return response

    def _allowed(self, request: web.Request) -> bool:
        key = self._options.api_key
        return (
            key is None
            or request.path.startswith((*_KEYLESS, PREFIX))
            or request.headers.get("Authorization") == f"Bearer {key}"
        )

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        return await self._generation.answer(request, request[_ENTRY])

    async def _tokenize(self, request: web.Request) -> web.Response:
        with bad_request():
            tokens = tokenize(await request.json())
        return json_response({"tokens": tokens, "count": len(tokens)})

    async def _health(self, _: web.Request) -> web.Response:
        scheduler = self._scheduler
        return web.Response(status=scheduler.faults.health_status if scheduler.ready else 503)

    async def _health_generate(self, request: web.Request) -> web.Response:
        """It passes while any rank's loop runs, and otherwise waits."""
        await self._scheduler.until(lambda: self._scheduler.any_rank_runs)
        return await self._health(request)

    async def _ready(self, request: web.Request) -> web.Response:
        if self._scheduler.paused:
            return web.Response(status=503)
        return await self._health(request)

    async def _loads(self, _: web.Request) -> web.Response:
        return json_response(engine_info.loads(self._options, self._scheduler.loads()))

    async def _metrics(self, _: web.Request) -> web.Response:
        scheduler = self._scheduler
        text = engine_info.metrics(self._options, scheduler.loads(), scheduler.started)
        return web.Response(text=text)

    async def _server_info(self, _: web.Request) -> web.Response:
        await self._scheduler.ask_every_rank()
        return json_response(engine_info.server_info(self._options))

    async def _model_info(self, _: web.Request) -> web.Response:
        return json_response(engine_info.model_info(self._options))

    async def _models(self, _: web.Request) -> web.Response:
        return json_response(engine_info.models(self._options, self._scheduler.started))

    async def _flush_cache(self, request: web.Request) -> web.Response:
        """A flush needs an idle engine, and waits up to `timeout` seconds for one."""
        await self._scheduler.ask_every_rank()
        with bad_request():
            deadline = time.monotonic() + float(request.query.get("timeout", 0))
        while self._scheduler.open_requests:
            if time.monotonic() >= deadline:
                return web.Response(status=400, text="Flush cache failed.\n")
            await asyncio.sleep(0.01)
        self._scheduler.flush_cache()
        return web.Response(text="Cache flushed.\n")
