"""HTTP calls to a service that restarts engines."""

from typing import Any

from ...common.http import ConnectionFailure, HttpError, Reply, request
from ..errors import RestartError

_MAX_REPLY = 4 << 20


async def call(service: str, method: str, url: str, *, timeout: float, **options: Any) -> Reply:
    """Make a `request`. A failure raises a `RestartError` that names `service` and not the URL."""
    try:
        return await request(method, url, timeout=timeout, limit=_MAX_REPLY, **options)
    except HttpError as error:
        if error.failure is ConnectionFailure.SILENT:
            raise RestartError(f"{service} timed out after {timeout:g}s") from None
        raise unreachable(service, str(error)) from None


def unreachable(service: str, cause: str) -> RestartError:
    fix = "Check its address, and that the watchdog's user may connect to it."
    return RestartError(f"cannot reach {service}: {cause}", fix=fix)


def error_message(reply: Reply) -> str:
    """Docker and Kubernetes both explain an error in the field `message`."""
    return f"{reply.status} {str(reply.document.get('message', ''))[:300]}".strip()
