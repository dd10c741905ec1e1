"""Finds out what kind of server a command was pointed at."""

from ..engine.client import Answer, EngineClient, Identity
from ..engine.roles import Role


async def identify(client: EngineClient, role: Role) -> Identity | Answer:
    """Like `client.identify`, but it knows SGLang's router without being told.

    The router answers `/get_model_info` with a worker's reply, so it looks like that worker. Only
    its `/get_server_info` is its own.
    """
    if role is not Role.ROUTER:
        info = await client.call_with_legacy_fallback("server_info", 2.0)
        role = Role.ROUTER if info.document.get("router_manager") else role
    return await client.identify(role)
