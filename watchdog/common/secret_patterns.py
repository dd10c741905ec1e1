"""Finds secrets in ASCII text: vendors' tokens by their form, and others by where they stand.

The caller has replaced JSON's escapes: an escaped quote by apostrophes, and a slash by plus signs.
The vendors' patterns are those of gitleaks. They are written for RE2, which takes linear time.
"""

import math
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import re2  # type: ignore[import-untyped]
import regex

Span = tuple[int, int]
Finder = Callable[[bytes], Iterator[Span]]

SECRET_NAME = (
    r"(?i:api[-_]?key|authorization(?:_token)?|password|secret(?:[-_]?(?:access[-_]?)?key)?"
    r"|(?:access|admin|api|auth|bearer|hf|refresh|session)[-_]?token)"
)
_SHORTEST = 6
"""If the longest group of a vendor's pattern is shorter, the whole match is the secret."""
_NAME_HINT = "key|authorization|password|secret|token"
_KEY = r"(?P<key>[\w.~%+/=-]{8,}+)"
_NO_WORD = r"(?![A-Za-z_.]++(?![\w~%+/=-]))"
_NO_ARGUMENT = r"(?![A-Za-z_.]++[(\[,)])"
_KEY_LINE, _GAP = r"[A-Za-z0-9+/=]{40,}+", r"(?:(?!----).){0,160}?"
_PRIVATE = r"[A-Z0-9 ]{1,30}PRIVATE KEY(?: BLOCK)?"
_AWS = r"A[KS]IA|(?i:aws|secret)"

# Each pattern is tried only on text that holds its hint. The group `key` is the secret.
_BY_PLACE = [
    (
        _NAME_HINT,
        # A name and a value: in JSON, in quotes, in a variable or a flag, or in a settings file.
        rf"""{SECRET_NAME}(?:"\s{{0,9}}:\s{{0,9}}"(?P<key>[^"]{{1,4096}}+)"""
        r"""|(?P<quote>'{1,8}+)\s{0,9}:\s{0,9}(?P=quote)(?P<key>[^"']{1,4096}+)"""
        rf"""|(?: ?=|:) ?["']{{1,8}}+(?P<key>[^\s"']{{8,4096}}+)["']"""
        rf"""|=["']{{0,8}}+{_NO_ARGUMENT}{_KEY}|(?: =|:) {_NO_WORD}{_KEY})""",
    ),
    ("api-key", rf"(?i:--(?:admin-)?api-key +|x-api-key: ?){_KEY}"),
    ("bearer|basic", rf"(?i:authorization: ?(?:bearer|basic) +|bearer +{_NO_WORD}){_KEY}"),
    ("(?:key|token|sig|signature)=", rf"[?&-](?i:key|token|sig|signature)={_KEY}"),
    ("@", r""":[/+]{2,16}+[^/\s:@"']{0,256}+:(?P<key>[^/\s"']{1,256})@"""),
    # Many vendors and gateways share the first prefix, and have no pattern of their own.
    (
        "sk-|hf_|gh[opsu]_|xox",
        r"\b(?:sk-|hf_(?!\w{0,40}_)|gh[opsu]_|xox[abp]-)(?P<key>[\w-]{16,}+)",
    ),
    # gitleaks finds the id of an AWS key. Its secret has no form of its own.
    (
        _AWS,
        r"(?<![A-Za-z0-9+/])(?P<key>[A-Za-z0-9+/]{40,46}+)(?![\w+/=])(?<=[A-Z]\S{0,39})"
        rf"(?<=[a-z]\S{{0,39}})(?s:(?<=(?:{_AWS}).{{40,200}})|(?=.{{0,160}}?A[KS]IA))",
    ),
    # A private key's lines may be numbered or quoted, and either end may be cut off.
    (
        "PRIVATE KEY|Private-Lines",
        rf"(?s)(?:BEGIN{_PRIVATE} ?-++|Private-Lines:)"
        rf"(?P<key>(?:{_GAP}{_KEY_LINE})++(?:{_GAP}(?=----)|\s++[A-Za-z0-9+/=]++)?)",
    ),
    (
        "PRIVATE KEY",
        rf"(?s)-----END(?={_PRIVATE})(?<=(?P<key>(?:{_KEY_LINE}{_GAP})++)-----END)",
    ),
]


def find_secrets(text: bytes) -> Iterator[Span]:
    hints, finders = _rules()
    for number in hints.Match(text) or ():
        yield from finders[number](text)


@cache
def _rules() -> tuple[Any, list[Finder]]:
    """The set of every rule's hints, which one pass over a text matches, and the rules."""
    rules: list[tuple[str, Finder]] = [
        (hint, partial(_by_place, regex.compile(pattern.encode()))) for hint, pattern in _BY_PLACE
    ]
    file = distribution("secretscreen").locate_file("secretscreen/gitleaks.toml")
    for rule in tomllib.loads(Path(str(file)).read_text(encoding="utf-8"))["rules"]:
        # gitleaks's rule for private keys would mask all the text between two mentions of one.
        if "path" not in rule and rule["id"] != "private-key":
            rules.append(("|".join(map(re2.escape, rule["keywords"])), _VendorRule(rule).find))
    hints = re2.Set.SearchSet()
    for hint, _ in rules:
        hints.Add(f"(?i){hint}")
    hints.Compile()
    return hints, [finder for _, finder in rules]


def _by_place(pattern: "regex.Pattern[bytes]", text: bytes) -> Iterator[Span]:
    return (match.span("key") for match in pattern.finditer(text, concurrent=True))


class _VendorRule:
    """One rule of gitleaks. Its pattern is compiled on first use, since few are ever needed."""

    def __init__(self, rule: dict[str, Any]) -> None:
        # gitleaks reads source files, and expects a quote or a space after a token. Here any mark
        # may follow. What precedes a name does not matter, and is slow to match.
        source = rule["regex"].replace(r"""(?:[\x60'"\s;]|\\[nr]|$)""", r"(?:\W|$)")
        self._source = source.replace(r"[\w.-]{0,50}?", "")
        # A rule that also matches ordinary code has stop words. Only its matches are checked.
        lists = rule.get("allowlists", ())
        self._words = [word.encode() for each in lists for word in each.get("stopwords", ())]
        self._least_entropy = rule.get("entropy", 0)

    @cached_property
    def _pattern(self) -> Any:
        options = re2.Options()
        options.max_mem, options.log_errors = 1 << 20, False
        return re2.compile(self._source.encode(), options)

    def find(self, text: bytes) -> Iterator[Span]:
        for match in self._pattern.finditer(text):
            groups = map(match.span, range(1, self._pattern.groups + 1))
            start, end = max(groups, key=lambda span: span[1] - span[0], default=(0, 0))
            if end - start < _SHORTEST:
                start, end = match.span()
            if not self._words or self._looks_random(text[start:end]):
                yield start, end

    def _looks_random(self, value: bytes) -> bool:
        if not regex.search(rb"\d", value):
            return False
        shares = [count / len(value) for count in Counter(value).values()]
        entropy, lower = -sum(share * math.log2(share) for share in shares), value.lower()
        return entropy > self._least_entropy and not any(word in lower for word in self._words)
