"""`audit` and `affected`: whose fault one response was, and whom an incident has hurt."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlencode

import msgspec
import typer

from ...checks.cache.audit import Audit, AuditOutcome
from ...common.errors import UserError
from ...service.config.model import Config
from ...service.config.sources import load_config
from ...store.reader import Store
from ...store.records import Capture
from ...wire.routes import ApiFormat
from ..admin_api import AdminApi, AdminError
from ..finding import find_watchdog
from ..options import AsJson, ConfigFile, StateDir, option, state_dir_of
from ..output import local_time, print_json, print_table, say
from ..trial_options import base_url, engine_access
from .controls import Admin
from .inspect import read_file, read_request

if TYPE_CHECKING:
    from ...checks.cache.turns import RealTurn

_TIME_LIMIT = 660.0
_UNLESS_FLUSHED = "A sound cache shows nothing if the prompt has been computed anew since."
_NOT_KEPT = (
    "is not in the watchdog's memory, which holds the last turns of up to 2 MiB. Save its "
    "request and its response, and give `audit FILE --request FILE`"
)


def audit(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="ID|FILE",
            help="A response id, X-Request-Id, trace id or capture id; or a saved response.",
        ),
    ],
    request: Annotated[Path | None, option("FILE", "The saved response's request.")] = None,
    upstream: Annotated[
        str | None, option("URL", "The engine that gave the saved response, or its router.")
    ] = None,
    admin: Admin = None,
    state_dir: StateDir = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a response was the engine's fault (exit 1) or the model's own (exit 0)."""
    settings, url = load_config(config), base_url(upstream, "--upstream") if upstream else None
    if request or os.path.isfile(subject):
        turn = _saved_turn(Path(subject), request, settings)
        if not (url := url or settings.engines[0].upstream):
            raise UserError("give --upstream: the engine that gave this response, or its router")
        found = asyncio.run(_audit_at(url, turn, settings, state_dir)).to_json()
    elif answer := _ask_watchdog(find_watchdog(config, admin), subject):
        found = answer
    else:
        with Store.open(state_dir_of(state_dir, config)) as store:
            found = _from_store(store, subject, url, settings, state_dir).to_json()
    if as_json:
        print_json(found)
    else:
        for line in filter(None, (found["sentence"], found["evidence"], found["next_step"])):
            say(line)
    raise typer.Exit(
        2 if found["outcome"] == AuditOutcome.UNKNOWN else int(found["engine_at_fault"])
    )


def _ask_watchdog(api: AdminApi, reference: str) -> dict[str, Any] | None:
    """None if no watchdog runs, or if it no longer holds the turn."""
    path = "/api/audit?" + urlencode({"id": reference.encode(errors="replace")})
    try:
        return asyncio.run(api.call(path, {}, keys={"outcome"}, timeout=_TIME_LIMIT))
    except AdminError as error:
        if error.is_absent or error.status == 404:
            return None
        raise


def _from_store(
    store: Store,
    reference: str,
    url: str | None,
    settings: Config,
    state_dir: Path | None,
) -> Audit:
    from ...forensics.prompts import with_request

    if (
        row := max(store.responses_for(reference), key=lambda r: bool(r.audit), default=None)
    ) is None:
        raise UserError(f"{reference!r} is neither a file nor the id of a stored response")
    capture = next(filter(None, (store.capture(c.id) for c in store.captures_for(reference))), None)
    if row.audit in set(AuditOutcome) - {AuditOutcome.UNKNOWN}:
        return Audit(AuditOutcome(row.audit), "It was audited while the watchdog still held it.")
    epoch = store.epoch_at(row.engine, row.at)
    if capture is None or not (url := url or (epoch.upstream if epoch else None)):
        raise UserError(f"that turn {_NOT_KEPT}")
    if epoch != store.epoch_at(row.engine):
        raise UserError("the engine has been restarted or changed since, so no trace is left")
    turn = _captured_turn(with_request(store, None, capture), settings)
    return asyncio.run(_audit_at(url, turn, settings, state_dir))


