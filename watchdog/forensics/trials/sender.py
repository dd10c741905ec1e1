"""Sends a generation request to an engine, and judges the answer as the relay would."""

import asyncio
from typing import Any, NamedTuple, Self

from ...common.http import HttpClient, HttpError
from ...engine.client import EngineClient, Identity
from ...engine.roles import Role
from ...inspection.judge.judgement import Judgement
from ...inspection.judge.observer import Judge
from ...inspection.served_model import ServedModel
from ...inspection.settings import InspectionSettings
from ...wire.cache_salt import SALT_HEADER, own_salt, with_fresh_salt
from ...wire.decoding import encode
from ...wire.marks import REPLAY_HEADER, Proofs
from ...wire.routes import api_for


class Sent(NamedTuple):
    judgement: Judgement | None = None
    problem: str = ""
    """Why there is no verdict. It never quotes the engine's response."""


class Sender:
    def __init__(
        self, api_key: str | None, timeout: float, settings: InspectionSettings, proofs: Proofs
    ) -> None:
        self._api_key = api_key
        self._timeout = timeout
        self._settings = settings
        self._judges: dict[str, asyncio.Task[Judge]] = {}
        # If the requests pass through a relay, it neither counts them in a spike nor repairs them.
        self._http = HttpClient({REPLAY_HEADER.decode(): proofs.value.decode()})

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def send(
        self, upstream: str, path: str, request: dict[str, Any], *, salted: bool = False
    ) -> Sent:
        """A `salted` request asks to bypass the prefix cache. Its usage says whether it did."""
        api, url, body = api_for("POST", path), upstream + path, encode(request)
        assert api is not None
        if upstream not in self._judges:
            self._judges[upstream] = asyncio.create_task(self._judge_for(upstream))
        judge, headers = await asyncio.shield(self._judges[upstream]), {}
        if salted:
            body = with_fresh_salt(body)
            headers[SALT_HEADER.decode()] = (own_salt(body) or b"").decode()
        try:
            async with self._http.stream(
                "POST", url, body, timeout=self._timeout, token=self._api_key, headers=headers
            ) as response:
                if response.status != 200:
                    hint = "; set SGLANG_WATCHDOG_API_KEY" if response.status in (401, 403) else ""
                    return Sent(problem=f"HTTP {response.status}{hint}")
                observer = judge.observer(api, body, response.content_type)
                async for data in response.content.iter_any():
                    observer.feed(data)
        except HttpError as error:
            return Sent(problem=str(error))
        judgement = observer.finish(complete=True)
        if not judgement.verdict:
            return Sent(problem=str(judgement.skipped).replace("_", " "))
        return Sent(judgement)

    async def _judge_for(self, upstream: str) -> Judge:
        """The engine is asked once which model it serves, since that decides what is markup."""
        client = EngineClient(upstream, self._api_key)
        try:
            found = await client.identify(Role.REGULAR)
        finally:
            await client.close()
        model = ServedModel.of([found.model_facts] if isinstance(found, Identity) else [])
        return Judge(self._settings, lambda _: model)
