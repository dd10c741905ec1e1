"""Which markup is the served model's own. Repair makes calls from no other, and removes none."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from .families import family_of
from .markup.engine_parsers import REASONING_PARSERS, TOOL_PARSERS, WITHOUT_FORMAT
from .markup.tokens import VOCABULARIES


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str = ""
    tool_parsers: frozenset[str] = frozenset()
    """Engines behind one router may have several. Then only what they all read is its own."""
    reasoning_parsers: frozenset[str] = frozenset()

    @classmethod
    def of(cls, engines: Iterable[Mapping[str, Any]], parser: str | None = None) -> Self:
        """`engines` has what each says of itself, under the names of SGLang's `/model_info`.

        The operator's `parser` comes first, then the engines' own, then that of their family.
        """
        engines = list(engines)
        families = filter(None, (_family_parser(engine) for engine in engines))
        tool_parsers = [parser] if parser else _set(engines, "tool_call_parser") or families
        name = min(_set(engines, "model_path"), default="")
        return cls(name, frozenset(tool_parsers), _set(engines, "reasoning_parser"))

    @property
    def is_known(self) -> bool:
        return bool(self.tool_parsers) and self.tool_parsers <= TOOL_PARSERS.keys()

    def calls_in(self, dialect: str) -> bool:
        return self.is_known and all(dialect in TOOL_PARSERS[p].dialects for p in self.tool_parsers)

    def has_token(self, token: str) -> bool:
        if any(token in REASONING_PARSERS.get(parser, ()) for parser in self.reasoning_parsers):
            return True
        return self.is_known and all(_has_token(parser, token) for parser in self.tool_parsers)


def _set(engines: list[Mapping[str, Any]], key: str) -> frozenset[str]:
    return frozenset(str(engine[key]) for engine in engines if engine.get(key)) - WITHOUT_FORMAT


def _family_parser(engine: Mapping[str, Any]) -> str | None:
    family = family_of(str(engine.get("architectures") or ""), str(engine.get("model_path") or ""))
    return next((p for p in family.tool_parsers if p in TOOL_PARSERS), None) if family else None


def _has_token(parser: str, token: str) -> bool:
    patterns = (each for name in TOOL_PARSERS[parser].vocabularies for each in VOCABULARIES[name])
    return any(re.fullmatch(pattern, token) for pattern in patterns)