async def _audit_at(url: str, turn: "RealTurn", settings: Config, state_dir: Path | None) -> Audit:
    from ...forensics.trials.sender import Sender

    async with Sender(engine_access(settings, "10m", state_dir)) as sender:
        found = await sender.auditor(url).audit(turn)
    if found.outcome.is_wrong or found.outcome is AuditOutcome.UNKNOWN:
        return found
    return found._replace(evidence=f"{found.evidence} {_UNLESS_FLUSHED}")


def _saved_turn(path: Path, request: Path | None, settings: Config) -> "RealTurn":
    from ...api import judge_saved
    from ...checks.cache.turns import RealTurn
    from ...inspection.judge.saved import read_saved

    data, asked = read_file(path), read_request(request) if request else None
    with suppress(msgspec.MsgspecError, ValueError, RecursionError):
        capture = msgspec.json.decode(data, type=Capture)
        if text := asked.decode() if asked else capture.request:
            return _captured_turn(msgspec.structs.replace(capture, request=text), settings)
    saved, *others = read_saved(data, str(path))
    if isinstance(saved, UserError):
        raise saved
    if others:
        raise UserError(f"{path} holds several responses, and an audit takes one")
    if not (body := asked or saved.request):
        raise UserError(f"{path} does not hold its request; give that with --request")
    judgement = judge_saved(
        saved._replace(request=body), None, settings.inspection, settings.repair.parser
    )
    if judgement.verdict is None:
        raise UserError(f"{path} cannot be audited: {str(judgement.skipped).replace('_', ' ')}")
    return RealTurn(saved.api, body, judgement, dp_rank=judgement.request.dp_rank)


def _captured_turn(capture: Capture, settings: Config) -> "RealTurn":
    from ...api import judge_saved
    from ...checks.cache.turns import RealTurn
    from ...inspection.judge.saved import Saved, as_chat

    if len(capture.outputs) != 1:
        raise UserError(f"{capture.id} has several choices, and an audit takes one")
    output, body = msgspec.to_builtins(capture.outputs[0]), (capture.request or "").encode()
    saved = Saved(
        1, ApiFormat.CHAT, as_chat(output | {"tool_calls": output["calls"]}), request=body
    )
    judgement = judge_saved(saved, None, settings.inspection, settings.repair.parser)
    return RealTurn(
        ApiFormat(capture.response.api), body, judgement, dp_rank=capture.response.dp_rank
    )


def affected(
    identifier: Annotated[str, typer.Argument(metavar="ID", help="An incident's.")],
    state_dir: StateDir = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """List the responses that an incident touched, by client, with their ids."""
    from ...forensics.affected import affected_by

    with Store.open(state_dir_of(state_dir, config)) as store:
        if (incident := store.incident(identifier)) is None:
            raise UserError(
                f"no incident has the id {identifier!r}; `sglang-watchdog incidents` lists them"
            )
        found = affected_by(store, incident)
        if as_json:
            print_json(found.to_json() | {"responses": list(found.responses(store))})
            return
        say(found.sentence)
        if found.by_client:
            counts = [
                (name, *map("{:,}".format, each.values())) for name, each in found.by_client.items()
            ]
            print_table(("client", "exposed", "look bad", "audited", "shown wrong"), counts)
            typer.echo()
            # There may be millions, which a table would have to hold at once.
            with suppress(BrokenPipeError):
                typer.get_text_stream("stdout").writelines(_lines(found.responses(store)))


def _lines(responses: Iterator[dict[str, Any]]) -> Iterator[str]:
    yield "client\ttime\tresponse id\trequest id\ttrace id\tverdict\taudit\n"
    for each in responses:
        ids = (each[name] or "-" for name in ("response_id", "request_id", "trace_id"))
        found = f"WRONG ({each['audit']})" if each["shown_wrong"] else each["audit"] or "-"
        yield (
            "\t".join((each["client"], local_time(each["at"]), *ids, each["verdict"], found)) + "\n"
        )
