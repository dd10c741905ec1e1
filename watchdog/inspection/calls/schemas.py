"""What a tool's JSON schema says about a call's arguments."""

from collections.abc import Container
from functools import lru_cache

from .schema_outline import Outline
from .schema_spellings import accepts_null, allows_null, named_types
from .schema_validator import Uncheckable, Validator

__all__ = [
    "Uncheckable",
    "declared_names",
    "declared_types",
    "find_violation",
    "json_type",
    "missing_argument",
]

MAX_CACHED_SCHEMA = 64 << 10
_MAX_ABSENT = 64
"""How many absent arguments are searched for a default."""


def find_violation(schema: bytes, arguments: object) -> str | None:
    """What is wrong with the arguments, or None. It never quotes their values."""
    if not schema:
        return None
    try:
        error = _validator(schema).first_error(arguments)
    except Exception as fault:  # An invalid schema can raise anything inside the library.
        raise Uncheckable from fault
    if error is None:
        return None
    if error.validator == "type" and not error.path and isinstance(arguments, dict):
        raise Uncheckable  # Arguments are always an object, so the fault is the schema's.
    what = error.message if error.validator == "required" else f"fails '{error.validator}'"
    return f"{error.json_path} {what}"[:200]


def missing_argument(schema: bytes, given: Container[str]) -> str | None:
    """A required argument that is absent and that the tool cannot do without, or None.

    A tool can do without one that has a default or may be null. A name that `required` lists and
    `properties` does not is more likely a slip of the author's than an argument.
    """
    outline = _outline(schema)
    absent = {name for name in outline.required if name not in given}
    for name in sorted(absent & outline.names if outline.names else absent)[:_MAX_ABSENT]:
        if not any("default" in part or accepts_null(part) for part in outline.argument(name)):
            return name
    return None


def declared_names(schema: bytes) -> set[str] | None:
    """The names of the arguments; None if the schema lists none, so that any may be meant."""
    return set(_outline(schema).names) or None


def declared_types(schema: bytes, key: str) -> set[str]:
    """The JSON types that the schema allows for one argument; empty if it does not say."""
    outline = _outline(schema)
    types: set[str] = set()
    nullable = False
    for part in outline.argument(key):
        types |= named_types(part)
        nullable |= allows_null(part)
        choices = part.get("enum") or ([part["const"]] if "const" in part else [])
        if isinstance(choices, list) and "array" not in named_types(part):
            types.update(json_type(choice) for choice in choices)
    # An optional argument may be null too, but where it may be text, "null" is read as text.
    if types and (nullable or not (key in outline.required or "string" in types)):
        types.add("null")
    return {"number" if kind == "integer" else kind for kind in types}


def json_type(value: object) -> str:
    names = {str: "string", bool: "boolean", int: "number", float: "number", list: "array"}
    return "null" if value is None else names.get(type(value), "object")


def _build(schema: bytes) -> Validator:
    return Validator(Outline.parse(schema))


_cached = lru_cache(maxsize=512)(_build)


def _validator(schema: bytes) -> Validator:
    return _cached(schema) if len(schema) <= MAX_CACHED_SCHEMA else _build(schema)


def _outline(schema: bytes) -> Outline:
    """The outline of a schema; an empty one if it cannot be read."""
    try:
        return _validator(schema).outline
    except Exception:  # An invalid schema can raise anything inside the library.
        return Outline({}, old_draft=False)
