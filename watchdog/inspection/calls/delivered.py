"""Checks the tool calls that the engine's own parser delivered."""

import re
from collections.abc import Iterator
from dataclasses import replace

from ..context import DeclaredTools
from ..degeneration.detector import DegenerationDetector
from ..exemptions import PromptExemptions
from ..markup.strict_json import load_json
from ..output import Call, Finish
from ..verdicts import Cause, Excerpt, Finding, Place
from .run_on import find_run_on
from .schema_normal_form import Uncheckable
from .schemas import ToolSchema

MAX_ARGUMENTS = 8 << 20
"""Characters of arguments kept for one choice. Calls past it are checked only for degeneration."""

_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|([^u]))", re.S)
_UNFINISHED_ESCAPE = re.compile(r"(?<!\\)(?:\\\\)*(\\(?:u[0-9a-fA-F]{0,3})?)\Z")
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r"}


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1]:
        code = int(escape[1], 16)
        # A surrogate pair is one character, for which its first half stands.
        return "·" * (code < 0xDC00) if 0xD800 <= code <= 0xDFFF else chr(code)
    return _ESCAPED.get(escape[2], escape[2])


def _mismatch(schema: ToolSchema, arguments: dict[str, object]) -> str | None:
    """How the arguments differ from the schema. A client may coerce them, or tell the model."""
    key = schema.wrapper_in(arguments) if len(arguments) == 1 else None
    if key is not None and isinstance(arguments[key], dict):
        return f"the arguments are nested under '{key[:96]}'"
    try:
        return schema.violation(arguments)
    except Uncheckable:
        return None


def _strings(arguments: object) -> Iterator[str]:
    """The string values at any depth."""
    todo = [arguments]
    for value in todo:
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            todo += value.values() if isinstance(value, dict) else value


class CallInspector:
    """Inspects one call as it arrives. Offsets count a JSON escape as one character."""

    def __init__(self, index: int, exemptions: PromptExemptions) -> None:
        self.name = ""
        self.kept_whole = True
        self.degeneration = DegenerationDetector(Place.ARGUMENTS, exemptions, index)
        self._arguments = bytearray()
        self._index = index
        self._exemptions = exemptions
        self._escape = ""

    @property
    def call(self) -> Call:
        return Call(self.name, self._arguments.decode(errors="surrogatepass"))

    def feed(self, text: str, *, keep: bool) -> None:
        self.kept_whole &= keep
        if self.kept_whole:
            self._arguments += text.encode(errors="surrogatepass")
        text, self._escape = self._escape + text, ""
        if "\\" in text:
            if "\\" in text[-6:] and (unfinished := _UNFINISHED_ESCAPE.search(text)):
                text, self._escape = text[: unfinished.start(1)], unfinished[1]
            text = _ESCAPE.sub(_unescaped, text)
        self.degeneration.feed(text)

    def findings(self, declared: DeclaredTools, finish: Finish, *, last: bool) -> list[Finding]:
        self.degeneration.finish(at_limit=last and finish is Finish.LENGTH)
        found = [self.degeneration.finding] if self.degeneration.finding else []
        if self.kept_whole and not (last and finish is Finish.INTERRUPTED):
            found += self._faults(declared, cut=last and finish is Finish.LENGTH)
        return found

    def _faults(self, declared: DeclaredTools, *, cut: bool) -> Iterator[Finding]:
        name, text = self.call
        if declared.known and name not in declared.tools:
            name_is_cut = cut and not text and any(n.startswith(name) for n in declared.tools)
            cause = Cause.ARGUMENTS_CUT_OFF if name_is_cut else Cause.UNDECLARED_TOOL
            yield self._finding(cause, name, 0, name[:96])
            return
        try:
            arguments = load_json(text if cut else text.strip() or "{}")
        except ValueError as error:
            cause = Cause.ARGUMENTS_CUT_OFF if cut else Cause.INVALID_JSON
            yield self._finding(cause, text, min(getattr(error, "pos", 0), len(text)), name[:96])
            return
        if not isinstance(arguments, dict):
            yield self._finding(Cause.SCHEMA_MISMATCH, text, 0, "not an object")
            return
        schema = declared.schema(name)
        if (missing := schema.missing_argument(arguments)) is not None:
            # Some parsers close the JSON of a call that the token limit has cut.
            cause = Cause.ARGUMENTS_CUT_OFF if cut else Cause.SCHEMA_MISMATCH
            yield self._finding(cause, text, 0, f"$ {missing[:96]!r} is a required property")
        elif mismatch := _mismatch(schema, arguments):
            yield replace(self._finding(Cause.SCHEMA_MISMATCH, text, 0, mismatch), doubtful=True)
        if "<" in text or "\\u003" in text:
            yield from self._run_on_values(arguments, schema.names)

    def _run_on_values(self, arguments: object, names: frozenset[str]) -> Iterator[Finding]:
        for value in _strings(arguments):
            if tag := find_run_on(value, names, self._exemptions.echoed):
                yield self._finding(Cause.MARKUP_IN_ARGUMENTS, value, tag.start(), self.name)
                return

    def _finding(self, cause: Cause, text: str, at: int, detail: str) -> Finding:
        return Finding(cause, Place.ARGUMENTS, at, Excerpt.around(text, at), detail, self._index)
