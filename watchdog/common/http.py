"""The HTTP client for every call that the watchdog makes on its own behalf."""

import errno
import json
import os
import re
import socket
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import aiohttp

from .tls import TlsSettings, describe_refusal

MAX_REPLY = 16 << 20
_LOCAL_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL)
_TLS_FIXES = {
    "not trusted": "set tls.ca to its issuer",
    "another name": "set tls.server_name to a name in it",
    "not speak TLS": "set tls.cert there",
}

Response = aiohttp.ClientResponse


class ConnectionFailure(Enum):
    REFUSED = auto()
    UNREACHABLE = auto()
    SILENT = auto()
    """The server gives no answer in time."""
    DROPPED = auto()
    OWN = auto()
    """The fault is on the watchdog's side, and says nothing about the server."""


class HttpError(Exception):
    """A request got no complete response. The message never holds the URL."""

    def __init__(self, error: Exception, advice: str = "") -> None:
        super().__init__(describe_error(error) + advice)
        self.failure = _classify(error)


class Reply(NamedTuple):
    status: int
    body: bytes

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def document(self) -> dict[str, Any]:
        """The body as a JSON object; empty if it is anything else."""
        try:
            document = json.loads(self.body)
        except (ValueError, RecursionError):
            return {}
        return document if isinstance(document, dict) else {}


class HttpClient:
    """A pool of connections. Create it on the event loop, and close it with `aclose`.

    It follows no redirect, which could carry secrets elsewhere and would turn a POST into a GET
    that succeeds. It uses the proxy that the environment names only if `use_proxy` is set.

    For calls to watchdogs, give the `tls` settings. If any is set, an http URL is called as https.
    """

    def __init__(
        self,
        headers: Mapping[str, str] | None = None,
        *,
        unix_socket: str = "",
        tls: TlsSettings | ssl.SSLContext | bool = True,
        use_proxy: bool = False,
    ) -> None:
        self._tls = tls
        # SGLang closes an idle connection after 5 s, so the pool must drop it sooner.
        connector = (
            aiohttp.UnixConnector(unix_socket)
            if unix_socket
            else aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
        )
        self._session = aiohttp.ClientSession(
            connector=connector, headers=headers, trust_env=use_proxy
        )

    @property
    def closed(self) -> bool:
        return self._session.closed

    @property
    def headers(self) -> Mapping[str, str]:
        return self._session.headers

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def stream(
        self,
        method: str,
        url: str,
        body: object = None,
        *,
        timeout: float | None,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[Response]:
        """Send a request, and yield the response with its body unread.

        `body` is JSON, either as bytes or as a value to encode. `timeout` also covers reading the
        response, and a failure at any point raises `HttpError`.
        """
        own = {"Authorization": f"Bearer {token}"} if token else {}
        if body is not None:
            own["Content-Type"] = "application/json"
        tls, name = self._tls, None
        if isinstance(tls, TlsSettings):
            url = re.sub("(?i)^http:", "https:", url) if tls.is_set else url
            name = tls.server_name
            tls = tls.client_context() if tls.is_set else True
        try:
            async with self._session.request(
                method,
                url,
                data=body if isinstance(body, bytes | None) else json.dumps(body).encode(),
                headers={**own, **(headers or {})},
                # By default aiohttp rounds a time limit over 5 s up to a whole second.
                timeout=aiohttp.ClientTimeout(total=timeout, ceil_threshold=3600),
                allow_redirects=False,
                ssl=tls,
                server_hostname=name,
            ) as response:
                yield response
        except (aiohttp.ClientError, OSError, ValueError) as error:
            advice = _advice(error, url) if isinstance(self._tls, TlsSettings) else ""
            raise HttpError(error, advice) from None


def _advice(error: Exception, url: str) -> str:
    """The setting to look at, when the TLS of a watchdog and of its caller may not fit."""
    said = describe_error(error)
    if url.startswith("http:") and _classify(error) is ConnectionFailure.DROPPED:
        return "; if it speaks TLS, set tls.ca here"
    return next((f"; {fix}" for end, fix in _TLS_FIXES.items() if said.endswith(end)), "")


async def read_reply(response: Response, limit: int = MAX_REPLY) -> Reply:
    """Read the body, and cut it off at `limit` bytes."""
    data = bytearray()
    while piece := await response.content.read(limit - len(data)):
        data += piece
    return Reply(response.status, bytes(data))


async def request(
    method: str,
    url: str,
    body: object = None,
    *,
    timeout: float,
    token: str | None = None,
    unix_socket: str = "",
    tls: TlsSettings | ssl.SSLContext | bool = True,
    limit: int = MAX_REPLY,
) -> Reply:
    """Make one request on a connection of its own. A failure raises `HttpError`."""
    async with (
        aclosing(HttpClient(unix_socket=unix_socket, tls=tls)) as client,
        client.stream(method, url, body, timeout=timeout, token=token) as response,
    ):
        return await read_reply(response, limit)


def describe_error(error: Exception) -> str:
    """Say why a connection or a request failed, without the URL, which may hold a secret."""
    match error:
        case TimeoutError():
            return "no answer in time"
        case (
            aiohttp.ClientConnectorCertificateError(certificate_error=ssl.SSLError() as cause)
            | aiohttp.ClientSSLError(os_error=ssl.SSLError() as cause)
            | (ssl.SSLError() as cause)
        ):
            return describe_refusal(cause)
        case aiohttp.ClientConnectorDNSError() | socket.gaierror():
            return "its host name does not resolve"
        case aiohttp.ClientProxyConnectionError() | aiohttp.ClientHttpProxyError():
            return "the proxy in the environment did not connect it"
        case aiohttp.ServerDisconnectedError():
            return "it closed the connection without an answer"
        case aiohttp.ClientPayloadError():
            return "the connection broke"
        case OSError(errno=int(number)):
            return os.strerror(number).lower()
    return f"the request failed ({type(error).__name__})"


def _classify(error: Exception) -> ConnectionFailure:
    match error:
        case TimeoutError():
            return ConnectionFailure.SILENT
        case aiohttp.ClientSSLError() | ssl.SSLError():
            return ConnectionFailure.OWN
        case aiohttp.ClientConnectorError() if error.errno in _LOCAL_ERRORS:
            return ConnectionFailure.OWN
        case aiohttp.ClientConnectorError():
            # When a host name has several addresses, their errors may be joined in one message.
            refused = error.errno == errno.ECONNREFUSED or "Errno 111" in str(error.os_error)
            return ConnectionFailure.REFUSED if refused else ConnectionFailure.UNREACHABLE
        case aiohttp.ClientError() | OSError():
            return ConnectionFailure.DROPPED
    return ConnectionFailure.OWN
