"""Settings as people give them (a YAML file, the environment), before they are validated."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ...common.errors import UserError

Key = tuple[str | int, ...]

MAX_FILE = 1024 * 1024
MAX_VALUES = 20_000
MAX_DEPTH = 16
_VERBATIM = ("headers", "labels")
"""Mappings whose keys are the user's own names, and keep their spelling."""
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


@dataclass
class Layer:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, str] = field(default_factory=dict)
    """Where each value was written, for error messages."""

    def put(self, key: tuple[str, ...], value: Any, origin: str) -> None:
        section = self.values
        for name in key[:-1]:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[key[-1]] = value
        self.origins[key] = origin

    def origin(self, key: Key) -> str | None:
        """Where the key was written or, failing that, where its nearest enclosing section was."""
        sections = (key[:length] for length in range(len(key), 0, -1))
        return next((self.origins[part] for part in sections if part in self.origins), None)


def merge(layers: Sequence[Layer], is_mapping: Callable[[Key], bool]) -> Layer:
    """Combine layers, so that a later one overrides an earlier one.

    A setting for which `is_mapping` is true is combined key by key. Any other is replaced as a
    whole, even when it is written as a mapping, as a secret's `{env: NAME}` is.
    """

    def merged(lower: Any, upper: Any, key: Key) -> Any:
        if not (isinstance(lower, dict) and isinstance(upper, dict) and is_mapping(key)):
            return upper
        return lower | {name: merged(lower.get(name), upper[name], (*key, name)) for name in upper}

    result = Layer()
    for layer in layers:
        result = Layer(merged(result.values, layer.values, ()), result.origins | layer.origins)
    return result


def from_environment(environment: Mapping[str, str], prefix: str) -> Layer:
    """`PREFIX_A__B=1` sets `a.b`. A list or a mapping is written as JSON."""
    layer = Layer()
    for variable, text in sorted(environment.items()):
        if variable.upper().startswith(prefix) and text.strip():
            value: Any = text
            if text.lstrip()[0] in "[{":
                with suppress(ValueError):  # It is not JSON; an IPv6 address also starts so.
                    value = json.loads(text)
            layer.put(tuple(variable[len(prefix) :].lower().split("__")), value, variable)
    return layer


def from_file(path: Path) -> Layer:
    try:
        root = yaml.compose(_read_text(path), Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a secret.
        mark = error.problem_mark or error.context_mark
        problem = error.problem or ""
        if "'\\t'" in problem:
            problem = "it is indented with a tab; use spaces"
        place = f"{path}:{mark.line + 1}" if mark else str(path)
        raise UserError(f"{place}: not valid YAML: {problem}") from None
    except (yaml.YAMLError, UnicodeError, RecursionError):
        raise UserError(f"{path}: not a YAML text file") from None
    if root is None or root.tag == _NULL:
        return Layer()
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path}: expected settings such as `upstream: http://127.0.0.1:30000`")
    reader = _NodeReader(path)
    return Layer(reader.read(root, ()), reader.origins)


def _read_text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE:
        raise UserError(f"{path} is larger than 1 MiB, so it is no settings file")
    # Imported here, so that a watchdog without a settings file does not spend memory on it.
    from ftfy import guess_bytes

    text, _ = guess_bytes(data)
    # YAML accepts none of these: the control characters that a comment in another encoding leaves,
    # the no-break spaces of text from web pages, and a tab or a Ctrl-Z at the end of a line.
    # In a Windows code page, ftfy reads Ctrl-Z as U+FFFD.
    lines = re.split(r"\r\n?|\n", re.sub("[\x80-\xa0]", " ", text))
    return "\n".join(line.rstrip(" \t\x1a\ufffd") for line in lines)


class _NodeReader:
    """Turns YAML nodes into values, and leaves every scalar as text for its setting to parse.

    YAML's guesses would turn the API key `0123` into 83 and the name `no` into false.
    """

    def __init__(self, path: Path) -> None:
        self.origins: dict[Key, str] = {}
        self._path = path
        self._values = 0

    def read(self, node: yaml.Node, key: Key) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(key) > MAX_DEPTH:
            raise UserError(f"{self._place(node)}: the file is too large or too deeply nested")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key)
        if isinstance(node, yaml.SequenceNode):
            self.origins |= {(*key, i): self._place(item) for i, item in enumerate(node.value)}
            return [self.read(item, (*key, index)) for index, item in enumerate(node.value)]
        return node.value

    def _mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value in node.value:
            place = self._place(name_node)
            if name_node.tag == _MERGE:
                inherited = self._inherited(value, key, place) | inherited
                continue
            if not isinstance(name_node, yaml.ScalarNode):
                raise UserError(f"{place}: a key must be a name")
            name = name_node.value
            if not (key and key[-1] in _VERBATIM):
                name = name.strip().lower().replace("-", "_")
            if name in own:
                raise UserError(f"{place}: {name} is given twice")
            if value.tag != _NULL:  # A key with no value, or all commented out, keeps its default.
                self.origins[*key, name] = place
                own[name] = self.read(value, (*key, name))
        return inherited | own

    def _inherited(self, node: yaml.Node, key: Key, place: str) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(source, yaml.MappingNode):
                raise UserError(f"{place}: << takes a mapping")
            merged = self.read(source, key) | merged
        return merged

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path}:{node.start_mark.line + 1}"
