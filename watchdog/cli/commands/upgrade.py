"""`upgrade`: has a running watchdog hand over to the installed version."""

import asyncio
from typing import Any

from ...common.durations import describe_duration
from ...common.errors import UserError
from ..admin_api import AdminApi, AdminError
from ..finding import find_watchdog
from ..options import AsJson, ConfigFile
from ..output import print_json, say
from .controls import Admin

_TIME_LIMIT = 200.0
"""Longer than the watchdog's own limits for the new process, taken together."""


async def _ask(api: AdminApi) -> dict[str, Any]:
    await api.call("/api/status")  # After this, silence may mean that it was upgraded.
    try:
        return await api.call("/api/upgrade", {}, keys={"old", "new"}, timeout=_TIME_LIMIT)
    except AdminError as error:
        problem = f"not upgraded, and the running watchdog goes on: {error}"
        if error.status is None:
            problem = "the watchdog gave no answer; its log says whether it was upgraded"
        elif error.status in (404, 405):
            problem = f"the watchdog at {api.url} is of a release that cannot hand over; restart it"
        raise UserError(problem) from None


def upgrade(admin: Admin = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Replace the running watchdog with the installed version. No request or engine is stopped."""
    answer = asyncio.run(_ask(find_watchdog(config, admin)))
    # The process that is replaced answers. If it leaves these out, it is of other code than this.
    done: dict[str, Any] = {"upgraded": True, "changed_settings": None} | answer
    old, new, count = done["old"], done["new"], done["open_requests"]
    if as_json:
        print_json(done)
        return
    if old["version"] != new["version"] or done["upgraded"]:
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
        changed = ", ".join(done["changed_settings"])
        settings = f"new settings for {changed}" if changed else "the same settings"
        say(f"A new process (pid {new['pid']}) has replaced pid {old['pid']}, with {settings}.")
    if count:
        say(
            f"The old process exits once its open requests ({count}) have finished, or after "
            f"{describe_duration(done['grace'])}."
        )
