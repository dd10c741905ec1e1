"""Whether a request forces the form of its answer."""

from .decoding import Json

_GRAMMARS = (
    "regex", "ebnf", "json_schema", "structural_tag", "structured_outputs", "guided_json",
    "guided_regex", "guided_choice", "guided_grammar",
)  # fmt: skip


def has_grammar(request: Json) -> bool:
    """For a chat request, or one of a raw format. A named or required call is forced too."""
    if any(map((request.get("sampling_params") or request).get, _GRAMMARS)):
        return True
    if (request.get("response_format") or {}).get("type", "text") != "text":
        return True
    return bool(request.get("tools")) and request.get("tool_choice") not in (None, "auto", "none")
