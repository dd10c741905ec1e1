"""Renders the runbook as a web page, with an anchor for each kind of page or alert."""

from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.token import Token

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Runbook · sglang-watchdog</title>
<link rel="icon" href="static/icon.svg">
<link rel="stylesheet" href="static/style.css">
<header class="top"><a class="brand" href="./">sglang-watchdog</a></header>
<main class="runbook">{}</main>
</html>
"""


def render(markdown: str) -> str:
    parser = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = parser.parse(markdown)
    for token, following in pairwise(tokens):
        if token.type == "heading_open":
            token.attrSet("id", following.content.lower().replace(" ", "-"))
        if token.children:
            token.children = _without_manual_links(token.children)
    return _PAGE.format(parser.renderer.render(tokens, parser.options, {}))


def _without_manual_links(tokens: list[Token]) -> list[Token]:
    """The manual's other pages are not served, so a link to one gives the file's name instead."""
    kept, target = [], ""
    for token in tokens:
        href = str(token.attrs.get("href", "#"))
        if token.type == "link_open" and not href.startswith(("#", "http")):
            target = href
        elif token.type == "link_close" and target:
            kept.append(Token("text", "", 0, content=f" (docs/{target})"))
            target = ""
        else:
            kept.append(token)
    return kept
