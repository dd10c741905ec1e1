"""The checks that need only an engine's flags and model. Each is a pure function."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import PurePosixPath
from typing import Any

from ...common.durations import format_duration
from ...engine.weight_cache import DAEMON_MODULE
from ...inspection.families import Family, family_of, foreign_maker

_TRACKER = "https://github.com/sgl-project/sglang"
_SLOW_LOAD = 60.0
"""A load that takes fewer seconds than this is not worth a weight cache daemon."""
_BARS_WEIGHT_CACHE = ("speculative_algorithm", "enable_eplb", "elastic_ep_backend")
_TAKES_KV_CANARY = re.compile(
    "(DeepseekV4|GptOss|Glm4Moe|Llama|MiniMaxM2|Mistral|Qwen[23](Moe)?)ForCausalLM"
)
"""These have a KV pool that it supports. With another, such as MLA's, no engine starts."""


class Level(StrEnum):
    ERROR = "error"
    """Responses or recovery are broken now."""
    WARNING = "warning"
    """Something is missing that an incident will need."""
    ADVICE = "advice"
    """Nothing is wrong now, but the fix is the first thing to try if a certain fault appears."""
    SKIPPED = "skipped"
    OK = "ok"


@dataclass(frozen=True, slots=True)
class Check:
    """One line of the doctor's output. `sources` are links to upstream reports."""

    name: str
    level: Level
    summary: str
    fix: str = ""
    sources: tuple[str, ...] = ()


Findings = list[tuple[str | None, Check]]
"""Each check with the name of its engine, if it concerns one."""


def findings_json(findings: Findings) -> dict[str, Any]:
    return {"checks": [{"engine": engine, **asdict(check)} for engine, check in findings]}


@dataclass(frozen=True, slots=True)
class Setup:
    """An engine's `/server_info` and `/model_info` in one mapping. Any key may be missing."""

    flags: Mapping[str, Any]
    load_time: float | None = None
    """How many seconds the engine takes to load, if the watchdog has timed that."""

    def text(self, key: str) -> str:
        value = self.flags.get(key)
        return value if isinstance(value, str) else ""

    @property
    def architecture(self) -> str:
        match self.flags.get("architectures"):
            case [str(first), *_] if self.text("model_type") != "deepseek_v41":
                return first
        return self.text("model_type")

    @property
    def family(self) -> Family | None:
        return family_of(self.architecture, self.text("model_path"))


def check_flags(setup: Setup) -> list[Check]:
    rules = (_tool_parser, _reasoning_parser, _chat_template, _observability, hang_risks)
    more = (corruption_risks, _kv_canary, _weight_cache)
    return [check for rule in (*rules, *more) for check in rule(setup)]


def flag_errors(setup: Setup) -> list[Check]:
    return [check for check in check_flags(setup) if check.level is Level.ERROR]


def _tool_parser(setup: Setup) -> Iterator[Check]:
    name, parser, family = "tool_call_parser", setup.text("tool_call_parser"), setup.family
    if name not in setup.flags:
        return
    fix = f"Start the engine with --tool-call-parser {family.tool_parsers[0] if family else 'auto'}"
    if not parser:
        summary = "No tool-call parser is set, so every tool call reaches clients as text."
        yield Check(name, Level.ERROR if family else Level.WARNING, summary, f"{fix}.")
    elif parser in ("auto", "response_template"):
        yield Check(name, Level.OK, f"The engine chooses the tool-call parser ({parser}).")
    elif family and parser in family.tool_parsers:
        yield Check(name, Level.OK, f"The tool-call parser {parser} suits {family.name}.")
    elif family:
        summary = f"The tool-call parser is {parser}, but the model is {family.name}."
        yield Check(name, Level.ERROR, summary + _encoder_note(parser), f"{fix}.")
    elif maker := foreign_maker(parser, setup.architecture):
        summary = (
            f"The tool-call parser {parser} is for {maker} models, "
            f"but this model is a {setup.architecture}."
        )
        fix += ", or with the parser that the model's card names."
        yield Check(name, Level.ERROR, summary + _encoder_note(parser), fix)
    else:
        summary = f"The tool-call parser is {parser}. Only a real call can show that it suits."
        yield Check(name, Level.SKIPPED, summary)


def _encoder_note(parser: str) -> str:
    if parser in ("deepseekv32", "deepseekv4", "deepseekv41", "kimi_k3"):
        return " This parser also selects the prompt format, so the prompts are wrong too."
    return ""


def _reasoning_parser(setup: Setup) -> Iterator[Check]:
    name, parser, family = "reasoning_parser", setup.text("reasoning_parser"), setup.family
    if name not in setup.flags or not family or not family.reasoning_parsers:
        return
    fix = f"Start the engine with --reasoning-parser {family.reasoning_parsers[0]}."
    if not parser:
        summary = f"No reasoning parser is set, so {family.name}'s thinking ends up in content."
        yield Check(name, Level.WARNING, summary, fix)
    elif parser in (*family.reasoning_parsers, "auto", "response_template"):
        yield Check(name, Level.OK, f"The reasoning parser {parser} suits {family.name}.")
    else:
        summary = f"The reasoning parser is {parser}, but the model is {family.name}."
        yield Check(name, Level.ERROR, summary, fix)


