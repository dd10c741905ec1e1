"""`upgrade`: has a running watchdog hand over to the installed version."""

import asyncio
from typing import Any

from ...common.durations import describe_duration
from ...common.errors import UserError
from ..options import AsJson, ConfigFile
from ..output import print_json, say
from .controls import Admin

_TIME_LIMIT = 200.0
"""Longer than the watchdog's own limits for the new process, taken together."""


async def _ask(url: str, token: str | None) -> dict[str, Any]:
    from ...common.http import HttpError, request

    try:
        status = await request("GET", f"{url}/api/status", timeout=30, token=token)
    except HttpError:
        raise UserError(f"no watchdog answers at {url}; give --admin or --config") from None
    if "engines" not in status.document:
        raise UserError(f"{url} is no watchdog's admin listener (HTTP {status.status})")
    try:
        reply = await request("POST", f"{url}/api/upgrade", {}, timeout=_TIME_LIMIT, token=token)
    except HttpError:
        raise UserError(
            "the watchdog gave no answer; its log says whether it was upgraded"
        ) from None
    if reply.ok:
        return reply.document
    if reply.status in (404, 405):
        raise UserError(
            f"the watchdog at {url} is of a release that cannot hand over; restart it this once "
            "(under `run`, that reloads the model), and later versions will need no restart"
        )
    hint = "; set SGLANG_WATCHDOG_ADMIN_TOKEN" if reply.status == 401 else ""
    detail = reply.document.get("detail", f"HTTP {reply.status}")
    raise UserError(f"not upgraded, and the running watchdog goes on: {detail}{hint}")


def _describe_changes(keys: list[str] | None) -> str:
    if keys is None:
        return "and has read the settings anew"
    return f"with new settings for {', '.join(keys)}" if keys else "with the same settings"


def upgrade(admin: Admin = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Replace the running watchdog with the installed version. No request or engine is stopped."""
    from ...service.config.sources import load_admin

    done = asyncio.run(_ask(*load_admin(config, admin)))
    old, new, count = done["old"], done["new"], done["open_requests"]
    # A running 0.1.0 does not say, and any later code has another version.
    done.setdefault("upgraded", old["version"] != new["version"])
    if as_json:
        print_json(done)
        return
    if done["upgraded"]:
        build = " It is another build of that version." if old["version"] == new["version"] else ""
        say(
            f"Version {new['version']} (pid {new['pid']}) has taken over from {old['version']} "
            f"(pid {old['pid']}).{build}"
        )
    else:
        say(
            f"Nothing was upgraded: the installed code is the running code ({old['version']}). "
            "To upgrade, install the new version where the watchdog was started from."
        )
        settings = _describe_changes(done.get("changed_settings"))
        say(f"A new process (pid {new['pid']}) has replaced pid {old['pid']}, {settings}.")
    if count:
        say(
            f"The old process exits once its open requests ({count}) have finished, or after "
            f"{describe_duration(done['grace'])}."
        )
