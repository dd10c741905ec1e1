"""Finds the parts of a schema that describe one value, through `$ref` and the combinators."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from .schema_spellings import SchemaPart, ignores_ref_siblings, is_valid, required_names

MAX_PARTS = 128
"""How many parts are followed for one value."""
COMBINATORS = ("anyOf", "oneOf", "allOf")


class Outline:
    def __init__(self, schema: bytes) -> None:
        self._named: dict[str, object] = {}
        """The parts that a `$ref` can name: by their `$id`, or by `#` and their `$anchor`."""
        try:
            self.root = json.loads(schema or b"{}", object_hook=self._note_names)
        except (ValueError, RecursionError):
            self.root = None
        self._named[""] = self.root
        draft = self.root.get("$schema") if isinstance(self.root, dict) else None
        self._old_draft = ignores_ref_siblings(draft)

    @cached_property
    def names(self) -> frozenset[str]:
        """The names of the arguments."""
        return frozenset(name for names in self.properties(self.root) for name in names)

    @cached_property
    def required(self) -> frozenset[str]:
        """The arguments that are required whichever alternative of the schema is taken."""
        parts = self.parts([self.root], ("allOf",))
        return frozenset(name for part in parts for name in self.required_by(part))

    def properties(self, part: object) -> list[dict[str, Any]]:
        """Each `properties` object of a part and of the parts that it leads to."""
        listed = (inner.get("properties") for inner in self.parts([part]))
        return [names for names in listed if isinstance(names, dict)]

    def argument(self, name: str) -> list[SchemaPart]:
        """The parts that describe one argument."""
        described = [names[name] for names in self.properties(self.root) if name in names]
        return list(self.parts(described))

    def parts(
        self, start: Sequence[object], through: Sequence[str] = COMBINATORS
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
                    todo.append(self.target(part["$ref"]))

    def only_refers(self, part: SchemaPart) -> bool:
        """Whether all keywords of this part but `$ref` are to be ignored."""
        return self._old_draft and isinstance(part.get("$ref"), str)

    def required_by(self, part: SchemaPart) -> list[str]:
        return required_names(part) if is_valid(part) and not self.only_refers(part) else []

    def target(self, reference: object) -> object:
        """What a `$ref` refers to; None if that is not in this schema."""
        if not isinstance(reference, str):
            return None
        name, _, pointer = unquote(reference).partition("#/")
        target: Any = self._named.get(name.removesuffix("#"))
        for step in pointer.split("/") if pointer else ():
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                return None
        return target

    def _note_names(self, part: SchemaPart) -> SchemaPart:
        for keyword, prefix in ("$id", ""), ("$anchor", "#"):
            if isinstance(name := part.get(keyword), str):
                self._named[prefix + name.removesuffix("#")] = part
        return part
