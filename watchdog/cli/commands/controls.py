"""`status`, `pause`, `resume`, `restart`, `drain` and `remedy`: talk to a running watchdog."""

import asyncio
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from ...common.errors import UserError
from ...recovery.settings import Remedy
from ..admin_api import AdminApi, AdminError
from ..finding import find_watchdog
from ..options import AsJson, ConfigFile, Engine, seconds
from ..output import print_json, say
from ..status_output import StatusReply, is_usable, show_fleet, show_status, urgency

FLEET_AT_ONCE = 64
FLEET_TIME_LIMIT = 10.0
_FLUSH_LIMIT = 600.0
_STATUS_KEYS = {"engines", "receivers", "store"}

Admin = Annotated[
    str | None,
    typer.Option(
        "--admin",
        metavar="HOST:PORT",
        help="An admin listener, or its URL; by default this host's.",
    ),
]
Admins = Annotated[
    list[str] | None,
    typer.Option(
        "--admin",
        metavar="HOST:PORT",
        help="An admin listener, or its URL; by default this host's. Repeat it to see a fleet.",
    ),
]


def status(admin: Admins = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show each engine's state and why. Exits with 1 if one is corrupt, or is needed and out."""
    try:
        all_serve = _show(admin or [], config, as_json)
    except KeyError as missing:
        problem = f"a watchdog's status has no {missing}, so it is of another release than this"
        raise UserError(f"{problem} command; upgrade it, or give --json") from None
    raise typer.Exit(0 if all_serve else 1)


def _show(admins: list[str], config: Path | None, as_json: bool) -> bool:
    if len(admins) > 1:
        apis = {api.url: api for api in (find_watchdog(config, admin) for admin in admins)}
        fleet = sorted(asyncio.run(_ask_fleet(apis.values())), key=urgency)
        if as_json:
            print_json({"watchdogs": fleet})
        else:
            show_fleet(fleet)
        return all(each.status and is_usable(each.status) for each in fleet)
    api = find_watchdog(config, admins[0] if admins else None)
    found = asyncio.run(api.call("/api/status", keys=_STATUS_KEYS))
    (print_json if as_json else show_status)(found)
    return is_usable(found)


async def _ask_fleet(apis: Iterable[AdminApi]) -> list[StatusReply]:
    slots = asyncio.Semaphore(FLEET_AT_ONCE)

    async def ask(api: AdminApi) -> StatusReply:
        admin = api.url.removeprefix("http://")
        try:
            async with slots:
                found = await api.call(
                    "/api/status", keys=_STATUS_KEYS, timeout=FLEET_TIME_LIMIT, advice=""
                )
        except AdminError as error:
            return StatusReply(admin, problem=f"{error}.")
        return StatusReply(admin, found)

    return await asyncio.gather(*map(ask, apis))


def _steer(
    action: str, body: object, admin: str | None, config: Path | None, as_json: bool, done: str
) -> None:
    """`done` is the sentence to print, with `{}` for the names of the engines."""
    answer = asyncio.run(find_watchdog(config, admin).call(f"/api/{action}", body))
    if as_json:
        print_json(answer)
    else:
        say(done.format(", ".join(engine["name"] for engine in answer["engines"])))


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
    _steer("pause", body, admin, config, as_json, f"Recovery of {{}} is paused for {duration}.")


def resume(
    engine: Engine = None, admin: Admin = None, config: ConfigFile = None, as_json: AsJson = False
) -> None:
    """End a pause."""
    _steer("resume", {"engine": engine}, admin, config, as_json, "Recovery of {} is on again.")


def restart(
    engine: Engine = None, admin: Admin = None, config: ConfigFile = None, as_json: AsJson = False
) -> None:
    """Restart an engine now, even while paused. Open requests get time to finish."""
    sentence = "Restarting {}; `sglang-watchdog status` shows how it goes."
    _steer("restart", {"engine": engine}, admin, config, as_json, sentence)


def drain(
    undo: Annotated[bool, typer.Option("--undo", help="Accept requests again.")] = False,
    engine: Engine = None,
    admin: Admin = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Refuse new requests and report not ready, while open requests finish."""
    state = "accepts requests again" if undo else "refuses new requests until `drain --undo`"
    _steer(
        "undrain" if undo else "drain", {"engine": engine}, admin, config, as_json, f"{{}} {state}."
    )


def remedy(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="bypass_cache, cap_concurrency or flush_cache.")
    ],
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="By default 1h; at most 7d.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="For a cap; by default recovery.concurrency_cap.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Lift a bypass or a cap.")] = False,
    engine: Engine = None,
    admin: Admin = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Bypass the cache, cap the load, or flush the cache once open requests have finished."""
    chosen = name.strip().lower().replace("-", "_")
    if chosen not in (known := [each.value for each in Remedy if each is not Remedy.RESTART]):
        raise UserError(f"NAME is one of {', '.join(known)}")
    body = {"engine": engine, "remedy": chosen, "undo": undo, "limit": limit}
    given = {} if duration is None else {"for": seconds(duration, "--for")}
    api = find_watchdog(config, admin)
    answer = asyncio.run(
        api.call("/api/remedy", body | given, keys={"summary"}, timeout=_FLUSH_LIMIT)
    )
    if as_json:
        print_json(answer)
    else:
        say(answer["summary"])
