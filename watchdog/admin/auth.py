"""Who may change things, or read private text, through the admin listener."""

import hmac
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from pydantic import SecretStr

from ..common.address import is_loopback


class Guard:
    """Two FastAPI dependencies: `Depends(guard.change)` and `Depends(guard.private)`.

    `host` is the address that the admin listener is bound to. If a token is set, it is required
    even on loopback, which is open to every user of the machine and to any proxy on it.
    """

    def __init__(self, host: str, token: SecretStr | None) -> None:
        self._on_loopback = is_loopback(host)
        self.token = token

    async def change(self, request: Request) -> None:
        """For routes that change anything."""
        self._admit(request, "change anything")

    async def private(self, request: Request) -> None:
        """For routes that return prompts or model output."""
        self._admit(request, "read captured text")

    def _admit(self, request: Request, purpose: str) -> None:
        if _from_another_origin(request):
            raise HTTPException(403, "requests from other web origins are refused")
        if self.token is not None:
            if not _has_token(request, self.token):
                problem = "wrong" if request.headers.get("authorization") else "missing"
                raise HTTPException(
                    401,
                    f"the admin token is needed to {purpose}, and it is {problem}",
                    headers={"WWW-Authenticate": "Bearer"},
                )
        elif not self._on_loopback:
            raise HTTPException(
                403, f"the admin listener is not on loopback, so set admin_token to {purpose}"
            )
        elif not is_loopback(_host_name(request.headers.get("host", "localhost"))):
            # DNS rebinding: a site whose name resolves to 127.0.0.1 would count as the same origin.
            raise HTTPException(403, "use localhost or 127.0.0.1 as the host, or set admin_token")


def _from_another_origin(request: Request) -> bool:
    # Prefer the browser's Sec-Fetch-Site, which stays right behind a proxy that rewrites Host.
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site not in ("same-origin", "none")
    if (origin := request.headers.get("origin")) is None:
        return False
    host = request.headers.get("host", "").lower()
    return origin.lower() not in (f"http://{host}", f"https://{host}")


def _has_token(request: Request, token: SecretStr) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(
        given.strip().encode("latin-1"), token.get_secret_value().encode()
    )


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
