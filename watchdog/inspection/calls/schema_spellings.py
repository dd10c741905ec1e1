"""How tool authors spell a schema: the type names of several languages, OpenAPI and old drafts.

Each function reads one part of a schema, that is, an object whose keys are keywords. None looks
into `properties`, whose keys are names, so a property may be called `type` or `required`.
"""

import re
from functools import lru_cache
from typing import Any

SchemaPart = dict[str, Any]

_MAX_TYPE_NAME = 64
_MAX_TYPE_NAMES = 8
_TYPE_NAMES = {
    "string": "string str text char",
    "integer": "integer int long short int32 int64 bigint",
    "number": "number float double decimal float32 float64",
    "boolean": "boolean bool",
    "array": "array list tuple set sequence arraylist",
    "object": "object dict dictionary map mapping hashmap record",
    "null": "null none nonetype optional",
}
_TYPES = {name: {kind} for kind, names in _TYPE_NAMES.items() for name in names.split()}
_TYPES |= {"any": set(_TYPE_NAMES), "": set(_TYPE_NAMES)}
_UNION = re.compile(r"(optional|union)\[(.*)\]")
_ITEM_TYPES = re.compile(r"(?<=\w)(?:\[[^\[\]]+\]|<[^<>]+>)")
_OLD_DRAFT = re.compile(r"draft-0[3-7]")

_NUMBER = (int, float)
_SCHEMA = (dict, bool)
_SHAPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "prefixItems"), (list,)),
    **dict.fromkeys(("properties", "patternProperties"), (dict,)),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), (dict,)),
    **dict.fromkeys(("additionalProperties", "contains", "propertyNames", "not", "if"), _SCHEMA),
    **dict.fromkeys(("minimum", "maximum", "multipleOf", "minLength", "maxLength"), _NUMBER),
    **dict.fromkeys(("minItems", "maxItems", "minProperties", "maxProperties"), _NUMBER),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (*_NUMBER, bool)),
    **dict.fromkeys(("pattern", "$ref"), (str,)),
    "items": (*_SCHEMA, list),
    "required": (list, bool),
    "uniqueItems": (bool,),
}
"""The Python types that each keyword's value may have."""


def is_unset(keyword: str, value: object) -> bool:
    """Serializers write null or an empty list for a keyword that the author left out."""
    return keyword != "const" and (value is None or value == [])


def is_valid(part: SchemaPart) -> bool:
    """Whether this part's own keywords can be understood. The parts inside it are not read."""
    for keyword, shapes in _SHAPES.items():
        if not is_unset(keyword, value := part.get(keyword)) and type(value) not in shapes:
            return False
    required = part.get("required")
    if isinstance(required, list) and not all(isinstance(name, str) for name in required):
        return False
    return is_unset("type", part.get("type")) or bool(named_types(part))


def named_types(part: SchemaPart) -> set[str]:
    """The JSON types that `type` names; empty if it is absent or holds an unknown name."""
    given = part.get("type")
    names = given if isinstance(given, list) else [] if given is None else [given]
    names = ["null" if name is None else name for name in names[: _MAX_TYPE_NAMES + 1]]
    readable = all(isinstance(name, str) and len(name) <= _MAX_TYPE_NAME for name in names)
    if not readable or len(names) > _MAX_TYPE_NAMES:
        return set()
    types = [_read_type(name) for name in names]
    return set().union(*types) if all(types) else set()


def json_type(value: object) -> str:
    names = {str: "string", bool: "boolean", int: "number", float: "number", list: "array"}
    return "null" if value is None else names.get(type(value), "object")


def allows_null(part: SchemaPart) -> bool:
    """Whether the author says that null is allowed, which overrides `enum` and the rest."""
    flagged = part.get("nullable") is True or part.get("x-nullable") is True
    return flagged or "null" in named_types(part)


def accepts_null(part: SchemaPart) -> bool:
    """Strict schemas require every argument, and mark the optional ones by accepting null."""
    choices = part.get("enum")
    return allows_null(part) or (isinstance(choices, list) and None in choices)


def value_types(parts: list[SchemaPart]) -> set[str]:
    """The JSON types of the values that these parts describe; empty if they do not say."""
    types: set[str] = set()
    for part in parts:
        types |= named_types(part)
        choices = part.get("enum") or ([part["const"]] if "const" in part else [])
        if isinstance(choices, list) and "array" not in named_types(part):
            types.update(map(json_type, choices))
    if types and any(map(allows_null, parts)):
        types.add("null")
    return {"number" if kind == "integer" else kind for kind in types}


def required_names(part: SchemaPart) -> list[str]:
    """The names in `required`, and those that say `required: true` themselves, as in draft 3."""
    listed, properties = part.get("required"), part.get("properties")
    flagged = [
        name
        for name, inner in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(inner, dict) and inner.get("required") is True
    ]
    return [*listed, *flagged] if isinstance(listed, list) else flagged


def ignores_ref_siblings(draft: object) -> bool:
    """Whether `$schema` names a draft before 2019, where a `$ref` hides the keywords beside it."""
    return isinstance(draft, str) and bool(_OLD_DRAFT.search(draft))


@lru_cache(maxsize=1024)
def _read_type(name: str) -> set[str]:
    """Reads names such as `STRING`, `List[int]`, `string[]`, `int | None` and `str, optional`."""
    text = name.lower().replace("typing.", "").strip()
    if union := _UNION.fullmatch(text):
        text = union[2] + (",null" if union[1] == "optional" else "")
    while (shorter := _ITEM_TYPES.sub("", text)) != text:
        text = shorter
    words = [word.strip() for word in re.split(r"[,|]| or ", text)]
    types = [_TYPES.get("array" if word.endswith("[]") else word, set()) for word in words]
    return set().union(*types) if all(types) else set()
