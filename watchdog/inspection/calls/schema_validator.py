"""A JSON Schema validator that reads keywords as tool authors mean them, with bounded work."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from referencing import Registry

from .schema_outline import Outline
from .schema_spellings import (
    SchemaPart,
    accepts_null,
    allows_null,
    is_unset,
    is_valid,
    named_types,
    required_names,
)

MAX_STEPS = 5_000
"""How many schema keywords may be evaluated for one call. A pattern costs `_PATTERN_STEPS`."""
_PATTERN_STEPS = 25
_LOOKUP_STEPS = 4
_PATTERN_SECONDS = 0.005
_MAX_PATTERN = 1024
_MAX_UNROLLED = 20_000
_COUNT = re.compile(r"\{(\d+)")
_PATTERN_LITERAL = re.compile(r"/(?:\^.*|.*\$)/[a-z]*")
_STANDARD: dict[str, Any] = dict(Draft202012Validator.VALIDATORS)

Keyword = Callable[[Any, Any, Any, Any], Iterator[ValidationError] | None]


class Uncheckable(Exception):
    """The schema is invalid, refers to another document, or costs too much."""


@dataclass(slots=True)
class _Run:
    """The state of one check. The library gives keywords no way to share it."""

    outline: Outline
    arguments: object
    steps: int = MAX_STEPS
    valid_parts: set[int] = field(default_factory=set)


_run: ContextVar[_Run] = ContextVar("run")


class Validator:
    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        # An empty registry retrieves nothing, so no `$ref` leaves the document.
        self._library = _Bounded(outline.root, registry=Registry())

    def first_error(self, arguments: object) -> ValidationError | None:
        """An invalid schema can make this raise anything."""
        token = _run.set(_Run(self.outline, arguments))
        try:
            error: ValidationError | None = next(self._library.iter_errors(arguments), None)
            if error and isinstance(arguments, dict):
                # Rules such as "exactly one of these" must not count a null as given.
                optional = self.outline.names - self.outline.required
                given = {k: v for k, v in arguments.items() if v is not None or k not in optional}
                if len(given) < len(arguments):
                    _run.get().arguments = given
                    return next(self._library.iter_errors(given), None)
            return error
        finally:
            _run.reset(token)


def _spend(steps: int) -> None:
    run = _run.get()
    run.steps -= steps
    if run.steps < 0:
        raise Uncheckable


def _matches(pattern: str, text: str) -> bool:
    _spend(_PATTERN_STEPS)
    unrolled = math.prod(max(int(count), 1) for count in _COUNT.findall(pattern[:_MAX_PATTERN]))
    if len(pattern) > _MAX_PATTERN or (unrolled > _MAX_UNROLLED and re.search(r"\)\{", pattern)):
        raise Uncheckable
    if _PATTERN_LITERAL.fullmatch(pattern):
        raise Uncheckable  # JavaScript's slashes were copied too, so nothing could match.
    if any(int(count) > _MAX_UNROLLED for count in _COUNT.findall(pattern)):
        raise Uncheckable
    return regex.search(pattern, text, timeout=_PATTERN_SECONDS) is not None


def _pattern(_: Any, pattern: str, instance: Any, __: Any) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not _matches(pattern, instance):
        yield ValidationError("pattern")


def _pattern_properties(check: Any, patterns: Any, instance: Any, _: Any) -> Iterator[Any]:
    for key in instance if isinstance(instance, dict) else ():
        for pattern, schema in patterns.items():
            if _matches(pattern, key):
                yield from check.descend(instance[key], schema, path=key)


def _additional(check: Any, rule: Any, instance: Any, part: Any) -> Iterator[ValidationError]:
    named, patterns = part.get("properties") or (), part.get("patternProperties") or ()
    others = [key for key in instance if key not in named] if isinstance(instance, dict) else []
    # An author who closes an object still means to allow what its `$ref` or `allOf` declares.
    inherited = []
    if others and rule is False:
        _spend(_LOOKUP_STEPS)
        inherited = _run.get().outline.properties(part)
    for key in others:
        if any(_matches(pattern, key) for pattern in patterns):
            continue
        if rule is not False:
            yield from check.descend(instance[key], rule, path=key)
        elif not any(key in names for names in inherited):
            yield ValidationError("additionalProperties")


def _properties(check: Any, properties: Any, instance: Any, part: Any) -> Iterator[Any]:
    """Null for an optional property means that it was left out."""
    if not isinstance(instance, dict):
        return
    run, required = _run.get(), set(required_names(part))
    if instance is run.arguments:
        required |= run.outline.required
    for name, inner in properties.items():
        if name not in instance:
            if isinstance(inner, dict) and inner.get("required") is True:
                yield ValidationError(f"{name!r} is a required property", validator="required")
        elif instance[name] is not None or name in required:
            yield from check.descend(instance[name], inner, path=name)


def _required(check: Any, names: Any, instance: Any, part: Any) -> Any:
    """A property that may be null may also be left out."""
    # Draft 3's `required: true` is about the enclosing object, so `_properties` reads it.
    if isinstance(names, bool) or not isinstance(instance, dict):
        return None
    needed = (name for name in names if name not in instance and not _may_be_null(name, part))
    return _STANDARD["required"](check, needed, instance, part)


def _may_be_null(name: str, part: Any) -> bool:
    _spend(_LOOKUP_STEPS)
    described = (part.get("properties") or {}).get(name)
    return any(map(accepts_null, _run.get().outline.parts([described])))


def _type(check: Any, _: Any, instance: Any, part: Any) -> Iterator[ValidationError]:
    """A value that `enum` lists is meant to be allowed, whatever `type` says."""
    if any(check.is_type(instance, kind) for kind in named_types(part)):
        return
    if not any(_same(choice, instance) for choice in part.get("enum") or ()):
        yield ValidationError("type")


def _enum(check: Any, choices: Any, instance: Any, part: Any) -> Iterator[ValidationError]:
    """Where no choice has the declared type, they are choices for the items of an array, or else
    the schema contradicts itself."""
    types, values = named_types(part), [instance]
    if types and not any(check.is_type(choice, kind) for choice in choices for kind in types):
        if "array" not in types:
            raise Uncheckable
        values = instance if isinstance(instance, list) else values
        _spend(len(values))
    for value in values:
        yield from _STANDARD["enum"](check, choices, value, part)


def _multiple_of(check: Any, step: Any, instance: Any, _: Any) -> Iterator[ValidationError]:
    """Divides the numbers as they were written, in decimal: 19.99 is a multiple of 0.01."""
    if check.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError("multipleOf")


def _exclusive(keyword: str, inclusive: str) -> Keyword:
    """In draft 4 an exclusive bound is a flag on `minimum` or `maximum`, and not a number."""

    def run(check: Any, bound: Any, instance: Any, part: Any) -> Any:
        if isinstance(bound, bool):
            bound = part.get(inclusive) if bound else None
        return None if bound is None else _STANDARD[keyword](check, bound, instance, part)

    return run


def _unique(_: Any, wanted: bool, instance: Any, __: Any) -> Iterator[ValidationError]:
    if wanted and isinstance(instance, list):
        _spend(len(instance))
        if len({json.dumps(item, sort_keys=True) for item in instance}) < len(instance):
            yield ValidationError("uniqueItems")


def _items(check: Any, items: Any, instance: Any, schema: Any) -> Any:
    parsed = Draft7Validator if isinstance(items, list) else Draft202012Validator
    return parsed.VALIDATORS["items"](check, items, instance, schema)


def _unevaluated(*_: Any) -> None:
    raise Uncheckable  # The library would match patterns here with no time limit.


def _same(one: object, other: object) -> bool:
    return type(one) is type(other) and one == other  # In Python, True equals 1.


def _offered(part: SchemaPart, instance: object) -> bool:
    """Whether the author offers this very value, as the default or by allowing null."""
    is_default = "default" in part and _same(part["default"], instance)
    return is_default or (instance is None and allows_null(part))


def _guarded(name: str, keyword: Keyword) -> Keyword:
    """Adds what holds for every keyword: it costs a step, and its part may overrule it."""

    def guarded(check: Any, value: Any, instance: Any, part: Any) -> Any:
        _spend(1)
        run = _run.get()
        if run.outline.only_refers(part):
            if name != "$ref":
                return None
        elif id(part) not in run.valid_parts:
            if not is_valid(part):
                raise Uncheckable
            run.valid_parts.add(id(part))
        if is_unset(name, value) or _offered(part, instance):
            return None
        return keyword(check, value, instance, part)

    return guarded


_KEYWORDS: dict[str, Any] = {
    **_STANDARD,
    "type": _type,
    "enum": _enum,
    "multipleOf": _multiple_of,
    "exclusiveMinimum": _exclusive("exclusiveMinimum", "minimum"),
    "exclusiveMaximum": _exclusive("exclusiveMaximum", "maximum"),
    "pattern": _pattern,
    "properties": _properties,
    "required": _required,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional,
    "uniqueItems": _unique,
    "items": _items,
    "unevaluatedProperties": _unevaluated,
}
_Bounded: Any = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {name: _guarded(name, keyword) for name, keyword in _KEYWORDS.items()}
)
