"""Slack's incoming webhooks. They cannot edit a message, so an update is one more."""

import re
from typing import Any
from urllib.parse import quote

import msgspec

from ...common.masking import one_line
from ..links import is_link
from ..page import Page, Post
from ..settings import PagingSettings, ReceiverSettings

_MAX_HEADER = 150
_MAX_TEXT = 3000


def post(page: Page, receiver: ReceiverSettings, _: PagingSettings, __: float) -> Post:
    title = f"[{page.stage.upper()}] {page.kind} on {page.engine} ({page.host})"
    facts = {"severity": page.severity, "reason": page.reason_code, **page.figures, **page.labels}
    if page.resolution:
        parts = {"Now": page.resolution, "What broke": page.summary, "Action": page.action}
    else:
        parts = {
            "What broke": page.summary,
            "Action": page.action,
            "Next": page.next_step,
            "Figures": ", ".join(f"{name} {value}" for name, value in facts.items()),
        }
    footer = [page.incident, *(_link(label, url) for label, url in page.links.items())]
    header = {"type": "plain_text", "text": _escape(title, _MAX_HEADER), "emoji": False}
    message = {
        # This is what a notification shows.
        "text": _escape(f"{title}: {page.resolution or page.summary}", _MAX_TEXT),
        "blocks": [
            {"type": "header", "text": header},
            *(
                {"type": "section", "text": _markdown(_escape(f"*{name}:* {text}", _MAX_TEXT))}
                for name, text in parts.items()
            ),
            {"type": "context", "elements": [_markdown(text) for text in footer]},
        ],
    }
    return Post(receiver.endpoint(), msgspec.json.encode(message))


def _markdown(text: str) -> dict[str, Any]:
    """`verbatim` stops Slack from turning names into mentions and links by itself."""
    return {"type": "mrkdwn", "text": text, "verbatim": True}


def _escape(text: str, limit: int) -> str:
    """Escape Slack's markup, and put a zero-width space after each @ to prevent mentions."""
    line = one_line(text, limit)
    for character, safe in (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("@", "@\u200b")):
        line = line.replace(character, safe)
    if len(line) > limit:
        line = re.sub(r"&[a-z]*$", "", line[: limit - 1]) + "…"
    return line


def _link(label: str, address: str) -> str:
    link = "<" + quote(address, safe=":/?#=&%+,;~[]").replace("&", "&amp;") + f"|{label}>"
    if is_link(address) and len(link) <= _MAX_TEXT:
        return link
    return _escape(f"{label}: {address}", _MAX_TEXT)
