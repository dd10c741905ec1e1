"""`status`, `pause`, `resume`, `restart` and `drain`: talk to a running watchdog."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

import typer

from ...common.errors import UserError
from ..options import AsJson, ConfigFile, Engine, seconds
from ..output import print_json, say
from ..status_output import StatusReply, serves, show_fleet, show_status, urgency

FLEET_AT_ONCE = 64
FLEET_TIME_LIMIT = 10.0

Admin = Annotated[
    str | None,
    typer.Option(
        "--admin", metavar="HOST:PORT", help="The watchdog's admin listener (127.0.0.1:30081)."
    ),
]
Admins = Annotated[
    list[str] | None,
    typer.Option(
        "--admin",
        metavar="HOST:PORT",
        help="The watchdog's admin listener (127.0.0.1:30081). Repeat it to see a fleet.",
    ),
]


def _call(
    admin: str | None, config: Path | None, path: str, body: dict[str, Any] | None = None
) -> dict[str, Any]:
    from ...common.http import HttpError, request
    from ...service.config.sources import load_admin

    url, token = load_admin(config, admin)
    method = "GET" if body is None else "POST"
    try:
        reply = asyncio.run(request(method, url + path, body, timeout=30, token=token))
    except HttpError:
        raise UserError(f"no watchdog answers at {url}; give --admin or --config") from None
    if reply.status == 200 and "engines" in reply.document:
        return reply.document
    stranger = f"{url} is no watchdog's admin listener (HTTP {reply.status})"
    hint = "; set SGLANG_WATCHDOG_ADMIN_TOKEN" if reply.status == 401 else ""
    raise UserError(f"{reply.document.get('detail', stranger)}{hint}")


def status(admin: Admins = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show each engine's state and the reason. Exits with 1 if one that is needed is out."""
    if admin and len(admin) > 1:
        fleet = sorted(_ask_fleet(admin, config), key=urgency)
        if as_json:
            print_json({"watchdogs": fleet})
        else:
            show_fleet(fleet)
        raise typer.Exit(0 if all(each.status and serves(each.status) for each in fleet) else 1)
    found = _call(admin[0] if admin else None, config, "/api/status")
    if as_json:
        print_json(found)
    else:
        show_status(found)
    raise typer.Exit(0 if serves(found) else 1)


def _ask_fleet(admins: list[str], config: Path | None) -> list[StatusReply]:
    """The status needs no token, so none is sent around the fleet."""
    from ...common.http import HttpError, request
    from ...service.config.sources import load_admin

    urls = dict.fromkeys(load_admin(config, admin)[0] for admin in admins)
    slots = asyncio.Semaphore(FLEET_AT_ONCE)

    async def ask(url: str) -> StatusReply:
        admin = url.removeprefix("http://")
        try:
            async with slots:
                reply = await request("GET", f"{url}/api/status", timeout=FLEET_TIME_LIMIT)
        except HttpError as error:
            return StatusReply(admin, problem=f"No watchdog answers: {error}.")
        if reply.status == 200 and {"engines", "receivers", "store"} <= reply.document.keys():
            return StatusReply(admin, reply.document)
        return StatusReply(
            admin, problem=f"It is no watchdog's admin listener (HTTP {reply.status})."
        )

    async def ask_all() -> list[StatusReply]:
        return await asyncio.gather(*map(ask, urls))

    return asyncio.run(ask_all())


def _confirm(answer: dict[str, Any], as_json: bool, sentence: str) -> None:
    if as_json:
        print_json(answer)
    else:
        say(sentence.format(", ".join(engine["name"] for engine in answer["engines"])))


def pause(
    duration: Annotated[str, typer.Option("--for", metavar="DURATION", help="At most 7d.")] = "30m",
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown in the status.")] = "",
    engine: Engine = None,
    admin: Admin = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Stop automatic restarts for a while. Watching and paging go on."""
    body = {"engine": engine, "for": seconds(duration, "--for"), "reason": reason}
    answer = _call(admin, config, "/api/pause", body)
    _confirm(answer, as_json, f"Recovery of {{}} is paused for {duration}.")


def resume(
    engine: Engine = None, admin: Admin = None, config: ConfigFile = None, as_json: AsJson = False
) -> None:
    """End a pause."""
    answer = _call(admin, config, "/api/resume", {"engine": engine})
    _confirm(answer, as_json, "Recovery of {} is on again.")


def restart(
    engine: Engine = None, admin: Admin = None, config: ConfigFile = None, as_json: AsJson = False
) -> None:
    """Restart an engine now, even while paused. Open requests get time to finish."""
    sentence = "Restarting {}; `sglang-watchdog status` shows how it goes."
    _confirm(_call(admin, config, "/api/restart", {"engine": engine}), as_json, sentence)


def drain(
    undo: Annotated[bool, typer.Option("--undo", help="Accept requests again.")] = False,
    engine: Engine = None,
    admin: Admin = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Refuse new requests and report not ready, while open requests finish."""
    answer = _call(admin, config, "/api/undrain" if undo else "/api/drain", {"engine": engine})
    state = "accepts requests again" if undo else "refuses new requests until `drain --undo`"
    _confirm(answer, as_json, f"{{}} {state}.")
