"""TLS between watchdogs, and between a watchdog and its commands."""

import functools
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

import structlog
from pydantic import AfterValidator, model_validator

from .errors import UserError
from .setting_types import Section

log = structlog.get_logger()

_File = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


def _check_name(name: str) -> str:
    with suppress(UnicodeError):
        if name.encode("idna") and name.isprintable() and not set(name) & set("/* "):
            return name
    raise ValueError("not a host name; write it like watchdog.example.com")


class TlsSettings(Section):
    cert: _File | None = None
    """A PEM certificate with its chain. With it, the admin and worker listeners speak only TLS."""
    key: _File | None = None
    """Its private key, in PEM and without a password."""
    ca: _File | None = None
    """The PEM certificates that a watchdog's own is checked against; unset, the system's."""
    server_name: Annotated[str, AfterValidator(_check_name)] | None = None
    """The name that a watchdog's certificate must have; unset, the address that it is asked at."""

    @model_validator(mode="after")
    def _is_a_pair(self) -> Self:
        if (self.cert is None) != (self.key is None):
            raise ValueError("give both cert and key, or neither")
        return self

    @property
    def is_set(self) -> bool:
        """With any of them, watchdogs are called only over TLS."""
        return bool(self.cert or self.ca or self.server_name)

    @property
    def scheme(self) -> str:
        """That of this watchdog's own listeners."""
        return "https" if self.cert else "http"

    def server_context(self) -> ssl.SSLContext | None:
        return _rotating(_for_server, self.cert, self.key).current() if self.cert else None

    def client_context(self) -> ssl.SSLContext:
        return _rotating(_for_client, self.ca).current()

    def check_files(self) -> None:
        """Raises `UserError`. Once this has passed, no later state of the files is an error."""
        if self.is_set:
            self.server_context()
            self.client_context()

    def own_certificate_warning(self, host: str) -> str | None:
        """Why a command with these settings would refuse this watchdog, if it asked at `host`."""
        if (context := self.server_context()) is None:
            return None
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = self.client_context().wrap_bio(back, there, False, self.server_name or host)
        try:
            for side in client, context.wrap_bio(there, back, server_side=True), client:
                with suppress(ssl.SSLWantReadError):
                    side.do_handshake()
        except ssl.SSLError as error:
            return f"commands on this host cannot ask the watchdog, since {describe_refusal(error)}"
        return None


def describe_refusal(error: ssl.SSLError) -> str:
    """Why a client has ended a handshake. The codes are OpenSSL's `X509_V_ERR_…`."""
    match getattr(error, "verify_code", None):
        case None if getattr(error, "reason", "") in (
            "WRONG_VERSION_NUMBER",
            "RECORD_LAYER_FAILURE",
        ):
            return "it does not speak TLS"
        case None:
            return "the TLS handshake failed"
        case 9:
            return "its TLS certificate is not valid yet"
        case 10:
            return "its TLS certificate has expired"
        case 62 | 64:
            return "its TLS certificate is for another name"
    return "its TLS certificate is not trusted"


class _Rotating:
    """A context that follows its files. While they are bad or half written, the last good holds."""

    def __init__(self, build: Callable[..., ssl.SSLContext], *paths: Path | None) -> None:
        self._build, self._paths = build, paths
        self._seen = self._versions()
        self._context = build(*paths)

    def current(self) -> ssl.SSLContext:
        if (versions := self._versions()) != self._seen:
            self._seen = versions
            try:
                self._context = self._build(*self._paths)
                log.info("read the changed TLS files", file=str(self._paths[0]))
            except UserError as error:
                log.error("the TLS files were not read, and the old ones hold", problem=str(error))
        return self._context

    def _versions(self) -> list[tuple[int, int, int]]:
        versions = []
        for path in filter(None, self._paths):
            with suppress(OSError):
                found = path.stat()
                versions.append((found.st_ino, found.st_ctime_ns, found.st_size))
        return versions


_rotating = functools.cache(_Rotating)
"""It is filled before the supervisor forks, so bad files do not stop the recovery from a crash."""


def _certificates_in(path: Path, setting: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=path)
    except ssl.SSLError:
        raise UserError(f"{setting}: {path} holds no certificate in PEM form") from None
    except OSError as error:
        raise UserError(f"{setting}: cannot read {path}: {error.strerror}") from None


def _for_client(ca: Path | None) -> ssl.SSLContext:
    return _certificates_in(ca, "tls.ca") if ca else ssl.create_default_context()


def _for_server(cert: Path, key: Path) -> ssl.SSLContext:
    def refuse_password() -> str:  # OpenSSL would ask for it on the terminal.
        raise UserError(f"tls.key: {key} has a password; give the key without one")

    _certificates_in(cert, "tls.cert")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise UserError(f"tls.key: {key} is not the key of the certificate {cert}") from None
        if error.reason and error.reason != "PEM_LIB":
            cause = error.reason.lower().replace("_", " ")
            raise UserError(f"tls.cert: OpenSSL refuses {cert}: {cause}") from None
        raise UserError(f"tls.key: {key} holds no private key in PEM form") from None
    except OSError as error:
        raise UserError(f"tls.key: cannot read {key}: {error.strerror}") from None
    return context
