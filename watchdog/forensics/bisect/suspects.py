"""Which features of an engine may be to blame, and the change that takes each out of play."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from ...common.errors import UserError
from ...engine.command import option
from ...inspection.families import family_of
from ..doctor.flag_checks import Setup
from .command_line import Edit, present, read_edit

MAX_NAMED = 24
_OUTER_TIERS = (
    "--enable-hierarchical-cache",
    "--enable-lmcache",
    "--enable-unified-cache-external-linker",
)
"""Each adds cache tiers beyond the GPU. SGLang refuses each beside `--disable-radix-cache`."""
_DECODE_CACHE = "--disaggregation-decode-enable-radix-cache"
"""On a decode server, this flag turns the prefix cache on whatever else is given."""
_NO_GRAPHS = ("--cuda-graph-backend-decode", "disabled", "--cuda-graph-backend-prefill", "disabled")
_FULL_PRECISION = ("", "auto", "bf16", "bfloat16")


class Features(Struct, frozen=True, kw_only=True):
    """What an engine runs with. A feature that it does not report counts as off."""

    hierarchical_cache: bool = False
    overlap_schedule: bool = False
    speculative_decoding: bool = False
    kv_type: str = ""
    cuda_graphs: bool = False
    prefix_cache: bool = False
    chat_template: str = ""
    tool_call_parser: str | None = None
    """Empty if it has none, and None if it does not say."""
    reasoning_parser: str | None = None
    graphs_by_phase: bool = True
    """Whether it has the flags that have replaced `--disable-cuda-graph`."""
    architecture: str = ""
    model_path: str = ""


@dataclass(frozen=True, slots=True)
class SuspectSetting:
    name: str
    edit: Edit
    feature: str = ""
    """The field of `Features` that the edit changes. Empty for a suspect that the user named."""
    includes: tuple[str, ...] = ()
    """The names of narrower suspects, whose changes are part of this one."""
    may_harm: bool = False
    """The change does more than switch a feature off, so it may cause failures of its own."""
    last_resort: bool = False
    """The change costs so much throughput that any other cure is better."""


def reported_features(arguments: Mapping[str, Any]) -> Features:
    """Read an engine's `/server_info` and `/model_info`, merged."""
    setup, phases = Setup(arguments), arguments.get("cuda_graph_config")
    if isinstance(phases, dict):
        graphs = any(
            isinstance(p, dict) and p.get("backend") != "disabled" for p in phases.values()
        )
    else:
        graphs = arguments.get("disable_cuda_graph") is False
    parsers = {n: setup.text(n) for n in ("tool_call_parser", "reasoning_parser") if n in arguments}
    return Features(
        hierarchical_cache=any(arguments.get(f[2:].replace("-", "_")) for f in _OUTER_TIERS),
        overlap_schedule=arguments.get("disable_overlap_schedule") is False,
        speculative_decoding=bool(arguments.get("speculative_algorithm")),
        kv_type=setup.text("kv_cache_dtype"),
        cuda_graphs=graphs,
        prefix_cache=arguments.get("disable_radix_cache") is False,
        chat_template=setup.text("chat_template"),
        tool_call_parser=parsers.get("tool_call_parser"),
        reasoning_parser=parsers.get("reasoning_parser"),
        graphs_by_phase=isinstance(phases, dict),
        architecture=setup.architecture,
        model_path=setup.text("model_path"),
    )


def expected_features(command: Sequence[str]) -> Features:
    """What the command and SGLang's defaults suggest, for the plan before the first launch."""
    if any(re.search(r"\bvllm\b", word) for word in command[:3]):
        return Features()
    graphs_off = "--disable-cuda-graph" in command or all(
        option(command, flag) == "disabled" for flag in _NO_GRAPHS[::2]
    )
    decodes = option(command, "--disaggregation-mode") == "decode"
    return Features(
        hierarchical_cache=bool(present(command, _OUTER_TIERS)),
        overlap_schedule="--disable-overlap-schedule" not in command,
        speculative_decoding=bool(present(command, ["--speculative-algo*"])),
        kv_type=option(command, "--kv-cache-dtype") or "",
        cuda_graphs=not graphs_off,
        prefix_cache=_DECODE_CACHE in command
        if decodes
        else "--disable-radix-cache" not in command,
        chat_template=option(command, "--chat-template") or "",
        tool_call_parser=option(command, "--tool-call-parser") or "",
        reasoning_parser=option(command, "--reasoning-parser") or "",
        model_path=option(command, "--model-path") or option(command, "--model") or "",
    )