def _chat_template(setup: Setup) -> Iterator[Check]:
    name, template, family = "chat_template", setup.text("chat_template"), setup.family
    if name not in setup.flags:
        return
    file = PurePosixPath(template).name[:100]
    meant_for = family_of("", file)
    fix = "Remove --chat-template."
    if not template:
        yield Check(name, Level.OK, "The model's own chat template is in use.")
    elif family and meant_for and meant_for.tool_parsers != family.tool_parsers:
        summary = f"The chat template {file} is for {meant_for.name}; the model is {family.name}."
        yield Check(name, Level.ERROR, summary, fix)
    elif family and family.own_encoder:
        summary = (
            f"A chat template ({file}) is set, but SGLang encodes {family.name} prompts itself."
        )
        yield Check(name, Level.WARNING, summary, fix)
    else:
        summary = f"The chat template {file} replaces the model's own."
        fix = "If tool calls go wrong, compare with a start without --chat-template."
        yield Check(name, Level.ADVICE, summary, fix)


def _observability(setup: Setup) -> Iterator[Check]:
    if setup.flags.get("enable_metrics") is False:
        yield Check(
            "metrics",
            Level.WARNING,
            "The engine's metrics are off, so nobody sees its token counters or its ranks' loops.",
            "Start the engine with --enable-metrics.",
        )
    elif setup.flags.get("enable_metrics"):
        yield Check("metrics", Level.OK, "The engine's metrics are on.")
    if setup.flags.get("enable_cache_report") is False:
        yield Check(
            "cache_report",
            Level.ADVICE,
            "Responses do not report cached tokens, so compare cannot split by cached share.",
            "Start the engine with --enable-cache-report.",
        )


def _kv_canary(setup: Setup) -> Iterator[Check]:
    """A release that has this check shows its mode, even when that is `none`."""
    name, mode = "kv_canary", setup.text("kv_canary")
    tiered = setup.flags.get("enable_hierarchical_cache")
    if mode not in ("", "none") and tiered:
        summary = (
            "--kv-canary also reports sound prefixes that come back from the host, so the watchdog "
            "ignores its violations."
        )
        yield Check(name, Level.WARNING, summary, "Remove it, or --enable-hierarchical-cache.")
    elif mode == "none" and not tiered and _TAKES_KV_CANARY.fullmatch(setup.architecture):
        yield Check(
            name,
            Level.ADVICE,
            "SGLang's own check of its KV cache is off.",
            "If you suspect the cache, start the engine with --kv-canary log. The watchdog reads "
            "violations from the engine's log.",
        )
    elif mode not in ("", "none"):
        yield Check(name, Level.OK, f"SGLang checks its own KV cache (--kv-canary {mode}).")


def _weight_cache(setup: Setup) -> Iterator[Check]:
    """A release that has the weight cache shows its mode, even when that is `off`."""
    name, mode, load = "weight_cache", setup.text("weight_cache_mode"), setup.load_time
    fix = (
        f"Run `python -m {DAEMON_MODULE}` with the engine's flags, apart from the engine, "
        "and start the engine with --weight-cache-mode client."
    )
    if mode == "client":
        yield Check(name, Level.OK, "The engine takes its weights from a cache daemon if one runs.")
    elif mode == "daemon":
        summary = "With --weight-cache-mode daemon the cache ends with the engine, so it shortens "
        yield Check(name, Level.ADVICE, summary + "no restart.", fix)
    elif mode == "off" and _can_cache_weights(setup) and (load is None or load >= _SLOW_LOAD):
        took = f", and a load takes {format_duration(round(load))}" if load else ""
        summary = (
            f"Every restart reads the weights from disk{took}. "
            "SGLang's weight cache would keep them on the GPUs, and so shorten an outage."
        )
        fix += " The checkpoint must be unquantized or block-wise FP8, and cannot be updated live."
        yield Check(name, Level.ADVICE, summary, fix)


def _can_cache_weights(setup: Setup) -> bool:
    """Whether the flags allow it. They may not show how the checkpoint itself is quantized."""
    allowed = setup.text("device") == "cuda" and setup.text("quantization") in ("", "fp8")
    return allowed and not any(setup.flags.get(flag) for flag in _BARS_WEIGHT_CACHE)


def hang_risks(setup: Setup) -> Iterator[Check]:
    if setup.flags.get("disable_overlap_schedule") is False and setup.flags.get("tp_size", 1) != 1:
        yield Check(
            "overlap_schedule",
            Level.ADVICE,
            "Overlap scheduling is on across several ranks. Hangs in its loop have been reported.",
            "If the engine wedges, try --disable-overlap-schedule. It costs some throughput.",
            (f"{_TRACKER}/issues/26454",),
        )
    if setup.flags.get("enable_hierarchical_cache"):
        yield Check(
            "hierarchical_cache_hangs",
            Level.ADVICE,
            "The hierarchical cache is on. Ranks have deadlocked in its write-back and prefetch.",
            "If stacks show check_hicache_events or check_prefetch_progress, upgrade, or start "
            "without --enable-hierarchical-cache.",
            (f"{_TRACKER}/issues/26921", f"{_TRACKER}/issues/30760"),
        )


def corruption_risks(setup: Setup) -> Iterator[Check]:
    if setup.flags.get("enable_hierarchical_cache"):
        yield Check(
            "hierarchical_cache_corruption",
            Level.ADVICE,
            "The hierarchical cache is on. Races in it have garbled output.",
            "If replay blames the cache, start without --enable-hierarchical-cache, then compare.",
            (f"{_TRACKER}/pull/22811", f"{_TRACKER}/issues/33656"),
        )
    if setup.flags.get("enable_dp_attention") and "deepseekv4" in setup.architecture.lower():
        yield Check(
            "dp_attention",
            Level.ADVICE,
            "DP attention is on. With DeepSeek-V4, degenerate output has been reported under load.",
            "If replay blames the load, try a start without DP attention, then compare.",
            (f"{_TRACKER}/issues/33397",),
        )
