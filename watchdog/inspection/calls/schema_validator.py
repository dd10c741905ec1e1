"""Checks a value against a schema in normal form, with bounded work.

The validator is the library's. Only the keywords whose time it does not limit are replaced, and
`multipleOf`, which it computes in binary.
"""

import json
import math
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from .schema_normal_form import COST, Uncheckable
from .schema_spellings import SchemaPart

MAX_STEPS = 5_000
"""How many keywords may be evaluated for one value. A pattern costs `_PATTERN_STEPS`."""
_MAX_FRAMES = 400
"""A check must end before Python's recursion limit. Inside the library's Rust parts, that limit
raises a panic, which is no `Exception`."""
_PATTERN_STEPS = 25
_PATTERN_SECONDS = 0.005
_MAX_PATTERN = 1024
_MAX_UNROLLED = 20_000
_COUNT = re.compile(r"\{(\d+)")
_PATTERN_LITERAL = re.compile(r"/(?:\^.*|.*\$)/[a-z]*")

Errors = Iterator[ValidationError]
_steps_left: ContextVar[float] = ContextVar("steps_left")
"""The library gives keywords no other way to share a count."""


def first_error(schema: SchemaPart, value: object) -> ValidationError | None:
    """Raises `Uncheckable`."""
    _steps_left.set(MAX_STEPS)
    try:
        # An empty registry retrieves nothing.
        return next(_BoundedValidator(schema, registry=Registry()).iter_errors(value), None)
    except Exception as fault:  # An invalid schema can raise anything inside the library.
        raise Uncheckable from fault


def _spend(steps: float) -> None:
    _steps_left.set(left := _steps_left.get() - steps)
    if left < 0:
        raise Uncheckable


def _enter_part(_: Any, steps: float, __: object, ___: SchemaPart) -> None:
    _spend(steps)
    try:
        sys._getframe(_MAX_FRAMES)
    except ValueError:  # The stack is not that deep.
        return
    raise Uncheckable


def _matches(pattern: str, text: str) -> bool:
    _spend(_PATTERN_STEPS)
    if len(pattern) > _MAX_PATTERN:
        raise Uncheckable
    if _PATTERN_LITERAL.fullmatch(pattern):
        raise Uncheckable  # JavaScript's slashes were copied too, so nothing could match.
    # The time limit does not cover compiling, which unrolls each counted repeat.
    counts = [max(int(count), 1) for count in _COUNT.findall(pattern)]
    if (math.prod(counts) if "){" in pattern else max(counts, default=0)) > _MAX_UNROLLED:
        raise Uncheckable
    return regex.search(pattern, text, timeout=_PATTERN_SECONDS) is not None


def _pattern(_: Any, pattern: str, value: object, __: SchemaPart) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError("pattern")


def _pattern_properties(check: Any, patterns: Any, value: object, _: SchemaPart) -> Errors:
    for key, inner in value.items() if isinstance(value, dict) else ():
        for pattern, schema in patterns.items():
            if _matches(pattern, key):
                yield from check.descend(inner, schema, path=key)


def _additional_properties(check: Any, rule: Any, value: object, part: SchemaPart) -> Errors:
    named, patterns = part.get("properties", ()), part.get("patternProperties", ())
    for key, inner in value.items() if isinstance(value, dict) else ():
        if key not in named and not any(_matches(pattern, key) for pattern in patterns):
            yield from check.descend(inner, rule, path=key) if rule else [ValidationError(key)]


def _unique_items(_: Any, wanted: bool, value: object, __: SchemaPart) -> Errors:
    if wanted and isinstance(value, list):
        _spend(len(value))
        if len({json.dumps(item, sort_keys=True) for item in value}) < len(value):
            yield ValidationError("uniqueItems")


def _multiple_of(check: Any, step: float, value: object, _: SchemaPart) -> Errors:
    """Divides the numbers as they were written, in decimal: 19.99 is a multiple of 0.01."""
    if check.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("multipleOf")


_BoundedValidator: Any = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        COST: _enter_part,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "uniqueItems": _unique_items,
        "multipleOf": _multiple_of,
    },
)
