"""The checks that need a live engine: access, a tool call, a cache bypass and stack sampling."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ...common.http import ConnectionFailure
from ...engine import stacks
from ...engine.client import Answer, Identity
from ...engine.layout import Layout
from ...engine.processes import find_engine
from ...engine.roles import Role
from ...wire.marks import Proofs
from ..identity import identify
from ..trials.sender import EngineAccess, Sender
from ..trials.workload import CHAT_PATH, chat_request, tool
from .flag_checks import Check, Level, Setup, check_flags
from .salt_check import check_salt

_WEATHER = tool("get_weather", "Get the weather in a city.", city={"type": "string"})


class Examination(NamedTuple):
    checks: list[Check]
    version: str | None = None
    layout: Layout = Layout()


async def examine(
    url: str,
    api_key: str | None,
    role: Role,
    timeout: float,
    behind: Mapping[str, str | None],
    load_time: float | None = None,
    proofs: Proofs | None = None,
) -> Examination:
    """For a router, `behind` has the version of each engine behind it."""
    async with Sender(EngineAccess(api_key, timeout, proofs=proofs or Proofs())) as sender:
        client = sender.client(url)
        identity = await identify(client, role)
        if isinstance(identity, Answer):
            return Examination([_unreachable(identity, url)])
        settings = await client.settings()
        version, flags = settings or (None, {})
        checks = [_what_serves(url, identity, version, behind)]
        if settings is None:
            summary = "/server_info does not answer, as happens when a scheduler hangs."
            fix = "Look at `sglang-watchdog status`."
            checks.append(Check("server_info", Level.ERROR, summary, fix))
        model_info = await client.call_with_legacy_fallback("model_info")
        checks += check_flags(Setup(model_info.document | flags, load_time))
        checks += await _tool_calls(sender, url, identity)
        if not identity.role.is_disaggregated:
            checks.append(await check_salt(sender, url, identity.model))
    if identity.role is not Role.ROUTER:  # A router has no ranks, and its stacks prove nothing.
        checks.append(await asyncio.to_thread(_stacks, url))
    return Examination(checks, version, Layout.from_arguments(flags))


def _what_serves(
    url: str, identity: Identity, version: str | None, behind: Mapping[str, str | None]
) -> Check:
    if identity.role is not Role.ROUTER:
        summary = f"{url} serves {identity.model}, with version {version or 'unknown'}."
        return Check("engine", Level.OK, summary)
    summary = f"{url} is a router that serves {identity.model}"
    if not behind:
        summary += ", and it shows neither the versions nor the flags of its engines."
        fix = "Give its engines watchdogs, or a --config that lists them and it, as `role: router`."
        return Check("engine", Level.WARNING, summary, fix)
    engines = (f"{name} (version {version or 'unknown'})" for name, version in behind.items())
    return Check("engine", Level.OK, f"{summary} from {', '.join(engines)}.")


def _unreachable(answer: Answer, url: str) -> Check:
    if answer.key_refused:
        fix = "Set api_key, or SGLANG_WATCHDOG_API_KEY, to the engine's key."
        return Check("api_key", Level.ERROR, f"{url} refuses the API key.", fix)
    causes = {
        ConnectionFailure.REFUSED: "its port is closed",
        ConnectionFailure.SILENT: "it does not answer",
        ConnectionFailure.OWN: "its certificate is not trusted",
    }
    cause = causes.get(answer.failure or ConnectionFailure.DROPPED, "the connection fails")
    fix = "Check that the engine has started at that address. `status` may say why it has not."
    return Check("engine", Level.ERROR, f"{url} cannot be used: {cause}.", fix)


async def _tool_calls(sender: Sender, url: str, identity: Identity) -> list[Check]:
    """Make a whole and a streamed call. The findings are labelled so only if they differ."""
    whole = await _tool_call(sender, url, identity, stream=False)
    streamed = await _tool_call(sender, url, identity, stream=True)
    if whole.summary == streamed.summary:
        return [whole, streamed]
    return [
        replace(whole, summary=f"Not streamed: {whole.summary}"),
        replace(streamed, summary=f"Streamed: {streamed.summary}"),
    ]


async def _tool_call(sender: Sender, url: str, identity: Identity, *, stream: bool) -> Check:
    name = f"tool_call_{'streamed' if stream else 'whole'}"
    if identity.role.is_disaggregated:
        summary = (
            "A prefill or decode server cannot answer alone, so tool calls are tried at a router."
        )
        return Check(name, Level.SKIPPED, summary)
    prompt = "Use the tool to get the weather in Oslo."
    request = chat_request(identity.model, prompt, tools=[_WEATHER], max_tokens=256, stream=stream)
    sent = await sender.send(url, CHAT_PATH, request)
    if (judgement := sent.judgement) is None:
        summary = f"A request with a tool failed: {sent.problem}."
        return Check(name, Level.ERROR, summary, "Read the engine's log.")
    if judgement.bad:
        finding = judgement.findings[0]
        summary = f"A request with a tool came back as {finding.verdict} ({finding.cause})."
        return Check(name, Level.ERROR, summary, finding.advice)
    if any(choice.output.calls for choice in judgement.choices):
        return Check(name, Level.OK, "A real tool call arrived, and is valid.")
    fix = "Check that the model is trained for tools, and that its chat template shows them."
    return Check(name, Level.WARNING, "The model was asked for a tool call, and made none.", fix)


def _stacks(url: str) -> Check:
    tree = find_engine(url)
    if not tree.confirmed:
        fix = "Run the watchdog on the engine's host, in its PID namespace, with CAP_SYS_PTRACE."
        summary = "The engine's processes cannot be seen, so no wedge can be proven."
        return Check("stacks", Level.WARNING, summary, fix)
    found = stacks.sample(tree.processes)
    if sampled := sum(bool(stack.frames) for stack in found):
        summary = f"The stacks of {sampled} of {len(found)} processes can be sampled."
        return Check("stacks", Level.OK, summary)
    return Check("stacks", Level.WARNING, "No stack can be sampled.", stacks.GRANT)
