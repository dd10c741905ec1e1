"""Who may use the admin listener, and who may change things or read private text there."""

import hmac
import os
import re
from collections.abc import Callable
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from ...common.address import is_loopback
from . import peers

_bearer = HTTPBearer(scheme_name="admin_token", auto_error=False)
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]

_OPEN = re.compile(r"/metrics|/(livez|readyz)(/.*)?|/|/runbook|/static/[^/]+")
"""Metrics, probes, and the files that are the same in every installation."""
_HELD_REQUEST = re.compile(r"/api/(captures|incidents)/[^/]+/request")


class Guard:
    """The middleware `guard.around`, and the dependencies `guard.change` and `guard.private`.

    `host` is the address that the admin listener is bound to. If a token is set, everyone needs
    it. Otherwise only those are admitted who could read the state directory and signal the process.
    `key` is in that directory. With a token set, it opens only the requests that are in memory.
    """

    def __init__(
        self, host: str, token: SecretStr | None, key: str, on_refusal: Callable[[], object]
    ) -> None:
        self._on_loopback = is_loopback(host)
        self._key, self._on_refusal = key, on_refusal
        self.token = token

    def around(self, app: ASGIApp) -> ASGIApp:
        """Off loopback it guards every path that is not listed as open, whatever its route says."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            answer, request = app, Request(scope)
            if not (_OPEN.fullmatch(scope["path"]) or (self.token is None and _is_local(request))):
                try:
                    await self._admit(request, await _bearer(request), "use the API")
                except HTTPException as error:
                    answer = JSONResponse(
                        {"detail": error.detail}, error.status_code, error.headers
                    )
            await answer(scope, receive, send)

        return app if self._on_loopback else guarded

    async def change(self, request: Request, given: Bearer) -> None:
        """For routes that change anything."""
        await self._admit(request, given, "change anything")

    async def private(self, request: Request, given: Bearer) -> None:
        """For routes that return prompts or model output."""
        await self._admit(request, given, "read captured text")

    async def _admit(self, request: Request, given: Bearer, purpose: str) -> None:
        if refusal := await self._refusal(request, given, purpose):
            self._on_refusal()
            raise refusal

    async def _refusal(self, request: Request, given: Bearer, purpose: str) -> HTTPException | None:
        has_key = is_token(given, self._key)
        if has_key and (self.token is None or _HELD_REQUEST.fullmatch(request.scope["path"])):
            return None
        if _from_another_origin(request):
            return HTTPException(403, "requests from other web origins are refused")
        if self.token is not None:
            if is_token(given, self.token.get_secret_value()):
                return None
            problem = "wrong" if request.headers.get("authorization") and not has_key else "missing"
            return HTTPException(
                401,
                f"the admin token is needed to {purpose}, and it is {problem}",
                headers={"WWW-Authenticate": "Bearer"},
            )
        if not self._on_loopback:
            return HTTPException(
                403,
                f"the admin listener is not on loopback, so a token is needed to {purpose}; "
                "set admin_token (SGLANG_WATCHDOG_ADMIN_TOKEN) where the watchdog runs",
            )
        if not _names_loopback(request):
            # DNS rebinding: a site whose name resolves to 127.0.0.1 would count as the same origin.
            return HTTPException(403, "use localhost or 127.0.0.1 as the host, or set admin_token")
        peer, own = request.scope.get("client"), request.scope.get("server")
        user = await run_in_threadpool(peers.user_of, peer, own) if peer and own else None
        if user in (0, os.geteuid()):
            return None
        whose = "this connection's user is unknown" if user is None else f"this is uid {user}"
        return HTTPException(
            403,
            f"only root and the watchdog's own user may {purpose}, and {whose}; "
            "use sudo, or set admin_token",
        )


def _from_another_origin(request: Request) -> bool:
    # Prefer the browser's Sec-Fetch-Site, which stays right behind a proxy that rewrites Host.
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site not in ("same-origin", "none")
    if (origin := request.headers.get("origin")) is None:
        return False
    host = request.headers.get("host", "").lower()
    return origin.lower() not in (f"http://{host}", f"https://{host}")


def is_token(given: Bearer, token: str) -> bool:
    return (
        hmac.compare_digest(given.credentials.encode("latin-1"), token.encode()) if given else False
    )


def _is_local(request: Request) -> bool:
    """Whether it could have reached a listener on loopback, and not by DNS rebinding."""
    ends = request.scope.get("client"), request.scope.get("server")
    return all(end and is_loopback(end[0]) for end in ends) and _names_loopback(request)


def _names_loopback(request: Request) -> bool:
    try:
        return is_loopback(urlsplit(f"//{request.headers.get('host', 'localhost')}").hostname or "")
    except ValueError:
        return False