def built_in_suspects(
    command: Sequence[str], features: Features, *, judges_chat: bool
) -> tuple[list[SuspectSetting], list[str]]:
    """The suspects that apply, narrower ones first, and the names of those that are out of reach.

    A feature is out of reach if a script or a `--config` file turns it on, and no flag turns it
    off. The template and the parsers apply only if the answers to chat requests are judged.
    """
    found = [*_switches(command, features), *(_formats(command, features) if judges_chat else ())]
    stuck = [suspect.name for suspect in found if suspect.edit == Edit()]
    stuck += [suspect.name for suspect in found if set(suspect.includes) & set(stuck)]
    return [suspect for suspect in found if suspect.name not in stuck], stuck


def named_suspects(
    command: Sequence[str], changes: Iterable[str], removals: Iterable[str]
) -> list[SuspectSetting]:
    edits = [read_edit(text) for text in changes]
    for flag in removals:
        flag = flag if flag.startswith("-") else f"--{flag}"
        if not present(command, [flag]):
            raise UserError(f"--without: the engine's command has no {flag}")
        edits.append(Edit(remove=(flag,)))
    if len(edits) > MAX_NAMED:
        raise UserError(f"that makes {len(edits)} suspects of your own; the most is {MAX_NAMED}")
    if any(present([*edit.add, *edit.remove], ["--port", "--host", "--api-key"]) for edit in edits):
        raise UserError("a suspect cannot change the engine's --host, --port or --api-key")
    by_name = {edit.describe(): edit for edit in edits}
    return [SuspectSetting(name, edit, may_harm=True) for name, edit in by_name.items()]


def changed_command(command: Sequence[str], suspects: Iterable[SuspectSetting]) -> list[str]:
    words = list(command)
    for suspect in suspects:
        words = suspect.edit.apply(words)
    return words


def unchanged(suspects: Iterable[SuspectSetting], before: Features, after: Features) -> list[str]:
    """The names of the suspects whose changes the engine has ignored."""
    checked = (suspect for suspect in suspects if suspect.feature)
    return [s.name for s in checked if getattr(before, s.feature) == getattr(after, s.feature)]


def _switches(command: Sequence[str], features: Features) -> Iterator[SuspectSetting]:
    tiers = present(command, _OUTER_TIERS)
    if features.hierarchical_cache:
        yield SuspectSetting("the hierarchical cache", Edit(tiers), "hierarchical_cache")
    if features.overlap_schedule:
        edit = Edit(add=("--disable-overlap-schedule",))
        yield SuspectSetting("overlap scheduling", edit, "overlap_schedule")
    if features.speculative_decoding:
        edit = Edit(("--speculative-*",) if present(command, ["--speculative-algo*"]) else ())
        yield SuspectSetting("speculative decoding", edit, "speculative_decoding")
    if features.kv_type not in _FULL_PRECISION:
        # If the command names no type, `auto` may be what chose this one.
        kv_type = "auto" if option(command, "--kv-cache-dtype") == features.kv_type else "bfloat16"
        yield SuspectSetting("the KV type", Edit(add=("--kv-cache-dtype", kv_type)), "kv_type")
    if features.cuda_graphs:
        # `--cuda-graph-config` would overrule the flags for each phase.
        flags = _NO_GRAPHS if features.graphs_by_phase else ("--disable-cuda-graph",)
        edit = Edit(present(command, ["--cuda-graph-config"]), flags)
        yield SuspectSetting("CUDA graphs", edit, "cuda_graphs")
    if features.prefix_cache:
        edit = Edit(tiers + present(command, [_DECODE_CACHE]), ("--disable-radix-cache",))
        includes = ("the hierarchical cache",) if features.hierarchical_cache else ()
        yield SuspectSetting("the prefix cache", edit, "prefix_cache", includes, last_resort=True)


def _formats(command: Sequence[str], features: Features) -> Iterator[SuspectSetting]:
    if features.chat_template:
        edit = Edit(present(command, ["--chat-template"]))
        yield SuspectSetting("the chat template", edit, "chat_template", may_harm=True)
    family = family_of(features.architecture, features.model_path)
    fitting = family.tool_parsers if family else ("auto",)
    if features.tool_call_parser not in (None, "auto", *fitting):
        edit = Edit(add=("--tool-call-parser", fitting[0]))
        yield SuspectSetting("the tool-call parser", edit, "tool_call_parser", may_harm=True)
    fitting = family.reasoning_parsers if family else ()
    if fitting and features.reasoning_parser not in (None, "auto", *fitting):
        edit = Edit(add=("--reasoning-parser", fitting[0]))
        yield SuspectSetting("the reasoning parser", edit, "reasoning_parser", may_harm=True)
