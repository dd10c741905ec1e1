"""Finds an argument's value that ran on past its end, into the markup of its own call.

A value begins inside a call. So if it ran on, its call markup is unbalanced: it closes a tag that
it never opened, or opens the next argument and never closes it. Tags of its own are balanced, and
tags that it writes about stand in quotes, in code or within a sentence.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import islice

MAX_TAGS = 4096
"""A value with more call tags than this is a document about markup, and is not judged."""
_MAX_SUSPECTS = 8
"""How many unbalanced tags of a value are examined, from its end."""
_QUOTE_REACH = 256

_BARS = r"(?: ?[|｜‖│]){1,3} ?"
_MARKER = rf"(?:{_BARS}[A-Za-z]{{4}}{_BARS}|[a-z]{{2,12}}[:|_]| )"
"""What a model family puts before a tag's name, as in `｜DSML｜invoke` and `minimax:tool_call`."""
_ARGUMENT = r"(?:arg|param)_(?:key|value)|param(?:eter)?|(?<=[|｜‖│])par[a-z]{0,9}"
_CALL = r"inv(?:oke)?|(?:tool|function)_?calls?|function|(?<=[|｜‖│] )calls"
_TAG = re.compile(
    rf"<(?P<closes> ?/)?(?P<marker>{_MARKER})??(?:(?P<argument>{_ARGUMENT})|(?P<call>{_CALL}))"
    r"(?::\w{1,16})?(?P<rest>[\s=][^<>]{0,256})?(?:>|\Z|(?=<))"
    r"|<[|｜](?P<token>tool[▁_]calls?(?:_section)?)[▁_](?:begin|start|(?P<ends>end))[|｜]>"
)
_KEY = re.compile(
    r"""=[\w.-]+|\s+name=["'](?P<name>[\w.-]+)["'](?P<typed>\s+string=["']\w*["'])?\s*"""
)
_GAP = re.compile(r"(?:\s|\]<\]minimax\[>\[){0,64}")
"""What may stand between two tags of a call."""
_IN_SENTENCE = re.compile(r"(?:[^\s>] |[(|\\])\Z")
_APOSTROPHE = re.compile(r"(?<=\w\w)'(?=\w)|(?<=I)'")
_BLOCK_QUOTES = ("```", '"""', "'''")
_LINE_QUOTES = (("`", "`"), ('"', '"'), ("'", "'"), ("“", "”"), ("「", "」"))


def find_run_on(
    value: str, names: Collection[str], echoed: Callable[[str], bool]
) -> re.Match[str] | None:
    """The first tag that shows the value to have run on, or None.

    `names` are the tool's arguments; empty if unknown.
    `echoed` says whether the prompt holds a text.
    """
    tags = list(islice(_TAG.finditer(value), MAX_TAGS + 1))
    if not tags or len(tags) > MAX_TAGS:
        return None
    closers, openers = _unbalanced(tags)
    own_call = min((tag.start() for tag in openers if not tag["argument"]), default=len(value))
    suspects = [tag for tag in closers if _ends_value(tag)]
    suspects += [tag for tag in openers if tag.start() < own_call and _opens_value(tag, names)]
    suspects.sort(key=re.Match.start)
    for tag in suspects[-_MAX_SUSPECTS:]:
        if not _mentioned(tag) and not echoed(tag[0]):
            return tag
    return None


def _unbalanced(tags: list[re.Match[str]]) -> tuple[list[re.Match[str]], list[re.Match[str]]]:
    """The closers that close nothing, and the openers that are never closed."""
    closers = []
    opened: defaultdict[str, list[re.Match[str]]] = defaultdict(list)
    for tag in tags:
        same_name = opened[tag["argument"] or tag["call"] or tag["token"]]
        if not (tag["closes"] or tag["ends"]):
            if not tag[0].endswith("/>"):
                same_name.append(tag)
        elif same_name:
            same_name.pop()
        else:
            closers.append(tag)
    return closers, [tag for same_name in opened.values() for tag in same_name]


def _ends_value(closer: re.Match[str]) -> bool:
    """Whether the value ends here, or goes on with more call markup."""
    gap = _GAP.match(closer.string, closer.end())
    following = gap.end() if gap else closer.end()
    return following == len(closer.string) or bool(_TAG.match(closer.string, following))


def _opens_value(opener: re.Match[str], names: Collection[str]) -> bool:
    """Whether this begins an argument. Ordinary XML has `<param name="x">` too, so that spelling
    must name an argument of the tool."""
    if not opener["argument"] or opener["argument"].endswith("_value"):
        return bool(opener["argument"])
    if not (key := _KEY.fullmatch(opener["rest"] or "")):
        return False
    return not key["name"] or bool(key["typed"]) or not names or key["name"] in names


def _mentioned(tag: re.Match[str]) -> bool:
    """Whether the tag is what the value is about: all of it, a word in it, or quoted in it."""
    value, (start, end) = tag.string, tag.span()
    before = value[max(start - _QUOTE_REACH, 0) : start].rpartition("\n")[2]
    if not start or _IN_SENTENCE.search(before):
        return True
    if any(value.count(mark, 0, start) % 2 and value.find(mark, end) > 0 for mark in _BLOCK_QUOTES):
        return True
    after = value[end : end + _QUOTE_REACH].partition("\n")[0]
    before, after = _APOSTROPHE.sub("", before), _APOSTROPHE.sub("", after)
    return any(
        right in after and (before.count(left) + before.count(right) * (left != right)) % 2
        for left, right in _LINE_QUOTES
    )
