"""The addresses that a page links to. The admin listener serves both the status and the runbook."""

import ipaddress
from urllib.parse import urlsplit

from ..common.address import Address
from .settings import PagingSettings

_RUNBOOK_FILE = "docs/runbook.md"


def status_url_of(admin: Address, hostname: str, scheme: str) -> str | None:
    """The best guess at where on-call can open the admin listener.

    A wildcard address leads nowhere, so the host's name replaces it. A loopback address stays,
    since the listener answers at no other; it works on the host, or through a forwarded port.
    """
    if not admin.port:
        return None
    try:
        is_wildcard = ipaddress.ip_address(admin.host).is_unspecified
    except ValueError:
        is_wildcard = False
    return f"{scheme}://{admin._replace(host=hostname) if is_wildcard else admin}/"


def runbook_url(settings: PagingSettings) -> str:
    if settings.runbook_url or not settings.status_url:
        return settings.runbook_url or _RUNBOOK_FILE
    return _below(settings.status_url, "runbook")


def incident_url(settings: PagingSettings, incident: str) -> str | None:
    return settings.status_url and f"{_below(settings.status_url, '')}#/incidents/{incident}"


def is_link(address: str) -> bool:
    """The runbook's address may be a file's path, which no service can link to."""
    return address.startswith(("http://", "https://"))


def _below(base: str, name: str) -> str:
    """A proxy may serve the status page under a path, or need a query. Both are kept."""
    parts = urlsplit(base)
    return parts._replace(path=f"{parts.path.rstrip('/')}/{name}", fragment="").geturl()
