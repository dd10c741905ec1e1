"""The generation routes, and the format that each speaks."""

from enum import StrEnum


class ApiFormat(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"
    GENERATE = "generate"
    RESPONSES = "responses"
    MESSAGES = "messages"

    @property
    def raw(self) -> bool:
        """Whether the model's text is returned as it is, with no reasoning or tool-call parser."""
        return self in _RAW

    @property
    def sends_deltas(self) -> bool:
        """Whether each event is sure to hold new text only, and not all the text so far."""
        return self is not ApiFormat.GENERATE


CHAT_PATH = b"/v1/chat/completions"
RESPONSES_PATH = b"/v1/responses"
_RAW = frozenset({ApiFormat.COMPLETIONS, ApiFormat.GENERATE})
_ROUTES = {
    ("POST", "/v1/chat/completions"): ApiFormat.CHAT,
    ("POST", "/invocations"): ApiFormat.CHAT,
    ("POST", "/v1/completions"): ApiFormat.COMPLETIONS,
    ("POST", "/generate"): ApiFormat.GENERATE,
    ("PUT", "/generate"): ApiFormat.GENERATE,
    ("POST", "/v1/responses"): ApiFormat.RESPONSES,
    ("POST", "/v1/messages"): ApiFormat.MESSAGES,
}


def api_for(method: str, path: str) -> ApiFormat | None:
    """The format of a route, or None if it generates nothing. The path may carry a query."""
    return _ROUTES.get((method, path)) or _ROUTES.get((method, path.partition("?")[0].rstrip("/")))
