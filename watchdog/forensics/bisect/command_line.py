"""Changes an engine's command line, and shows it without its keys."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise

from ...common.errors import UserError
from ...common.masking import mask

HIDDEN = "********"
_VARIABLE = re.compile(r"[A-Za-z_]\w*=.*", re.S)
_OPTION = re.compile(r"--[^\s=]*(=.*)?|-[A-Za-z][\w.-]*(=.*)?", re.S)
"""As argparse sees it: a negative number, or a word with a space in it, is a value."""
_PYTHON = re.compile(r"(.*/)?python[\d.]*")
_SECRET_NAME = re.compile(r"(?i)[\w-]*(key|token|password|secret)|--(admin-)?api-k\w*")
_SWITCHES = ("--enable-", "--disable-")
"""Flags that begin like this take no value."""


@dataclass(frozen=True, slots=True)
class Edit:
    remove: tuple[str, ...] = ()
    """Flags to take out with their values. `*` in a name stands for any text."""
    add: tuple[str, ...] = ()
    """Flags and their values. They replace those of the same name."""
    variables: tuple[str, ...] = ()
    """Environment variables, as `NAME=VALUE`."""

    def apply(self, command: Sequence[str]) -> list[str]:
        replaced = [_name(word) for word in self.add if is_option(word)]
        words = _without(command, [*self.remove, *replaced])
        if self.variables:
            names = {_name(variable) for variable in self.variables}
            words = [w for w in words if not (_VARIABLE.fullmatch(w) and _name(w) in names)]
            words = ["env", *self.variables, *words]
        return [*words, *self.add]

    def describe(self) -> str:
        parts = [f"without {', '.join(self.remove)}"] if self.remove else []
        if added := [*self.variables, *self.add]:
            parts.insert(0, f"with {shown(added)}")
        return " and ".join(parts)


def read_edit(text: str) -> Edit:
    """Read what follows `--suspect`: variables, flags, or variables and then flags."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UserError(f"--suspect: {str(error).lower()}") from None
    first = next((n for n, word in enumerate(words) if not _VARIABLE.fullmatch(word)), len(words))
    variables, flags = words[:first], words[first:]
    if not words or (flags and not is_option(flags[0])):
        raise UserError("--suspect takes a change such as '--page-size 1' or 'NAME=VALUE'")
    return Edit(add=tuple(flags), variables=tuple(variables))


def is_option(word: str) -> bool:
    return bool(_OPTION.fullmatch(word))


def present(command: Sequence[str], patterns: Iterable[str]) -> tuple[str, ...]:
    """Those of the flags that the command has."""
    names = [_name(word) for word in _own_options(command).values()]
    return tuple(p for p in patterns if any(fnmatchcase(name, p) for name in names))


def secrets_in(command: Sequence[str]) -> set[str]:
    return {secret for secret in _secret_of_each_word(command) if secret}


def shown(command: Sequence[str]) -> str:
    """The command as a shell would take it, with asterisks for its keys."""
    words = zip(command, _secret_of_each_word(command), strict=True)
    return shlex.join(w.removesuffix(key) + HIDDEN if key else mask(w) for w, key in words)


def _secret_of_each_word(command: Sequence[str]) -> Iterable[str]:
    for before, word in pairwise(["", *command]):
        name, _, value = word.partition("=")
        if before.startswith("--") and _SECRET_NAME.fullmatch(before) and word[:2] != "--":
            yield word
        else:
            yield value if _SECRET_NAME.fullmatch(name) else ""


def _name(word: str) -> str:
    return word.partition("=")[0]


def _own_options(command: Sequence[str]) -> dict[int, str]:
    """By their place. Those of a launcher, up to Python's `-m MODULE`, are not the engine's."""
    begin = 0
    for place, word in enumerate(command):
        if _PYTHON.fullmatch(word) and "-m" in command[place:]:
            begin = command.index("-m", place) + 1
            break
    return {n: word for n, word in enumerate(command) if n >= begin and is_option(word)}


def _without(command: Sequence[str], patterns: Sequence[str]) -> list[str]:
    kept, in_values, options = [], False, _own_options(command)
    for place, word in enumerate(command):
        if place in options:
            in_values = bool(present([word], patterns))
            if in_values:
                in_values = "=" not in word and not word.startswith(_SWITCHES)
                continue
        if not in_values:
            kept.append(word)
    return kept
