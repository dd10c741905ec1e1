"""Rewrites a tool's schema as the JSON Schema 2020-12 that its author meant. No I/O.

Only known keywords are copied, and each `$ref` is resolved here. So the result refers to no other
document, and names no other draft.
"""

import math
from typing import Any

from ...common.slices import pause_point
from .schema_outline import COMBINATORS, Outline
from .schema_spellings import (
    SchemaPart,
    accepts_null,
    allows_null,
    is_unset,
    is_valid,
    json_type,
    named_types,
    required_names,
)

MAX_WORK = 20_000
"""How many parts and names may be read to rewrite one schema."""
COST = "cost"
"""Our own keyword, which comes first in a part: the steps that it takes to check one value."""
UNCHECKABLE: SchemaPart = {COST: math.inf}
"""Stands for a part that cannot be understood. A check fails only if it comes to that part."""
_ITEMS_PER_STEP = 64

_PLAIN = (
    "enum", "const", "multipleOf", "minimum", "maximum", "minLength", "maxLength", "pattern",
    "minItems", "maxItems", "uniqueItems", "minContains", "maxContains", "minProperties",
    "maxProperties", "dependentRequired",
)  # fmt: skip
_ABOUT_THE_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_ABOUT_ITS_CONTENTS = (
    "items", "prefixItems", "contains", "unevaluatedItems", "additionalProperties", "propertyNames",
)  # fmt: skip
_BY_NAME = ("patternProperties", "dependentSchemas")
_UNSUPPORTED = ("unevaluatedProperties", "$dynamicRef")
_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}


class Uncheckable(Exception):
    """The schema is invalid, refers to another document, or costs too much."""


def normal_form(outline: Outline) -> SchemaPart:
    try:
        return _Normaliser(outline).document()
    except (Uncheckable, RecursionError):
        return UNCHECKABLE


class _Normaliser:
    """`required` is always the names that the enclosing parts require of the same object."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._work = 0
        self._targets: list[tuple[object, frozenset[str]]] = []
        self._numbers: dict[tuple[int, frozenset[str]], int] = {}

    def document(self) -> SchemaPart:
        root = self._part(self._outline.root)
        # The list grows while it is read, as one target refers to the next.
        definitions = {str(n): self._part(*target) for n, target in enumerate(self._targets)}
        return {"allOf": [root], "$defs": definitions}

    def _spend(self, work: int) -> None:
        pause_point()
        self._work += work
        if self._work > MAX_WORK:
            raise Uncheckable

    def _part(self, written: object, required: frozenset[str] = frozenset()) -> SchemaPart | bool:
        self._spend(1)
        if not isinstance(written, dict):
            return written if isinstance(written, bool) else UNCHECKABLE
        part = {name: value for name, value in written.items() if not is_unset(name, value)}
        if self._outline.only_refers(part):
            part = {"$ref": part["$ref"]}
        if not is_valid(part) or any(name in part for name in _UNSUPPORTED):
            return UNCHECKABLE
        if _has_no_choice_of_its_type(part):
            if "array" not in named_types(part):
                return UNCHECKABLE
            part["allOf"] = [{"items": {"enum": part.pop("enum")}}, *part.get("allOf", ())]
        keywords = _with_cost(_value_keywords(part) | self._nested_keywords(part, required))
        offered = [written["default"]] if "default" in written else []
        return _or_one_of([*offered, None] if allows_null(written) else offered, keywords)

    def _nested_keywords(self, part: SchemaPart, required: frozenset[str]) -> SchemaPart:
        """The keywords that hold other parts, or depend on them."""
        for inner in self._follow(part, ("allOf",)):
            required = required.union(names := self._outline.required_by(inner))
            self._spend(len(names))
        keywords = self._object_keywords(part, required)
        for name, value in part.items():
            passed_on = required if name in _ABOUT_THE_VALUE else frozenset()
            if name == "$ref":
                keywords[name] = self._reference(value, required)
            elif name in _BY_NAME:
                keywords[name] = {key: self._part(inner) for key, inner in value.items()}
            elif name in _ABOUT_THE_VALUE + _ABOUT_ITS_CONTENTS and isinstance(value, list):
                listed = (
                    "prefixItems" if name == "items" else name
                )  # As drafts before 2020 have it.
                keywords[listed] = [self._part(inner, passed_on) for inner in value]
            elif name in _ABOUT_THE_VALUE + _ABOUT_ITS_CONTENTS:
                keywords[name] = self._part(value, passed_on)
        return keywords

    def _object_keywords(self, part: SchemaPart, required: frozenset[str]) -> SchemaPart:
        """A property that may be null may be left out, and an optional one may be null."""
        described = part.get("properties", {})
        needed = [
            name
            for name in required_names(part)
            if not any(map(accepts_null, self._follow(described.get(name))))
        ]
        properties = {
            name: self._part(inner) if name in required else _or_one_of([None], self._part(inner))
            for name, inner in described.items()
        }
        # An author who closes an object still means to allow what its `$ref` or `allOf` declares.
        if part.get("additionalProperties") is False:
            for names in self._outline.properties(part):
                self._spend(len(names))
                properties = dict.fromkeys(names, True) | properties
        keywords = {"required": needed, "properties": properties}
        return {name: value for name, value in keywords.items() if value}

    def _follow(self, part: object, through: tuple[str, ...] = COMBINATORS) -> list[SchemaPart]:
        parts = list(self._outline.parts([part], through))
        self._spend(len(parts))
        return parts

    def _reference(self, reference: str, required: frozenset[str]) -> str:
        target = self._outline.target(reference)
        number = self._numbers.setdefault((id(target), required), len(self._targets))
        if number == len(self._targets):
            self._targets.append((target, required))
        return f"#/$defs/{number}"


def _has_no_choice_of_its_type(part: SchemaPart) -> bool:
    """Then `enum` lists the choices for an array's items, or else the part contradicts itself."""
    types = {"number" if kind == "integer" else kind for kind in named_types(part)}
    return bool(types) and "enum" in part and types.isdisjoint(map(json_type, part["enum"]))


def _value_keywords(part: SchemaPart) -> SchemaPart:
    """The keywords that hold no other part."""
    keywords: SchemaPart = {}
    # A value that `enum` lists is meant to be allowed, whatever `type` says.
    if "type" in part and "enum" not in part:
        keywords["type"] = sorted(named_types(part))
    for name, inclusive in _BOUNDS.items():
        bound = part.get(name, False)
        if isinstance(bound, bool):  # In draft 4 it is a flag on the inclusive bound.
            bound = part.get(inclusive) if bound else None
        if bound is not None:
            keywords[name] = bound
    return keywords | {name: part[name] for name in _PLAIN if name in part}


def _with_cost(keywords: SchemaPart) -> SchemaPart | bool:
    if not keywords:
        return True
    items = sum(len(value) for value in keywords.values() if isinstance(value, list | dict))
    return {COST: len(keywords) + items // _ITEMS_PER_STEP} | keywords


def _or_one_of(values: list[Any], part: SchemaPart | bool) -> SchemaPart | bool:
    """Also accepts these values, whatever the part says of them."""
    if not values or part is True:
        return part
    return {"if": {"enum": values}, "then": {COST: 1}, "else": part}
