"""The routes with which SGLang and vLLM are paused, lose their memory, or get new weights."""

RELEASES = {
    "/release_memory_occupation": "/resume_memory_occupation",
    "/checkpoint/prepare": "/checkpoint/restore",
    "/sleep": "/wake_up",
}
"""Each route with the one that undoes it. A request between the two can crash the engine."""
PAUSES = {"/pause_generation": "/continue_generation", "/pause": "/resume", **RELEASES}
UPDATE_SESSIONS = {
    "/begin_weight_update": "/end_weight_update",
    "/start_weight_update": "/finish_weight_update",
    "/start_draft_weight_update": "/finish_weight_update",
}
UPDATES = (
    "/update_weights",
    "/init_weights",
    "/load_lora_adapter",
    "/send_weights",
    "/plugin_weight_update",
)
"""Prefixes of the routes that change weights. Such a call stays open until its work is done."""
ABORT = "/abort_request"
FLUSH = "/flush_cache"

NEEDED_MEMORY = frozenset({"weights", "kv_cache"})
"""What must be resumed after a release that names no tags, before a request is safe."""
MEMORY_TAGS = NEEDED_MEMORY | {"cuda_graph"}

_PAIRS = PAUSES | UPDATE_SESSIONS
_EXACT = frozenset({*_PAIRS, *_PAIRS.values(), ABORT, FLUSH})


def route_of(path: str) -> str | None:
    """The route of this module that a decoded path belongs to."""
    return path if path in _EXACT else next(filter(path.startswith, UPDATES), None)
