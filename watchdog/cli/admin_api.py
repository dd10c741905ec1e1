"""Calls a running watchdog's admin API, and says in the user's terms why a call failed."""

from collections.abc import Set
from typing import Any, NamedTuple

from ..common.errors import UserError
from ..common.tls import TlsSettings

_UNKNOWN_ROUTE = ("Not Found", "Method Not Allowed")
"""What FastAPI says of a route that it lacks. An engine's own port says it too."""


class AdminError(UserError):
    def __init__(self, message: str, status: int | None, *, is_absent: bool = False) -> None:
        super().__init__(message)
        self.status = status
        """None if there was no answer."""
        self.is_absent = is_absent
        """Whether nothing listens there."""


class AdminApi(NamedTuple):
    url: str
    token: str | None
    tls: TlsSettings

    async def call(
        self,
        path: str,
        body: object = None,
        *,
        keys: Set[str] = {"engines"},
        timeout: float = 30.0,
        advice: str = "; give --admin or --config",
    ) -> dict[str, Any]:
        """GET the path, or POST the body to it. An answer without these `keys` is no watchdog's.

        `advice` ends the error that says that nothing listens.
        """
        from ..common.http import ConnectionFailure, HttpError, request

        method = "GET" if body is None else "POST"
        try:
            reply = await request(
                method, self.url + path, body, timeout=timeout, token=self.token, tls=self.tls
            )
        except HttpError as error:
            is_absent = error.failure in (ConnectionFailure.REFUSED, ConnectionFailure.UNREACHABLE)
            problem = f"no watchdog answers at {self.url} ({error}){advice if is_absent else ''}"
            raise AdminError(problem, None, is_absent=is_absent) from None
        if reply.ok and keys <= reply.document.keys():
            return reply.document
        detail = reply.document.get("detail")
        if reply.ok or not isinstance(detail, str) or detail in _UNKNOWN_ROUTE:
            detail = f"{self.url} is no watchdog's admin listener (HTTP {reply.status})"
        elif reply.status == 401:
            detail += "; set SGLANG_WATCHDOG_ADMIN_TOKEN"
        raise AdminError(detail, reply.status)
