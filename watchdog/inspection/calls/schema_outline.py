"""Finds the parts of a schema that describe one value, through `$ref` and the combinators."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from .schema_spellings import SchemaPart, ignores_ref_siblings, is_valid, required_names

MAX_PARTS = 128
"""How many parts are followed for one value."""
_COMBINATORS = ("anyOf", "oneOf", "allOf")


@dataclass(frozen=True)
class Outline:
    root: Any
    old_draft: bool

    @classmethod
    def parse(cls, schema: bytes) -> "Outline":
        """Raises ValueError or RecursionError if the schema cannot be parsed."""
        last_draft = None

        def without_draft(part: dict[str, Any]) -> dict[str, Any]:
            # `$schema` would make the library switch to its own validator, without our limits.
            # A property of that name has an object as its value. The root is parsed last.
            nonlocal last_draft
            last_draft = part.pop("$schema") if isinstance(part.get("$schema"), str) else None
            return part

        root = json.loads(schema or b"{}", object_hook=without_draft)
        return cls(root, ignores_ref_siblings(last_draft))

    @cached_property
    def names(self) -> frozenset[str]:
        """The names of the arguments."""
        return frozenset(name for names in self.properties(self.root) for name in names)

    @cached_property
    def required(self) -> frozenset[str]:
        """The arguments that are required whichever alternative of the schema is taken."""
        parts = self.parts([self.root], ("allOf",))
        return frozenset(name for part in parts for name in self._required_by(part))

    def properties(self, part: object) -> list[dict[str, Any]]:
        """Each `properties` object of a part and of the parts that it leads to."""
        listed = (inner.get("properties") for inner in self.parts([part]))
        return [names for names in listed if isinstance(names, dict)]

    def argument(self, name: str) -> Iterator[SchemaPart]:
        """The parts that describe one argument."""
        return self.parts([names[name] for names in self.properties(self.root) if name in names])

    def parts(
        self, start: Sequence[object], through: Sequence[str] = _COMBINATORS
    ) -> Iterator[SchemaPart]:
        """The given parts, and those that they lead to by `$ref` or by the given keywords."""
        todo, seen = list(start), set()
        for _ in range(MAX_PARTS):
            if not todo:
                return
            if isinstance(part := todo.pop(), dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                for keyword in () if self.only_refers(part) else through:
                    if isinstance(branches := part.get(keyword), list):
                        todo += branches[:MAX_PARTS]
                if "$ref" in part:
                    todo.append(self._target(part["$ref"]))

    def only_refers(self, part: SchemaPart) -> bool:
        """Whether all keywords of this part but `$ref` are to be ignored."""
        return self.old_draft and isinstance(part.get("$ref"), str)

    def _required_by(self, part: SchemaPart) -> list[str]:
        return required_names(part) if is_valid(part) and not self.only_refers(part) else []

    def _target(self, reference: object) -> object:
        if not isinstance(reference, str) or reference.split("/")[0] != "#":
            return None
        target = self.root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                return None
        return target
