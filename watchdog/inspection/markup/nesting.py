"""Unwraps the arguments of a leaked call that the model has nested under a key. No I/O."""

from ..context import DeclaredTools
from .salvage import ParsedCall
from .strict_json import load_json

_WRAPPERS = frozenset({"arguments", "args", "input", "parameters", "params", "kwargs"})


def unwrapped(call: ParsedCall, declared: DeclaredTools) -> ParsedCall | None:
    """None if arguments are nested and cannot be unwrapped: the tool would run without them."""
    names = declared.schema(call.name).names
    while names:
        undeclared = {key: value for key, value in call.arguments.items() if key not in names}
        wrappers = [
            key
            for key, value in undeclared.items()
            if key in _WRAPPERS or (type(value) is dict and not names.isdisjoint(value))
        ]
        if not wrappers:
            break
        inner = undeclared[wrappers[0]]
        try:
            inner = load_json(inner) if isinstance(inner, str) else inner
        except ValueError:
            return None
        if len(call.arguments) > 1 or not isinstance(inner, dict):
            return None
        call = ParsedCall(call.name, inner)
    return call
