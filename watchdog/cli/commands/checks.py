"""`check-config`, `doctor` and `test-page`: check the set-up before it is needed."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from ...common.errors import UserError
from ...forensics.doctor.flag_checks import Check, Findings, findings_json
from ...service.config.sources import check_variables, load_config
from ..admin_api import AdminApi, AdminError
from ..finding import find_watchdog
from ..options import AsJson, ConfigFile, option, seconds
from ..output import print_json, say, word

_PATIENCE = 30
"""A running watchdog gets this many times `--timeout`, since it makes many requests."""
_PLAIN_SECRET = (
    "does not begin with whsec_, so its own characters are the key. A Standard Webhooks library "
    "verifies its pages only if it is given the base64 of that secret."
)


def check_config(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A YAML file.")],
    as_json: AsJson = False,
) -> None:
    """Check a settings file, the secrets that it names and the environment; start nothing."""
    try:
        check_variables(file)
        config = load_config(file)
        config.tls.check_files()
    except UserError as error:
        if as_json:
            print_json({"valid": False, "error": str(error)})
        raise
    names = [engine.name for engine in config.engines]
    receivers = len(config.all_paging.receivers)
    for warning in config.access_warnings():
        typer.echo(f"warning: {warning}", err=True)
    for name, receiver in config.all_paging.named_receivers().items():
        if receiver.has_plain_secret:
            typer.echo(f"warning: the signing_secret of {name} {_PLAIN_SECRET}", err=True)
    if as_json:
        facts = {"valid": True, "engines": names, "mode": config.mode, "receivers": receivers}
        print_json(facts)
    else:
        typer.echo(
            f"{file} is valid: watches {', '.join(names)} in {config.mode} mode, "
            f"and pages {receivers} receiver{'' if receivers == 1 else 's'}."
        )


def doctor(
    context: typer.Context,
    admin: Annotated[
        str | None, option("HOST:PORT", "Examine the running watchdog at this admin listener.")
    ] = None,
    upstream: Annotated[str | None, option("URL", "The engine.")] = None,
    restart_command: Annotated[str | None, option("CMD", "As for serve; it is not run.")] = None,
    webhook: Annotated[str | None, option("URL", "As for serve; it is not called.")] = None,
    timeout: Annotated[str, option("DURATION", "For each real request.")] = "2m",
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Check a live engine and this set-up, with a fix for each finding. An error exits with 1."""
    from ...service.doctor import examine_setup

    limit = seconds(timeout, "--timeout")
    flags = {"upstream": upstream, "restart_command": restart_command, "webhook": webhook}
    if limit <= 0:
        raise UserError("--timeout must be more than 0")
    if admin is not None and any(flags.values()):
        raise UserError("--admin examines a running watchdog's own settings, so give no others")
    # The environment's settings are those of a watchdog that may be running, with other rights.
    source = context.get_parameter_source("config")
    has_file = source is not None and source.name == "COMMANDLINE"

    def examine_here() -> Findings | None:
        settings = load_config(config, flags)
        # Under `run`, only the running watchdog knows the engine's URL.
        if any(flags.values()) or all(each.upstream for each in settings.engines):
            return asyncio.run(examine_setup(settings, limit))
        return None

    found = examine_here() if admin is None and (has_file or any(flags.values())) else None
    if found is None:
        api = find_watchdog(config, admin, any_here=not has_file)
        try:
            found = asyncio.run(_ask_watchdog(api, limit))
            typer.echo(f"The watchdog at {api.url} has examined itself.", err=True)
        except AdminError as error:
            if admin is not None or not error.is_absent or (found := examine_here()) is None:
                raise
    if as_json:
        print_json(findings_json(found))
    else:
        _print_findings(found)
    raise typer.Exit(int(any(check.level == "error" for _, check in found)))


async def _ask_watchdog(api: AdminApi, timeout: float) -> Findings:
    advice = "; give its --admin, or else --upstream, or a --config that names the engine's URL"
    body, limit = {"timeout": timeout}, _PATIENCE * timeout
    answer = await api.call("/api/doctor", body, keys={"checks"}, timeout=limit, advice=advice)
    try:
        return [(each["engine"], msgspec.convert(each, Check)) for each in answer["checks"]]
    except (KeyError, TypeError, msgspec.ValidationError):
        raise UserError(f"{api.url} is no watchdog's admin listener") from None


def _print_findings(found: Findings) -> None:
    """A finding is printed once, with the names of all the engines that have it."""
    engines: dict[Check, dict[str | None, None]] = {}
    for engine, check in found:
        engines.setdefault(replace(check, name=""), {})[engine] = None
    several = len({engine for engine, _ in found if engine}) > 1
    for check, names in engines.items():
        whose = f"{', '.join(filter(None, names))}: " if several and any(names) else ""
        say(word(check.level), " " * (9 - len(check.level)), whose, check.summary)
        for line in filter(None, (check.fix and f"Fix: {check.fix}", *check.sources)):
            say(" " * 9, line)


def send_test_page(
    webhook: Annotated[str | None, option("URL", "As for serve.")] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Send every receiver a test page and its resolve. Exits with 1 if one fails."""
    from ...paging.test_page import try_receivers

    settings = load_config(config, {"webhook": webhook})
    paging = settings.all_paging
    if not (paging.receivers or paging.heartbeat_url):
        raise UserError(
            "no receiver is configured; give --webhook, or a --config with paging.receivers"
        )
    problems = asyncio.run(try_receivers(paging, settings.engines[0].name))
    if as_json:
        print_json(
            {"receivers": [{"name": n, "ok": not p, "problem": p} for n, p in problems.items()]}
        )
    for name, problem in () if as_json else problems.items():
        say(f"{name}: ", word("error" if problem else "ok"), f": {problem}" if problem else "")
    raise typer.Exit(int(any(problems.values())))
