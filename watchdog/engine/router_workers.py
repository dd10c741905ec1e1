"""Reads the list of engines that SGLang's router gives at `/workers`."""

from collections.abc import Mapping
from typing import Any

from .roles import Role

WORKERS_ROUTE = "/workers"
_ROLES = {"prefill": Role.PREFILL, "decode": Role.DECODE}


def listed_workers(document: Mapping[str, Any]) -> dict[str, Role] | None:
    """Each engine's role by its URL, or None if this is no such list."""
    match document:
        case {"workers": [*workers]} if all(isinstance(each, dict) for each in workers):
            return {
                _url_of(each): _ROLES.get(str(each.get("worker_type")), Role.REGULAR)
                for each in workers
            }
    return None


def _url_of(worker: Mapping[str, Any]) -> str:
    """A router that knows of DP ranks lists each as URL@RANK."""
    url, _, rank = (listed := str(worker.get("url"))).rpartition("@")
    return (url if rank.isdecimal() else listed).rstrip("/")


def speaks_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))
