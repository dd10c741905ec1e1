"""Finds the environment variables that were meant for the watchdog and would set nothing."""

import re
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher

PREFIX = "SGLANG_WATCHDOG_"

# What Kubernetes gives every pod for each Service, which may be named sglang-watchdog-anything.
_SERVICE_LINK = re.compile(
    r"\w+_(?:SERVICE_(?:HOST|PORT\w*)=|PORT=\w+://|PORT_\d+_(?:TCP|UDP|SCTP)(?:_[A-Z]+)?=)"
)


def is_service_link(variable: str, value: str) -> bool:
    return bool(_SERVICE_LINK.match(f"{variable}={value}"))


def misspelling(
    environment: Mapping[str, str], names: Collection[str], mappings: Collection[str]
) -> str | None:
    """Describe the first such variable. `names` are all that are read, without the prefix.

    Below each of `mappings` the names are the user's own.
    """
    for variable, value in sorted(environment.items()):
        if not value.strip() or is_service_link(variable, value):
            continue
        name = re.sub(r"__(?:ENV|FILE)$", "", variable.removeprefix(PREFIX))
        if variable.startswith(PREFIX):
            if name in names or any(name.startswith(f"{each}__") for each in mappings):
                continue
        elif (name := _after_misspelt_prefix(variable, names)) == "":
            continue
        likeness, closest = max((_likeness(name, each), each) for each in names)
        hint = f"did you mean {PREFIX}{closest}?" if likeness >= 0.6 else "remove it"
        return f"{variable}: unknown environment variable; {hint}"
    return None


def _after_misspelt_prefix(variable: str, names: Collection[str]) -> str:
    """The rest of a name that begins almost like the watchdog's, or else ""."""
    letters, prefix = _letters(variable), _letters(PREFIX)
    if letters.startswith(prefix):
        return letters.removeprefix(prefix)
    for name in map(_letters, names):
        if letters.endswith(name) and _ratio(letters.removesuffix(name), prefix) >= 0.85:
            return name
    return ""


def _likeness(given: str, name: str) -> float:
    """A key without its section counts too, a little less."""
    given, key = _letters(given), name.rpartition("__")[2]
    return max(_ratio(given, _letters(name)), 0.9 * _ratio(given, _letters(key)))


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name)).upper()


def _ratio(one: str, other: str) -> float:
    return SequenceMatcher(None, one, other).ratio()
