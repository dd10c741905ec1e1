"""`serve`, `run`, `worker` and `demo`: the commands that start a watchdog."""

import asyncio
import os
from pathlib import Path
from typing import Annotated

import typer

from ...common.errors import UserError
from ..options import ConfigFile, StateDir, option

_WORKER_TOKEN = "SGLANG_WATCHDOG_WORKER_TOKEN"


def watch(
    context: typer.Context,
    take_port: Annotated[
        bool,
        typer.Option("--take-port", help="For run: listen on the command's own host and port."),
    ] = False,
    upstream: Annotated[str | None, option("URL", "The engine: http://127.0.0.1:30000.")] = None,
    listen: Annotated[str | None, option("HOST:PORT", "For clients (127.0.0.1:30080).")] = None,
    fallback: Annotated[
        str | None, option("URL", "Another engine with this model, for when this one is out.")
    ] = None,
    admin: Annotated[
        str | None, option("HOST:PORT", "For metrics, the API and the page (127.0.0.1:30081).")
    ] = None,
    mode: Annotated[
        str | None, option("observe|repair", "Whether bad responses are repaired (observe).")
    ] = None,
    restart_command: Annotated[
        str | None, option("CMD", "Replaces a wedged engine. Split into words; no shell runs it.")
    ] = None,
    webhook: Annotated[str | None, option("URL", "Gets each page as a JSON POST.")] = None,
    wedged_after: Annotated[
        str | None, option("DURATION", "A stall this long is a wedge, even unproven (20s).")
    ] = None,
    restart_after: Annotated[
        str | None, option("DURATION", "Restart an unproven wedge at this stall (120s or more).")
    ] = None,
    keep_prompts: Annotated[
        bool | None,
        typer.Option("--keep-prompts", help="Write bad responses' prompts to disk too."),
    ] = None,
    name: Annotated[str | None, option("TEXT", "The engine's name in metrics (sglang).")] = None,
    log_level: Annotated[str | None, option("LEVEL", "debug, info, warning, error (info).")] = None,
    state_dir: StateDir = None,
    config: ConfigFile = None,
) -> None:
    from ...service.config.sources import Sources
    from ...service.process import run

    command = tuple(context.args)
    if context.info_name == "run" and not command:
        raise UserError("run needs the engine's command: run -- python -m sglang.launch_server ...")
    if take_port and not command:
        raise UserError("--take-port is for run, which starts the engine on another port")
    flags = {k: v for k, v in context.params.items() if k not in ("config", "take_port")}
    raise typer.Exit(run(Sources(config, flags, command, take_port)))


def worker(
    listen: Annotated[str, option("HOST:PORT", "For the head's watchdog.")] = "127.0.0.1:30082",
    token_file: Annotated[
        Path | None, option("FILE", f"Holds the token; by default ${_WORKER_TOKEN} does.")
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Beside `serve`, on the engine's other hosts: report the ranks, and end them at a restart."""
    from ...common.address import listen_on, parse_address
    from ...common.logs import configure_logging
    from ...common.setting_types import read_secret
    from ...service.config.sources import load_tls
    from ...service.worker.alone import serve_alone

    if token_file is None and _WORKER_TOKEN not in os.environ:
        raise UserError(f"a worker needs a token: give --token-file, or set {_WORKER_TOKEN}")
    try:
        address = parse_address(listen)
        token = read_secret({"file": str(token_file)} if token_file else {"env": _WORKER_TOKEN})
    except ValueError as error:
        raise UserError(str(error)) from None
    tls = load_tls(config)
    if tls.is_set and not tls.cert:
        raise UserError("a worker only listens, so TLS needs tls.cert and tls.key")
    tls.server_context()
    listener = listen_on(address, "the worker")
    configure_logging("info")
    typer.echo(f"Serving this host's ranks on {tls.scheme}://{address}.", err=True)
    asyncio.run(serve_alone(listener, str(token), tls))


def demo(
    once: Annotated[
        bool, typer.Option("--once", help="Play it once; exit with 0 only if all was caught.")
    ] = False,
) -> None:
    """Watch it catch a leak spike and a wedge, in front of a simulated engine."""
    from ..demo.scenario import play

    raise typer.Exit(asyncio.run(play(once=once)))
