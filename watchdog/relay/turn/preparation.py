"""Whether the engine has more to do for a request than to tokenize it, before it is counted.

Media are fetched, an adapter is loaded and a grammar is compiled where no fresh count shows the
request. The Responses API's built-in tools run there too.
"""

from typing import Any

from ...wire.decoding import Json, Unreadable, decode_request
from ...wire.grammars import has_grammar

_MAX_READ = 1 << 20
_FIELDS = ("image_data", "audio_data", "video_data", "lora_path", "output_config", "output_format")
_TEXT_PARTS = ("text", "thinking", "tool_use", "tool_result")


def needs_preparation(body: bytes | None) -> bool:
    """True too if the body is too large to read here, or cannot be read."""
    if body is None or len(body) > _MAX_READ:
        return True
    try:
        request = decode_request(body)
        names_adapter = ":" in (request.get("model") or "")
        if names_adapter or any(map(request.get, _FIELDS)) or has_grammar(request):
            return True
        turns = request.get("messages") or request.get("input")
        has_schema = ((request.get("text") or {}) if "input" in request else {}).get("format")
        return (
            bool(has_schema)
            or _has_media(turns)
            or any(map(_is_special, request.get("tools") or ()))
        )
    except (Unreadable, TypeError, AttributeError, RecursionError):
        return True


def _has_media(items: Any) -> bool:
    """`items` are turns, or the parts of one. A tool's result has parts of its own."""
    for item in items if isinstance(items, list) else ():
        for parts in item.get("content"), item.get("output"):
            if isinstance(parts, list) and (not all(map(_is_text, parts)) or _has_media(parts)):
                return True
    return False


def _is_text(part: Json) -> bool:
    return bool(part.get("text")) or part.get("type") in _TEXT_PARTS


def _is_special(tool: Json) -> bool:
    """Whether a tool has a grammar, or is one that the engine runs."""
    is_strict = (tool.get("function") or tool).get("strict")
    return bool(is_strict) or tool.get("type", "function") not in ("function", "custom")
