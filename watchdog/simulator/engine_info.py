"""What the simulated engine says about itself: loads, metrics, and server and model facts."""

import shlex
import sys
from datetime import UTC, datetime

from .options import Options
from .scheduler import RankLoad
from .shapes import Json

_VERSION = "0.5.23"
_CONTEXT_LENGTH = 1_048_576
_TOKEN_CAPACITY = 4_194_304
_STEP_MICROSECONDS = 20_000
_PREFILL_MICROSECONDS = 120


def _rank_load(options: Options, rank: int, load: RankLoad) -> Json:
    steps, tokens, busy = load.decode_steps, float(load.decode_tokens), load.decode_seconds * 1e6
    batch = tokens / steps if steps else 0.0
    prompt_tokens = load.cached_tokens + load.prefill_tokens
    mode = options.disaggregation_mode
    return {
        "timestamp": load.timestamp,
        "dp_rank": rank,
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_waiting_uncached_tokens": load.waiting_tokens,
        "num_used_tokens": load.used_tokens,
        "num_total_tokens": load.used_tokens + load.waiting_tokens,
        "num_active_tokens": load.used_tokens,
        "num_prealloc_ready_tokens": 0,
        "max_total_num_tokens": _TOKEN_CAPACITY,
        "max_running_requests": options.max_running_requests,
        "token_usage": round(load.used_tokens / _TOKEN_CAPACITY, 4),
        "gen_throughput": load.running * 1e6 / _STEP_MICROSECONDS,
        "cache_hit_rate": round(load.cached_tokens / max(prompt_tokens, 1), 4),
        "utilization": 0.0,
        "total_prefill_uncached_tokens": load.prefill_tokens,
        "total_prefill_busy_us": load.prefill_tokens * _PREFILL_MICROSECONDS,
        "decode_moments": [steps, tokens, busy, tokens * batch, busy * batch, tokens]
        if steps
        else None,
        "memory": {
            "weight_gb": 0.0,
            "kv_cache_gb": 0.0,
            "graph_gb": 0.0,
            "token_capacity": _TOKEN_CAPACITY,
        },
        "disaggregation": {
            "mode": mode,
            "prefill_bootstrap_queue_reqs": load.waiting if mode == "prefill" else 0,
            "prefill_inflight_queue_reqs": 0,
            "decode_prealloc_queue_reqs": 0,
            "decode_transfer_queue_reqs": load.waiting if mode == "decode" else 0,
            "decode_retracted_queue_reqs": 0,
            "kv_transfer_speed_gb_s": 0.0,
            "kv_transfer_latency_ms": 0.0,
        },
        "queues": {
            "waiting": load.waiting if mode == "null" else 0,
            "grammar": 0,
            "paused": 0,
            "retracted": 0,
            "prealloc_ready": 0,
        },
    }


def loads(options: Options, ranks: list[RankLoad]) -> Json:
    return {
        "timestamp": datetime.now(UTC).isoformat(),
        "version": _VERSION,
        "accelerator": None,
        "num_accelerators": options.dp_size,
        "loads": [_rank_load(options, rank, load) for rank, load in enumerate(ranks)],
    }


def metrics(options: Options, ranks: list[RankLoad], started: float) -> str:
    """The scheduler's series that show progress and load."""
    families: dict[str, list[str]] = {}
    mode = options.disaggregation_mode
    for rank, load in enumerate(ranks):
        labels = {
            "engine_type": "unified" if mode == "null" else mode,
            "model_name": options.served_model_name,
            "moe_ep_rank": "0",
            "pp_rank": "0",
            "tp_rank": "0",
            **({"dp_rank": str(rank)} if options.dp_size > 1 else {}),
        }
        report = _rank_load(options, rank, load)
        series: list[tuple[str, dict[str, str], float]] = [
            ("realtime_tokens_total", {"mode": "prefill_compute"}, load.prefill_tokens),
            ("realtime_tokens_total", {"mode": "prefill_cache"}, load.cached_tokens),
            ("realtime_tokens_total", {"mode": "decode"}, load.decode_tokens),
            ("scheduler_process_cpu_seconds_total", {}, load.timestamp - started),
            ("num_queue_reqs", {}, load.waiting),
        ]
        gauges = "num_running_reqs num_used_tokens token_usage gen_throughput cache_hit_rate"
        series += [(name, {}, report[name]) for name in gauges.split()]
        for name, more, value in series:
            pairs = ",".join(f'{key}="{text}"' for key, text in sorted((labels | more).items()))
            families.setdefault(name, []).append(f"sglang:{name}{{{pairs}}} {float(value)}\n")
    return "".join(
        f"# TYPE sglang:{name} {'counter' if name.endswith('_total') else 'gauge'}\n{''.join(rows)}"
        for name, rows in families.items()
    )


def _model_facts(options: Options) -> Json:
    return {
        "model_path": f"/models/{options.served_model_name}",
        "served_model_name": options.served_model_name,
        "tokenizer_path": f"/models/{options.served_model_name}",
        "preferred_sampling_params": None,
        "weight_version": "default",
        "load_format": "auto",
        "reasoning_parser": options.server_info["reasoning_parser"],
        "tool_call_parser": options.server_info["tool_call_parser"],
        "disaggregation_mode": options.disaggregation_mode,
    }


def model_info(options: Options) -> Json:
    facts = _model_facts(options) | {
        "is_generation": True,
        "has_image_understanding": False,
        "has_audio_understanding": False,
        "model_type": "deepseek_v4",
        "architectures": ["DeepseekV4ForCausalLM"],
    }
    return {key: options.server_info.get(key, value) for key, value in facts.items()}


def server_info(options: Options) -> Json:
    """Like SGLang, this reveals the API key: as a flag, in the command and in each rank's state."""
    flags = _model_facts(options) | {
        "host": options.host,
        "port": options.port,
        "api_key": options.api_key,
        "admin_api_key": None,
        "sampling_defaults": "model",
        "context_length": _CONTEXT_LENGTH,
        "quantization": None,
        "tp_size": 1,
        "pp_size": 1,
        "dp_size": options.dp_size,
        "nnodes": 1,
        "node_rank": 0,
        "max_running_requests": options.max_running_requests,
        "chunked_prefill_size": 8192,
        "cuda_graph_config": {
            phase: {"backend": options.server_info[f"cuda_graph_backend_{phase}"]}
            for phase in ("decode", "prefill")
        },
        "enable_priority_scheduling": False,
        "stream_interval": 1,
        "incremental_streaming_output": False,
        "enable_cache_report": True,
        "enable_metrics": not options.no_metrics,
        "watchdog_timeout": 300,
        "soft_watchdog_timeout": None,
        "sleep_on_idle": False,
        **options.server_info,
    }
    return {
        "launch_command": shlex.join(sys.argv[1:]),
        "status": "ready",
        "max_total_num_tokens": _TOKEN_CAPACITY,
        "internal_states": [flags] * options.dp_size,
        "version": _VERSION,
        **flags,
    }


def models(options: Options, started: float) -> Json:
    name = options.served_model_name
    card = {"id": name, "object": "model", "created": int(started), "owned_by": "sglang"}
    card |= {"root": name, "parent": None, "max_model_len": _CONTEXT_LENGTH}
    return {"object": "list", "data": [card]}
