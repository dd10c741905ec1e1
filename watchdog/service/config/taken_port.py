"""`run --take-port`: the settings that follow from the engine's own command."""

import os
import socket
from collections.abc import Callable, Iterable
from functools import partial
from urllib.parse import urlsplit

from ...common.address import Address, listen_on
from ...common.errors import UserError
from ...engine.command import is_router, is_vllm, option, url_of
from ...engine.node import Node, node_of, placing_options, with_port
from .model import DEFAULT_LISTEN, Config
from .variables import PREFIX

CHOSEN_ENGINE_PORT, CHOSEN_ADMIN_PORT = "CHOSEN_ENGINE_PORT", "CHOSEN_ADMIN_PORT"
"""The variables in which they stay the same for a reload and for an upgrade."""
_ADMIN_SPAN = 2000
"""Admin listeners stay below the engines' ports, which are not held while an engine loads."""
_FIRST, _SPAN, _SHIFT, _STEP = 20000, 12000, 1517, 37
"""The engine's new port is below those that Linux gives to outgoing connections. Engines whose
ports differ get different ones, even if they start at the same moment."""
_Bind = Callable[[Address], socket.socket]


def take_port(config: Config, command: tuple[str, ...]) -> Config:
    (engine,), options = config.engines, _options_in(command)
    if engine.upstream or engine.listen not in (None, DEFAULT_LISTEN):
        raise UserError(
            "--take-port reads the addresses from the command; remove listen and upstream"
        )
    node, token = node_in(command), engine.worker_token or config.admin_token
    if node.nodes > 1 and token is None:
        raise UserError(f"the engine has several hosts: set {PREFIX}WORKER_TOKEN, the same on each")
    if node.nodes > 1 and config.tls.is_set and not config.tls.cert:
        raise UserError("the engine's hosts call each other, so TLS needs tls.cert on each")
    try:
        port = urlsplit(url_of(options)).port or 0
    except ValueError as error:
        raise UserError(f"{error}; give it as a number or a plain variable") from None
    is_open = is_vllm(command) or is_router(command)
    host = option(options, "--host") or ("0.0.0.0" if is_open else "127.0.0.1")
    listen = Address(host.strip("[]"), port)
    if PREFIX + CHOSEN_ENGINE_PORT not in os.environ:
        moved = (_FIRST + (port + _SHIFT + _STEP * tries) % _SPAN for tries in range(100))
        with _first_free(partial(listen_on, purpose="the engine"), listen.host, moved) as free:
            os.environ[PREFIX + CHOSEN_ENGINE_PORT] = str(free.getsockname()[1])
    upstream = url_of(with_port(options, int(os.environ[PREFIX + CHOSEN_ENGINE_PORT])))
    own = {"listen": listen, "upstream": upstream, "worker_token": token}
    update = {"engines": (engine.model_copy(update=own),)}
    return with_chosen_admin(config.model_copy(update=update))


def choose_admin(config: Config, bind: _Bind) -> socket.socket:
    """Engines that share a host's network cannot all have the usual admin port.

    The port is chosen by binding it for good, since they may start at the same moment.
    """
    port = (config.engines[0].listen or DEFAULT_LISTEN).port
    others = (_FIRST - 1 - (port + _STEP * tries) % _ADMIN_SPAN for tries in range(100))
    bound = _first_free(bind, config.admin.host, (config.admin.port, *others))
    os.environ[PREFIX + CHOSEN_ADMIN_PORT] = str(bound.getsockname()[1])
    return bound


def with_chosen_admin(config: Config) -> Config:
    port = os.environ.get(PREFIX + CHOSEN_ADMIN_PORT)
    if port is None or "admin" in config.model_fields_set:
        return config
    return config.model_copy(update={"admin": config.admin._replace(port=int(port))})


def node_in(command: tuple[str, ...]) -> Node:
    try:
        node = node_of(_options_in(command))
    except ValueError as error:
        raise UserError(f"{error}; give it as a number or a plain variable") from None
    if node.rank >= node.nodes:
        raise UserError(f"the engine has --node-rank {node.rank}, but --nnodes {node.nodes}")
    try:
        if node.nodes == 1 or (":" in node.rendezvous and node.head.port + node.nodes <= 65536):
            return node
    except ValueError:
        pass
    given = f", and not {node.rendezvous!r}" if node.rendezvous else ""
    raise UserError(f"an engine on several hosts needs --dist-init-addr HOST:PORT{given}")


def _options_in(command: tuple[str, ...]) -> list[str]:
    try:
        return placing_options(command)
    except OSError as error:
        raise UserError(
            f"cannot read the engine's --config {error.filename}, which may name its port and "
            f"hosts: {error.strerror}; give the full path of a file that exists at the start"
        ) from None


def _first_free(bind: _Bind, host: str, ports: Iterable[int]) -> socket.socket:
    for port in ports:
        try:
            return bind(Address(host, port))
        except UserError as error:
            problem = error
    raise problem
