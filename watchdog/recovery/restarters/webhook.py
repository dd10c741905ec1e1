"""Ask another service to restart the engine."""

import asyncio
import uuid

from ...common.http import describe_error
from ...engine.command import address_of
from ..errors import RestartError
from ..replacement import Replacement
from ..settings import RestartWebhookSettings
from .base import Restarter
from .http import call, unreachable

_SERVICE = "the restart webhook"


class WebhookRestarter(Restarter):
    name = "webhook"
    is_hook = True

    def __init__(self, settings: RestartWebhookSettings) -> None:
        self._url = settings.url
        self._token = settings.token

    async def restart(self, replacement: Replacement) -> str:
        engine = replacement.engine
        if engine.restart.kill_first:
            await replacement.kill_old()
        # This is never retried: if only the answer was lost, a retry could kill the new engine.
        reply = await call(
            _SERVICE,
            "POST",
            self._url.get_secret_value(),
            timeout=engine.restart.timeout,
            token=self._token.get_secret_value() if self._token else None,
            body={
                "id": uuid.uuid4().hex,
                "action": "restart",
                "engine": engine.name,
                "reason": replacement.decision.reason,
                "summary": replacement.decision.summary,
            },
        )
        answer = f"{_SERVICE} answered {reply.status}"
        if not reply.ok:
            raise RestartError(answer, output=reply.body[:2000].decode(errors="replace"))
        return answer

    async def check(self) -> str:
        """Connect and send nothing, since some receivers act on a request of any kind."""
        url = self._url.get_secret_value()
        try:
            async with asyncio.timeout(10):
                _, writer = await asyncio.open_connection(
                    *address_of(url), ssl=url.lower().startswith("https") or None
                )
        except OSError as error:
            raise unreachable(_SERVICE, describe_error(error)) from None
        writer.close()
        return f"{_SERVICE} accepts connections; only a restart can try its path and token"
