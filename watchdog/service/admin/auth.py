"""Who may change things, or read private text, through the admin listener."""

import hmac
import os
from collections.abc import Callable
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import SecretStr

from ...common.address import is_loopback
from . import peers

Bearer = Annotated[
    HTTPAuthorizationCredentials | None,
    Depends(HTTPBearer(scheme_name="admin_token", auto_error=False)),
]


class Guard:
    """Two FastAPI dependencies: `Depends(guard.change)` and `Depends(guard.private)`.

    `host` is the address that the admin listener is bound to. If a token is set, everyone needs
    it. Otherwise only those are admitted who could read the state directory and signal the process.
    """

    def __init__(
        self, host: str, token: SecretStr | None, on_refusal: Callable[[], object] = tuple
    ) -> None:
        self._on_loopback = is_loopback(host)
        self._on_refusal = on_refusal
        self.token = token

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
        if _from_another_origin(request):
            return HTTPException(403, "requests from other web origins are refused")
        if self.token is not None:
            if is_token(given, self.token.get_secret_value()):
                return None
            problem = "wrong" if request.headers.get("authorization") else "missing"
            return HTTPException(
                401,
                f"the admin token is needed to {purpose}, and it is {problem}",
                headers={"WWW-Authenticate": "Bearer"},
            )
        if not self._on_loopback:
            return HTTPException(
                403, f"the admin listener is not on loopback, so set admin_token to {purpose}"
            )
        if not is_loopback(_host_name(request.headers.get("host", "localhost"))):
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


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
