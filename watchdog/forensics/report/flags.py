"""The parts of a report that come from the versions and flags of the engines."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...store.records import Epoch, ServerEpoch
from ..doctor.flag_checks import Check, Setup
from .markdown import code, collapsed, fence, plain, section, table, value

MAX_SERVERS = 8
_MAX_FLAGS_TEXT = 12_000
_MAX_DIFFERENCES_TEXT = 1500

# The flags that a maintainer asks about first. The full list goes in a collapsed block.
_NOTABLE_FLAGS = (
    "model_path",
    "tool_call_parser",
    "reasoning_parser",
    "chat_template",
    "tp_size",
    "dp_size",
    "attn_dp_size",
    "pp_size",
    "ep_size",
    "nnodes",
    "enable_dp_attention",
    "disaggregation_mode",
    "disable_overlap_schedule",
    "disable_radix_cache",
    "enable_hierarchical_cache",
    "speculative_algorithm",
    "quantization",
    "kv_cache_dtype",
    "attention_backend",
    "chunked_prefill_size",
    "context_length",
)


def versions_and_flags(epoch: Epoch | None, last_change: str) -> str:
    title = "Engine version and flags"
    servers = _servers(epoch)
    if epoch is None or not any(server.has_reported for server in servers.values()):
        return section(title, "The engine reported neither.")
    shown = dict(list(servers.items())[:MAX_SERVERS])
    rows = [("version", *(code(server.version or "unknown") for server in shown.values()))]
    for name in _NOTABLE_FLAGS:
        flags = [server.arguments for server in shown.values()]
        if any(name in each for each in flags):
            rows.append((code(name), *(value(f[name]) if name in f else "" for f in flags)))
    more = len(servers) - len(shown)
    return section(
        title,
        f"These engines were behind the router {code(epoch.engine)}." if epoch.behind else "",
        table(("Setting", *(plain(name) or "Value" for name in shown)), rows),
        f"{more} more engines are left out." if more else "",
        last_change,
        *_all_flags(shown),
    )


def flag_advice(epoch: Epoch | None, rule: Callable[[Setup], Iterable[Check]]) -> list[str]:
    """What `rule` finds in the flags. Behind a router, each finding names its engines."""
    found: dict[Check, list[str]] = {}
    for name, server in _servers(epoch).items():
        for check in rule(Setup(server.arguments)):
            found.setdefault(check, []).append(name)
    lines = []
    for check, names in found.items():
        whose = f"On {', '.join(names)}: " if any(names) else ""
        lines.append(" ".join([plain(f"{whose}{check.summary} {check.fix}"), *check.sources]))
    return lines


def arguments(epoch: Epoch | None) -> tuple[Mapping[str, Any], ...]:
    return tuple(server.arguments for server in _servers(epoch).values())


def _servers(epoch: Epoch | None) -> Mapping[str, ServerEpoch]:
    """The engines behind a router by name, or else the engine itself without a name."""
    return (epoch.behind or {"": epoch.server}) if epoch else {}


def _all_flags(servers: Mapping[str, ServerEpoch]) -> list[str]:
    """The first engine's flags that are on. Of each other engine, only those that differ."""
    reported = [(name, server.arguments) for name, server in servers.items() if server.arguments]
    if not reported:
        return []
    (first, base), *others = reported
    on = {
        name: flag
        for name, flag in base.items()
        if flag or type(flag) in (int, float) or name in _NOTABLE_FLAGS
    }
    whose = f" of {first}" if first else ""
    heading = f"Flags{whose}, without {len(base) - len(on)} that are unset, false or empty"
    blocks = [_collapsed(heading, on, _MAX_FLAGS_TEXT)]
    for name, flags in others:
        own = {key: flags.get(key) for key in base | flags if flags.get(key) != base.get(key)}
        blocks.append(_collapsed(f"Where {name} differs from {first}", own, _MAX_DIFFERENCES_TEXT))
    return blocks


def _collapsed(heading: str, flags: Mapping[str, Any], limit: int) -> str:
    text = json.dumps(flags, ensure_ascii=False, separators=(",\n", ": "))
    cut = f", cut after {limit:,} characters" if len(text) > limit else ""
    return collapsed(heading + cut, fence(text[:limit], "json"))
