"""Make up a value that a JSON schema accepts.

It knows types, enums, bounds, lengths, alternatives and local references, but not `pattern`.
"""

import math
from random import Random
from typing import Any

_WORDS = ["ledger", "harbour", "invoice", "timetable", "orchard", "gateway", "archive", "forecast"]
_MAX_DEPTH = 8


def example(schema: Any, random: Random, root: Any = None, depth: int = 0) -> Any:
    root = schema if root is None else root
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return None

    def inner(part: Any) -> Any:
        return example(part, random, root, depth + 1)

    if "$ref" in schema:
        target = root
        for step in schema["$ref"].split("/")[1:]:
            target = target.get(step, {})
        return inner(target)
    if "const" in schema:
        return schema["const"]
    if schema.get("enum"):
        return random.choice(schema["enum"])
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return inner(options[0])
    kind = schema.get("type", "object" if "properties" in schema or not depth else "string")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "object":
        properties = schema.get("properties", {})
        # Nested objects get only what they require, so that recursive schemas come to an end.
        names = dict.fromkeys([*(() if depth else properties), *schema.get("required", ())])
        return {name: inner(properties.get(name, {})) for name in names}
    if kind == "array":
        length = max(schema.get("minItems", 0), min(schema.get("maxItems", 1), int(depth < 3)))
        return [inner(schema.get("items", {})) for _ in range(length)]
    return _scalar(kind, schema, random)


def _scalar(kind: str, schema: dict[str, Any], random: Random) -> Any:
    if kind in ("integer", "number"):
        return _number(kind, schema, random)
    if kind == "boolean":
        return random.random() < 0.5
    if kind == "null":
        return None
    text = random.choice(_WORDS)
    while len(text) < schema.get("minLength", 0):
        text += f" {random.choice(_WORDS)}"
    return text[: schema.get("maxLength")]


def _number(kind: str, schema: dict[str, Any], random: Random) -> float:
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    if low is None:
        low = 1 if high is None else min(1, high - 9)
    if high is None:
        high = low + 9
    if kind == "number":
        return float(low + high) / 2
    first = math.floor(low) + 1 if "exclusiveMinimum" in schema else math.ceil(low)
    last = math.ceil(high) - 1 if "exclusiveMaximum" in schema else math.floor(high)
    return random.randint(first, max(first, last))
