"""What a tool's JSON schema says about a call's arguments."""

from collections.abc import Container, Mapping
from functools import cached_property, lru_cache

from .schema_normal_form import Uncheckable, normal_form
from .schema_outline import Outline
from .schema_spellings import SchemaPart, accepts_null, value_types
from .schema_validator import first_error

MAX_CACHED_SCHEMA = 64 << 10
_MAX_ABSENT = 64
"""How many absent arguments are searched for a default."""
_WRAPPERS = frozenset({"arguments", "args", "input", "parameters", "params", "kwargs"})


class ToolSchema(Outline):
    @cached_property
    def _normal_form(self) -> SchemaPart:
        return normal_form(self)

    def violation(self, arguments: object) -> str | None:
        """What is wrong with the arguments, without their values. Raises `Uncheckable`."""
        error = first_error(self._normal_form, arguments)
        if error and isinstance(arguments, dict):
            if error.validator == "type" and not error.path:
                raise Uncheckable  # Arguments are always an object, so the fault is the schema's.
            # Rules such as "exactly one of these" must not count a null as given.
            optional = self.names - self.required
            given = {k: v for k, v in arguments.items() if v is not None or k not in optional}
            if len(given) < len(arguments):
                error = first_error(self._normal_form, given)
        if error is None:
            # A schema accepts its own default, which may lack what the tool needs.
            missing = self.missing_argument(arguments) if isinstance(arguments, dict) else None
            return missing and f"$ {missing!r} is a required property"[:200]
        what = error.message if error.validator == "required" else f"fails '{error.validator}'"
        return f"{error.json_path} {what}"[:200]

    def missing_argument(self, given: Container[str]) -> str | None:
        """A required argument that is absent and that the tool cannot do without, or None.

        A tool can do without one that has a default or may be null. A name that `required` lists
        and `properties` does not is more likely a slip of the author's than an argument.
        """
        absent = {name for name in self.required if name not in given}
        for name in sorted(absent & self.names if self.names else absent)[:_MAX_ABSENT]:
            if not any("default" in part or accepts_null(part) for part in self.argument(name)):
                return name
        return None

    def wrapper_in(self, arguments: Mapping[str, object]) -> str | None:
        """An undeclared key under which the model seems to have nested the real arguments."""
        for key, value in arguments.items() if self.names else ():
            holds_arguments = type(value) is dict and not self.names.isdisjoint(value)
            if key not in self.names and (key in _WRAPPERS or holds_arguments):
                return key
        return None

    def types_of(self, name: str) -> set[str]:
        """The JSON types that one argument may have; empty if the schema does not say."""
        types = value_types(self.argument(name))
        # An optional argument may be null too, but where it may be text, "null" is read as text.
        if types and name not in self.required and "string" not in types:
            types.add("null")
        return types


_cached = lru_cache(maxsize=512)(ToolSchema)


def read_schema(schema: bytes) -> ToolSchema:
    """Empty bytes allow any arguments. It never raises."""
    return _cached(schema) if len(schema) <= MAX_CACHED_SCHEMA else ToolSchema(schema)
