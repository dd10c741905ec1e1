"""Finds the watchdog that a command means, which need not be at the usual address."""

import asyncio
from contextlib import suppress
from pathlib import Path

import psutil

from ..common.errors import UserError
from ..common.holder import Contact, running_holders, runs_here
from ..common.tls import TlsSettings
from ..service.config.sources import load_admin
from .admin_api import AdminApi, AdminError


def find_watchdog(config: Path | None, flag: str | None, *, any_here: bool = False) -> AdminApi:
    """The one at `--admin` or the setting, or in the state directory, or that has taken a port.

    With `any_here`, so is this user's only one. That is too loose for a command that changes it.
    """
    scheme, _, address = (flag or "").rpartition("://")
    if scheme not in ("", "http", "https"):
        raise UserError("--admin takes HOST:PORT, or an http or https URL")
    settings = load_admin(config, None if flag is None else address.rstrip("/"))
    token = settings.admin_token.get_secret_value() if settings.admin_token else None
    place, running = str(settings.admin.local), running_holders(settings.state_dir)
    holder = next((each for each in running if each.url.endswith(f"//{place}")), None)
    is_named = "admin" in settings.model_fields_set
    if not (holder or is_named):
        holder = _the_only([e for e in running if any_here or settings.state_dir or e.takes_port])
    if holder and (not scheme or holder.url.startswith(f"{scheme}:")):
        given = settings.tls.model_dump(include={"ca", "server_name"}, exclude_none=True)
        tls = holder.tls.model_copy(update=given if holder.url.startswith("https:") else {})
        return AdminApi(holder.url, token or holder.key, tls)
    scheme = scheme or ("https" if settings.tls.is_set else "http")
    api = AdminApi(
        f"{scheme}://{place}", token, settings.tls if scheme == "https" else TlsSettings()
    )
    if not is_named:
        _refuse_another_pods(api)
    return api


def _the_only(running: list[Contact]) -> Contact | None:
    if len(running) > 1:
        urls = ", ".join(sorted(each.url for each in running))
        raise UserError(f"several watchdogs run here ({urls}); choose one with --admin")
    return running[0] if running else None


def _refuse_another_pods(api: AdminApi) -> None:
    """A watchdog here may have left the usual port to another that shares the host's network."""
    commands = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
    if not any("--take-port" in words for words in commands):
        return
    with suppress(AdminError):
        asked = api._replace(token=None).call("/livez", keys={"process"})
        if not runs_here(str(asyncio.run(asked)["process"])):
            raise UserError(
                f"the watchdog at {api.url} runs in another container. The one here has yet to "
                "start, or its state directory cannot be read; run this as its user, or give "
                "the --admin that its log names"
            )
