"""Parses the schedulers' statistics, from `/v1/loads` or from `/metrics`."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

MAX_RANKS = 256
_TRANSFER_QUEUES = (
    "prefill_bootstrap_queue_reqs",
    "prefill_prealloc_queue_reqs",  # The name that SGLang 0.5.9 gives to the queue above.
    "prefill_inflight_queue_reqs",
    "decode_prealloc_queue_reqs",
    "decode_transfer_queue_reqs",
)
_FIELDS = {
    "sglang:scheduler_process_cpu_seconds_total": "heartbeat",
    "sglang:realtime_tokens_total": "decoded",
    "sglang:generation_tokens_total": "decoded",
    "sglang:num_running_reqs": "running",
    "sglang:num_queue_reqs": "waiting",
    "vllm:generation_tokens_total": "decoded",
    "vllm:prompt_tokens_total": "prefilled",
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
}
_SAMPLE = re.compile(rf"^({'|'.join(_FIELDS)})(\{{.*\}})? ([0-9.e+]+)", re.MULTILINE)
_DP_RANK = re.compile(r'\b(?:dp_rank|engine)="(\d{1,3})"')


@dataclass(slots=True)
class Load:
    """One DP rank's statistics. Of the first three fields, only a change means anything."""

    heartbeat: float | None = None
    prefilled: float | None = None
    decoded: float | None = None
    running: int | None = None
    waiting: int | None = None
    transferring: int = 0
    steps: tuple[float, ...] = ()
    """Of the decode steps that followed another: their number, the sum of their batches, their
    microseconds, and their tokens."""
    used_tokens: int = 0
    has_queue: bool = False
    """A request is in one of its queues, or between two chunks of its prefill."""
    prefill_seconds: float | None = None
    age: float | None = None
    """How old these figures were when the HTTP server sent them."""


def parse_loads(document: object) -> dict[int, Load]:
    entries = document.get("loads") if isinstance(document, dict) else None
    loads, sent_at = {}, _sent_at(document)
    for position, entry in enumerate(entries[:MAX_RANKS] if isinstance(entries, list) else ()):
        if not isinstance(entry, dict):
            continue
        rank, moments, queues = map(entry.get, ("dp_rank", "decode_moments", "disaggregation"))
        queues = queues if isinstance(queues, dict) else {}
        moments = moments if isinstance(moments, list) else []
        decoded = _number(moments[-1]) if moments else None
        taken_at, busy = map(_number, map(entry.get, ("timestamp", "total_prefill_busy_us")))
        loads[rank if type(rank) is int and 0 <= rank < MAX_RANKS else position] = Load(
            taken_at,
            _number(entry.get("total_prefill_uncached_tokens")),
            decoded or (0.0 if "decode_moments" in entry else None),
            _count(entry.get("num_running_reqs")),
            _count(entry.get("num_waiting_reqs")),
            sum(_count(queues.get(name)) or 0 for name in _TRANSFER_QUEUES),
            tuple(_number(each) or 0.0 for each in (*moments[:3], *moments[5:6])),
            max(_count(entry.get("num_used_tokens")) or 0, 0),
            _has_queue(entry, queues),
            None if busy is None else busy / 1e6,
            None if sent_at is None or taken_at is None else sent_at - taken_at,
        )
    return loads


def _sent_at(document: Any) -> float | None:
    try:
        at = datetime.fromisoformat(document["timestamp"])
    except (LookupError, TypeError, ValueError):
        return None
    return at.timestamp() if at.tzinfo else None


def _has_queue(entry: dict[str, Any], disaggregation: dict[str, Any]) -> bool:
    counts = [entry.get("num_waiting_reqs"), entry.get("num_waiting_uncached_tokens")]
    counts += [count for name, count in disaggregation.items() if name.endswith("_queue_reqs")]
    if isinstance(queues := entry.get("queues"), dict):
        counts += queues.values()
    return any(map(_number, counts))


def parse_metrics(text: str) -> dict[int, Load]:
    loads: dict[int, Load] = {}
    per_step = "sglang:realtime_tokens_total{" in text
    for name, labels, value in _SAMPLE.findall(text):
        if per_step and name == "sglang:generation_tokens_total":
            continue  # This counter moves only when a request ends, and has no rank.
        field = "prefilled" if 'mode="prefill' in labels else _FIELDS[name]
        rank = int(found[1]) if (found := _DP_RANK.search(labels)) else 0
        try:
            amount = float(value) if field not in ("running", "waiting") else int(float(value))
        except (ValueError, OverflowError):
            continue
        if rank < MAX_RANKS:
            load = loads.setdefault(rank, Load())
            setattr(load, field, (getattr(load, field) or 0) + amount)
    return loads


def _number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and abs(value) < 1e30 else None


def _count(value: Any) -> int | None:
    number = _number(value)
    return None if number is None else int(number)
