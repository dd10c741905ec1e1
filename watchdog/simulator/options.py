"""The simulator's command line. Options that SGLang also has keep SGLang's names."""

import argparse
import json
from dataclasses import dataclass
from typing import Any

import msgspec

from .faults import Faults

# SGLang's flags that the simulator takes only to show them in /server_info, with their defaults.
_SHOWN_FLAGS: dict[str, str | bool | None] = {
    "enable_hierarchical_cache": False,
    "enable_response_store": False,
    "hicache_ratio": None,
    "disable_radix_cache": False,
    "disable_overlap_schedule": False,
    "speculative_algorithm": None,
    "speculative_num_steps": None,
    "cuda_graph_backend_decode": "full",
    "cuda_graph_backend_prefill": "full",
    "kv_cache_dtype": "auto",
    "chat_template": None,
    "tool_call_parser": "deepseekv4",
    "reasoning_parser": "deepseek-v4",
    "attention_backend": None,
    "disable_custom_all_reduce": False,
}


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    served_model_name: str
    api_key: str | None
    dp_size: int
    disaggregation_mode: str
    max_running_requests: int
    tokenize: bool
    no_metrics: bool
    no_loads: bool
    load_delay: float
    startup_delay: float
    ignore_sigterm: bool
    server_info: dict[str, Any]
    faults: Faults


def _faults(text: str) -> Faults:
    try:
        return msgspec.json.decode(text, type=Faults)
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _cure(text: str) -> dict[str, str]:
    settings = dict(part.partition("=")[::2] for part in text.split(","))
    if unknown := settings.keys() - _SHOWN_FLAGS.keys():
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is none of: {', '.join(_SHOWN_FLAGS)}")
    return settings


def _holds(cure: dict[str, str], settings: dict[str, Any]) -> bool:
    return all(str(settings[name]).lower() == value.lower() for name, value in cure.items())


def parse_options(arguments: list[str]) -> Options:
    parser = argparse.ArgumentParser(
        "python -m sglang_watchdog.simulator",
        description="A stand-in for SGLang with faults on demand. Anyone who can reach its port "
        "can set them, so keep it on loopback.",
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1")
    add("--port", type=_positive, default=30000)
    add("--served-model-name", default="simulated")
    add("--api-key", help="require this bearer token wherever SGLang would")
    add("--dp-size", type=_positive, default=1, help="the number of data-parallel ranks")
    add("--disaggregation-mode", choices=("null", "prefill", "decode"), default="null")
    add("--max-running-requests", type=_positive, default=4096, help="a rank queues the rest")
    add("--tokenize", action="store_true", help="offer /v1/tokenize, which audits need")
    add("--no-metrics", action="store_true", help="answer /metrics with 404")
    add("--no-loads", action="store_true", help="answer /v1/loads with 404")
    add("--load-delay", type=float, default=0.0, help="seconds before the port opens")
    add("--startup-delay", type=float, default=0.0, help="then, seconds of warm-up with 503")
    add("--ignore-sigterm", action="store_true", help="as a wedged SGLang does")
    add("--server-info", type=json.loads, default={}, help="JSON to merge into /server_info")
    add("--faults", type=_faults, default=Faults(), help="JSON: the faults to start with")
    add(
        "--cured-by",
        type=_cure,
        action="append",
        default=[],
        metavar="SETTING=VALUE,...",
        help="start without the faults if all these hold; repeat it for another cure",
    )
    shown = parser.add_argument_group("SGLang's flags, as suspects for bisect")
    for name, default in _SHOWN_FLAGS.items():
        action = "store_true" if default is False else "store"
        shown.add_argument(f"--{name.replace('_', '-')}", action=action, default=default)
    given = vars(parser.parse_args(arguments))
    settings = {name: given.pop(name) for name in _SHOWN_FLAGS}
    if settings["enable_hierarchical_cache"] and settings["disable_radix_cache"]:
        parser.error("--enable-hierarchical-cache cannot be used with --disable-radix-cache")
    given["server_info"] = settings = settings | given["server_info"]
    if any(_holds(cure, settings) for cure in given.pop("cured_by")):
        given["faults"] = Faults(token_delay=given["faults"].token_delay)
    return Options(**given)
